"""Reading the settings, step times and memory that torchtitan prints in its log."""

import re
from typing import Any

from planner.trainers.reading.documents import Logged, Step
from planner.trainers.reading.logs import NUMBER, TIME, number, timed_steps
from planner.trainers.torchtitan.flags import TOML_FLAGS
from planner.trainers.torchtitan.setting_names import (
    ASYNC_TP,
    LENGTH,
    LOCAL_BATCH,
    MODE,
    REPLICAS,
    SHARDS,
    TOKENS,
)

_STEP = re.compile(
    rf"(?m)^(?:.{{0,60}}?({TIME}))?.{{0,80}}?(?<!validate )step: +([0-9]{{1,12}}) +loss:.{{0,80}}?"
    rf"memory: +({NUMBER})GiB.{{0,20}}? [tw]ps: ({NUMBER})"
)
_AXES = {"dp_replicate": REPLICAS, "dp_shard": SHARDS, "dp": SHARDS} | {
    axis: str(TOML_FLAGS.rows[axis]) for axis in ("pp", "cp", "tp", "ep", "etp")
}
_PRINTED = {
    LOCAL_BATCH: r"with local batch size ([0-9]+)",
    "training.global_batch_size": r"global batch size ([0-9]+), (?:gradient|sequence)",
    "training.seq_len": r", sequence length ([0-9]+)",
    LENGTH: r", maximum context length ([0-9]+)",
    "tokens_per_dp_rank": r"with ([0-9]+) tokens per DP rank",
    TOKENS["global_batch"]: r"([0-9]+) tokens per train step",
    "model.name": r"(?:Building|Model) (\w+) [\w.-]+? ?(?:with [{A-Z]|size: [0-9])",
    "model.flavor": r"(?:Building|Model) \w+ ([\w.-]+?) ?(?:with [{A-Z]|size: [0-9])",
    MODE: r"Applied (\w+) (?:activation checkpointing|to [0-9]+ transformer blocks)",
    "parallelism.pipeline_parallel_schedule": r"Using pipeline schedule (\w+)",
    "parallelism.num_pp_microbatches": r"Using pipeline schedule \w+ with ([0-9]+) microbatches",
}
_ANNOUNCED = {
    "compile.enable": "with torch.compile",
    "float8.enable_float8_linear": "Swapped to Float8Linear",
    ASYNC_TP: "Async T",
    "training.enable_cpu_offload": "Applied CPU Offloading",
}


def scan_log(text: str) -> Logged:
    mesh = re.search(
        r"Building (?:device mesh with parallelism: (.*)|[0-9]-D device mesh with [\[(](.*?)[\])], \[(.*?)\])", text
    )
    lines = list(_STEP.finditer(text)) if "ps: " in text else []
    if not (mesh or lines):
        return Logged({})
    values: dict[str, Any] = {
        name: found[1] for name, pattern in _PRINTED.items() if (found := re.search(pattern, text))
    }
    values |= {name: True for name, words in _ANNOUNCED.items() if words in text}
    if mesh:
        named = zip(re.findall(r"\w+", mesh[2] or ""), re.findall("[0-9]+", mesh[3] or ""))
        sizes = dict(re.findall(r"(\w+)=([0-9]+)", mesh[1]) if mesh[1] else named)
        values |= {_AXES[axis]: 1 for axis in ("dp_shard", "pp", "cp", "tp")}
        values |= {_AXES[axis]: size for axis, size in sizes.items() if axis in _AXES}
    times = {
        step.position: step.time_s for step in timed_steps((line.start(), line[1] or "", line[2]) for line in lines)
    }
    steps = [Step(line.start(), times.get(line.start()), number(line[4])) for line in lines]
    return Logged(values, steps, max((number(line[3]) for line in lines), default=None), "reserved")
