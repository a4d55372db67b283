"""How many devices a launch line starts: by torchrun, accelerate, DeepSpeed's launcher, mpirun or Slurm."""

from math import prod
from typing import Any

from planner.trainers.reading.documents import Document, Unknown
from planner.trainers.reading.reading import DEVICES, Reading, names_in

LAUNCHERS = r"torchrun|torch\.distributed\.(?:run|launch)|accelerate|deepspeed|srun|mpirun|python[\d.]*"

_IN_ALL = ("num_processes", "np", "ntasks")
_ON_A_NODE = ("nproc_per_node", "num_gpus", "num_accelerators")
_NODES = ("nnodes", "num_nodes")
# Each of these multiplies to the GPUs of a job of Slurm.
_SLURM_COUNTS = (("SLURM_NNODES", "SLURM_GPUS_ON_NODE"), ("SLURM_GPUS",), ("SLURM_NTASKS", "SLURM_GPUS_PER_TASK"))


def read_devices(reading: Reading, variables: tuple[str, ...] = ()) -> None:
    """`variables` are those from which the trainer's own launcher takes its nodes and its devices a node."""
    command = next((each for each in reversed(reading.documents) if each.form == "command"), None)
    if DEVICES in reading.stated:
        return
    if name := next((name for name in _ON_A_NODE if name in reading.settings), None):
        if "hostfile" in reading.settings and not reading.settings.keys() & {*_NODES}:
            reading.unknown[DEVICES] = f"{reading.source_of('hostfile')} holds the number of nodes"
        _state_product(reading, name, *(each for each in _NODES if each in reading.settings))
    elif name := next((name for name in _IN_ALL if name in reading.settings), None):
        _state_product(reading, name)
    elif isinstance(hosts := reading.get("include", DEVICES), str) and all(":" in host for host in hosts.split("@")):
        reading.state(DEVICES, sum(host.count(",") + 1 for host in hosts.split("@")), "include")
    elif command:
        _read_variables(reading, command, variables)


def _state_product(reading: Reading, *names: str) -> None:
    counts = [_first(reading.get(name, DEVICES)) for name in names]
    if all(isinstance(count, int) and count > 0 for count in counts):
        reading.state(DEVICES, prod(counts), *names)
    else:  # such as `gpu`, or an elastic `1:4`
        reading.unknown.setdefault(DEVICES, f"{reading.source_of(*names)} leaves it to the machine")


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def _read_variables(reading: Reading, command: Document, own: tuple[str, ...]) -> None:
    known = {name: value for name, value in command.variables.items() if isinstance(value, int) and value > 0}
    visible = command.variables.get("CUDA_VISIBLE_DEVICES")
    if own and own[-1] in known:
        names = [name for name in own if name in command.variables]
    elif counts := next((names for names in _SLURM_COUNTS if known.keys() >= {*names}), None):
        names = list(counts)
    elif visible is not None and not isinstance(visible, Unknown):
        known["CUDA_VISIBLE_DEVICES"] = len(names_in(visible))
        names = ["CUDA_VISIBLE_DEVICES", *(name for name in (*own[:-1], "SLURM_NNODES") if name in command.variables)]
    else:
        return
    if known.keys() >= {*names} and "hostfile" not in reading.settings:
        reading.stated[DEVICES] = prod(known[name] for name in names)
        reading.sources[DEVICES] = ", ".join(f"{name}={command.variables[name]}" for name in names)
