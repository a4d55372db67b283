"""The variables that Slurm gives a job, from the options with which the job is submitted."""

import re
from collections.abc import Sequence
from itertools import takewhile

_NODES = ("SLURM_NNODES", "SLURM_JOB_NUM_NODES")
_TASKS = ("SLURM_NTASKS", "SLURM_NPROCS")
_VARIABLES = {
    **dict.fromkeys(("nodes", "N"), _NODES),
    **dict.fromkeys(("ntasks", "n"), _TASKS),
    **dict.fromkeys(("ntasks-per-node", "tasks-per-node"), ("SLURM_NTASKS_PER_NODE",)),
    **dict.fromkeys(("gpus", "G"), ("SLURM_GPUS",)),
    "gpus-per-task": ("SLURM_GPUS_PER_TASK",),
    "gpus-per-node": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
    "gres": ("SLURM_GPUS_ON_NODE",),
}
# A count of GPUs may follow their kind, as in `--gres=gpu:h100:8`.
_OPTION = re.compile(r"(?<!\S)(?:--([\w-]+)[= ]|-([A-Za-z])) *(?:gpu:)?(?:[A-Za-z][\w-]*:)?([0-9]{1,9})(?!\S)")
_PROGRAM = re.compile(r"(python[\d.]*|torchrun|bash|\.py|\.sh|\.sbatch|\.slurm)$")


def header_variables(script: str) -> dict[str, str]:
    """Read the script's #SBATCH lines."""
    return _variables(" ".join(re.findall(r"(?m)^#SBATCH[ \t]+([^#\n]*)", script)))


def command_variables(words: Sequence[str]) -> dict[str, str]:
    """Read the options of `sbatch` or `srun`. Any other command sets nothing."""
    if words[0] not in ("sbatch", "srun"):
        return {}
    return _variables(" ".join(takewhile(lambda word: not _PROGRAM.search(word[-20:]), words)))


def _variables(options: str) -> dict[str, str]:
    found = {
        name: count for long, short, count in _OPTION.findall(options) for name in _VARIABLES.get(long or short, ())
    }
    if "SLURM_NNODES" in found and "SLURM_NTASKS_PER_NODE" in found:
        tasks = int(found["SLURM_NNODES"]) * int(found["SLURM_NTASKS_PER_NODE"])
        return dict.fromkeys(_TASKS, str(tasks)) | found
    return found
