"""Starting the ranks of a job on this machine, with `torch.multiprocessing`."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessExitedException, start_processes

from cluster_specs.inputs.errors import InputError

_T = TypeVar("_T")
_MOST_CPU_RANKS = 32
# Ranks are forked from a server that has imported these, which takes seconds, once.
_PRELOADED = ["torch._dynamo", "planner.runtime.trial"]


class RankError(RuntimeError):
    """A rank failed or died. None is left running."""


def launch(world_size: int, function: Callable[..., _T], *arguments: Any) -> list[_T]:
    """Call a function on every rank of a new job, and return what each returned."""
    gpus = torch.cuda.device_count()
    if world_size > (gpus or _MOST_CPU_RANKS):
        here = f"has {gpus} GPUs" if gpus else f"has no GPU, and takes at most {_MOST_CPU_RANKS} ranks on its CPU"
        raise InputError(
            f"the plan is for {world_size} devices, but this machine {here}. "
            "Run it under torchrun on the cluster, or try it here with plan-model validate."
        )
    multiprocessing.set_forkserver_preload(_PRELOADED)
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # it names each rank that it stops
    with TemporaryDirectory(prefix="plan-model-") as folder:
        shared = (world_size, Path(folder), function, arguments)
        job = start_processes(_rank, shared, world_size, join=False, start_method="forkserver")
        try:
            while not job.join():
                pass
        except ProcessExitedException as failure:
            raise _cause(failure, job.processes, Path(folder)) from None
        finally:
            for process in job.processes:
                process.kill()
                process.join()
        return [pickle.loads((Path(folder) / f"result{rank}").read_bytes()) for rank in range(world_size)]


def _rank(rank: int, world_size: int, folder: Path, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    os.environ["LOCAL_RANK"] = str(rank)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // world_size))
    if sys.platform == "linux" and world_size > 1 and not torch.cuda.is_available():
        # On shared cores a gloo thread that wakes preempts the one that it then spins for. This halves the time.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        if torch.cuda.is_available():
            torch.cuda.set_device(rank)
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=world_size)
        (folder / f"result{rank}").write_bytes(pickle.dumps(function(*arguments)))
        dist.barrier()
    except Exception as error:
        cause = InputError(str(error)) if isinstance(error, InputError) else RankError(failure_text(rank))
        (folder / f"unfinished{rank}").write_bytes(pickle.dumps((time.monotonic(), cause)))
        (folder / f"unfinished{rank}").rename(folder / f"failure{rank}")
        os._exit(1)  # a clean exit would wait for collectives that will never end
    dist.destroy_process_group()


def failure_text(rank: int) -> str:
    """Describe the exception that is being handled."""
    return f"rank {rank} failed, so all ranks were stopped.\n{traceback.format_exc().rstrip()}"


def _end_with_launcher() -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
        os._exit(1)


def _cause(failure: ProcessExitedException, processes: Sequence[Any], folder: Path) -> Exception:
    """The others fail as soon as one rank is gone, so name a rank that was killed, or else the first to fail."""
    for rank, process in enumerate(processes):
        stopped_by_us = process.exitcode == -signal.SIGTERM and rank != failure.error_index
        if process.exitcode < 0 and not stopped_by_us:
            name = signal.Signals(-process.exitcode).name
            hint = " It may have run out of memory." if name == "SIGKILL" else ""
            return RankError(f"rank {rank} was killed by {name}, so all ranks were stopped.{hint}")
    if not (folder / f"failure{failure.error_index}").exists():
        return RankError(f"rank {failure.error_index} exited with {failure.exit_code}, so all ranks were stopped.")
    failures = [pickle.loads(path.read_bytes()) for path in folder.glob("failure*")]
    first: Exception = min(failures, key=lambda entry: entry[0])[1]
    return first
