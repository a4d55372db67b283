"""From what was read to a plan that can be priced."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from cluster_specs import Cluster
from cluster_specs.inputs.errors import InputError
from planner import api
from planner.graph.ir import Graph
from planner.plans.plan import Plan
from planner.program.switches import SWITCHES, Scope
from planner.sharding.standard import expert_factors
from planner.trainers import UNKNOWN_ENGINE, engine_named, readers
from planner.trainers.reading.documents import Document
from planner.trainers.reading.reading import DEVICES, MODEL, Reading

_NEVER_GUESSED = ("seq_len", "micro_batch", "global_batch")


def read(documents: Sequence[Document]) -> Reading:
    """Give all documents to the first trainer that recognises one of them."""
    for reader in readers().values():
        if any(map(reader.recognises, documents)):
            return reader.read(documents)
    return Reading(None, [])


def open_keys(reading: Reading, given: Mapping[str, Any], devices: int | None) -> dict[str, str]:
    """Return the job keys that a prediction needs and that neither the files nor the user gave, each with the cause."""
    found = {key: cause for key, cause in reading.unknown.items() if key not in (MODEL, DEVICES)}
    known = reading.assumed | reading.stated | dict(given)
    if reading.accumulation:
        known["global_batch"] = True
    known |= reading.keys_for(devices, given)
    found |= {key: "the files do not state it" for key in _NEVER_GUESSED if key not in known | found}
    return {key: cause for key, cause in found.items() if key not in given}


class Settled(NamedTuple):
    """A job's `plan`, the job `keys` from which it was made, and `notes` on what had to be left out of it."""

    plan: Plan
    keys: dict[str, Any]
    notes: list[str]


@dataclass(frozen=True)
class Circumstances:
    """What stays the same while the files are edited. `given` are the job keys by which the user overrides them."""

    graph: Graph
    cluster: Cluster
    given: Mapping[str, Any]

    def estimate(self, keys: Mapping[str, Any]) -> Plan:
        return api.estimate(self.graph, self.cluster, **keys)

    def settle(self, reading: Reading) -> Settled:
        """Price the job. If its engine refuses, leave out one switch, or else use an engine that takes any layout."""
        wanted = self._keys(reading)
        keys, notes = _within_engine(reading, wanted)
        try:
            return Settled(self.estimate(keys), keys, notes)
        except InputError as error:
            refusal = error
        cause = str(refusal).partition(". ")[0].rstrip(".")
        for key in (key for key in keys if SWITCHES[key].scope is Scope.TRAINER and SWITCHES[key].optional):
            with suppress(InputError):
                fewer = {other: value for other, value in keys.items() if other != key}
                return Settled(self.estimate(fewer), fewer, [*notes, f"{_origin(reading, key)} is left out: {cause}"])
        with suppress(InputError):
            keys, notes = _within_engine(reading, wanted | {"engine": UNKNOWN_ENGINE, "passes": None})
            note = (
                f"This is beyond what is modelled: {cause}. So the job is priced for a well-tuned trainer of any kind"
            )
            return Settled(self.estimate(keys), keys, [*notes, note])
        raise refusal

    def _keys(self, reading: Reading) -> dict[str, Any]:
        cluster, layers = self.cluster, sum(layer.block.role == "layer" for layer in self.graph.layers)
        keys = {key: value for key, value in (reading.assumed | reading.stated).items() if key in SWITCHES}
        keys |= reading.keys_for(cluster.devices, self.given, devices_per_node=cluster.devices_per_node, layers=layers)
        # These are the defaults wherever the device has them.
        if keys.get("flash_attention"):
            del keys["flash_attention"]
        if reading.assumed.get("precision") == "bf16":
            del keys["precision"]
        if not expert_factors(self.graph):
            keys.pop("etp", None)
        keys = {"engine": reading.engine, **keys, **self.given}
        if keys["engine"] and engine_named(keys["engine"]).pipeline_lowers_zero and keys.get("pp", 1) > 1:
            keys["zero"] = min(keys.get("zero", 0), 1)
        return {key: value for key, value in keys.items() if value is not None and key in SWITCHES}


def _within_engine(reading: Reading, keys: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Leave out the switches that the engine lacks. Name each one whose value differs from how the engine runs."""
    engine = engine_named(keys.get("engine") or UNKNOWN_ENGINE)
    lacking = {
        key: value
        for key, value in keys.items()
        if SWITCHES[key].scope is Scope.TRAINER and not engine.takes(key, value)
    }
    notes = [
        f"{_origin(reading, key)} is not modelled for {engine.name}"
        for key, value in lacking.items()
        if value and value != engine.default(key) and key not in reading.assumed
    ]
    return {key: value for key, value in keys.items() if key not in lacking and value is not None}, notes


def _origin(reading: Reading, key: str) -> str:
    return f"{key} ({reading.sources[key]})" if reading.sources.get(key) else key
