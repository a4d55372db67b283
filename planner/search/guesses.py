"""Layouts that an engineer would try first. They give a search that is short of time something to return."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from cluster_specs.inputs.errors import InputError
from planner.plans.plan import Plan
from planner.program.schedules import SCHEDULES
from planner.search.space import Space
from planner.search.table.candidates import Candidates, code, distinct, grouped, with_columns

_MESH = ("dp", "tp", "pp", "cp", "ep", "etp", "sequence_parallel", "context_style")


def smallest_batches(rows: Candidates) -> Candidates:
    """Keep each mesh with its smallest micro-batch."""
    rows = rows[np.argsort(rows["micro_batch"], kind="stable")]
    return rows[distinct([rows[key] for key in _MESH]).first]


def usual_plans(space: Space) -> Iterator[Plan]:
    """Yield, for ever more devices to a replica, the usual mesh: first as fast as it can be, and then as lean."""
    meshes, fewest_devices = _usual_meshes(space), 0.0
    for rows in meshes:
        devices = space.cluster.devices // rows["dp"][0]
        if devices < fewest_devices and rows is not meshes[-1]:
            continue
        yield from _fast_plans(space, rows)
        for plan in _plans(space, rows[:1], space.recompute_modes[-1], leanest=True):
            yield plan
            # At best, memory falls in proportion to the devices that share a replica.
            fewest_devices = devices * (1 - plan.estimate.headroom)


def sample_plan(space: Space) -> Plan | None:
    """Return a usual plan that has several kinds of parallelism, so that most switches have an effect on it."""
    meshes = _usual_meshes(space)
    return next((plan for rows in meshes[len(meshes) // 2 :: -1] for plan in _fast_plans(space, rows)), None)


def _usual_meshes(space: Space) -> list[Candidates]:
    """List one mesh for each number of devices to a replica, with its micro-batches from the smallest on."""
    rows, found = space.meshes(), []
    for positions in grouped([space.cluster.devices // rows["dp"]]):
        own = rows.take(positions)
        own = own.compress(own["cp"] == own["cp"].min())
        within_node = np.where(own["tp"] <= space.cluster.devices_per_node, -own["tp"], own["tp"])
        own = own[np.lexsort((own["micro_batch"], -own["ep"], own["etp"], -own["sequence_parallel"], within_node))]
        found.append(own[np.all([own[key] == own[0][key] for key in _MESH], axis=0)])
    return found


def _fast_plans(space: Space, rows: Candidates) -> Iterator[Plan]:
    # Without a sequence, one sample is far too little to keep a device busy.
    return _plans(space, rows[:1] if space.job.seq_len else rows[-1:], space.recompute_modes[0], leanest=False)


def _plans(space: Space, row: Candidates, mode: str, leanest: bool) -> Iterator[Plan]:
    """Yield the plan of one row with the plainest pipeline, if it has one."""
    stored = [found for storage in space.storages if len(found := space.with_storage(row, storage)[1])]
    pp, count = int(row["pp"][0]), space.job.global_batch // int(row["dp"][0] * row["micro_batch"][0])
    pipelines = [(name, v) for name in ("1f1b", *SCHEDULES) for v in space.virtual_stages(pp, name, count)]
    if stored and pipelines:
        schedule, virtual = pipelines[0]
        columns = {
            "recompute": code("recompute", mode),
            "schedule": code("schedule", schedule),
            "virtual_stages": virtual,
        }
        # The second way to store the weights, which is usually ZeRO-1, saves memory and takes no longer.
        storage = stored[-1] if leanest or len(stored) == 1 else stored[1]
        with suppress(InputError):
            yield space.plan(with_columns(storage, **columns)[0])
