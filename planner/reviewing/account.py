"""What was read, what was assumed, and what could not be made out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from planner.program.switches import SWITCHES
from planner.reviewing.files import Files, is_recognised
from planner.trainers.reading.documents import Unknown, is_same
from planner.trainers.reading.reading import DEVICES, MODEL, Reading, Setting


class Account(NamedTuple):
    """What the files at `paths` gave. `sources` says where each key that was `read` or `assumed` came from."""

    paths: list[str]
    read: dict[str, Any]
    assumed: dict[str, Any]
    sources: dict[str, str]
    unread: list[str]
    model: str | None
    is_log_of_other_job: bool


def account_of(reading: Reading, opened: Files, given: Mapping[str, Any]) -> Account:
    def known(keys: Mapping[str, Any]) -> dict[str, Any]:
        order = (DEVICES, *SWITCHES, *keys)
        return {key: keys[key] for key in order if key in keys and key not in reading.unknown}

    devices = None if DEVICES in reading.unknown else reading.stated.get(DEVICES)
    derived = reading.keys_for(devices, {})
    rests_on_default = "micro_batch" in reading.assumed
    read = {"engine": reading.engine} | known(reading.stated | ({} if rests_on_default else derived))
    assumed = known(reading.assumed | (derived if rests_on_default else {})) | _fallbacks(reading)
    sources = reading.sources | dict.fromkeys(derived, "it follows from the number of GPUs")
    if "global_batch" in derived:
        sources["global_batch"] = f"micro-batch x accumulation of {reading.accumulation} x data replicas"
    sources |= dict.fromkeys(_fallbacks(reading), "the script's fallback, unless you --set it")

    disagreements = _disagreements(reading)
    unread = [f"{key}: {cause}" for key, cause in reading.unknown.items() if key not in given]
    unread += [f"{a.document.path} has {a}, but {b.document.path} has {b}, which is taken" for a, b in disagreements]
    unread += [*_too_few_devices(reading, devices), *opened.notes, *reading.unread]
    paths = list(dict.fromkeys(document.path for document in reading.documents))
    others = dict.fromkeys([*opened.idle, *(each.path for each in opened.documents if is_recognised(each))])
    unread += [f"{path}: nothing in it was read" for path in others if path not in paths]
    is_other = any(earlier.document.form == "log" for earlier, _ in disagreements)
    model = None if MODEL in reading.unknown or not reading.model else _model_name(reading)
    return Account(paths, read, assumed, sources, list(dict.fromkeys(unread)), model, is_other)


def _disagreements(reading: Reading) -> list[tuple[Setting, Setting]]:
    """Pair each overridden setting with the one that holds, except where a flag overrides a file, which is meant."""
    pairs = [(earlier, reading.settings[name]) for name, earlier in reading.overridden if name in reading.used]
    return [
        (earlier, later)
        for earlier, later in pairs
        if later.document.form != "command" or earlier.document.form == "log"
        if earlier.value is not None and not isinstance(later.value, Unknown)
        if not is_same(earlier.value, later.value) and not is_same(earlier.value, later.document.values[later.name])
    ]


def _model_name(reading: Reading) -> str:
    spec = reading.model
    if spec is None or isinstance(spec, str):
        return str(spec)
    return f"{spec.layers} layers of width {spec.hidden}" + (f", {spec.experts.count} experts" if spec.experts else "")


def _fallbacks(reading: Reading) -> dict[str, Any]:
    """Return the variables whose fallbacks decided a setting that was read."""
    found = {}
    for setting in (reading.settings[name] for name in reading.used if name in reading.settings):
        for variable in setting.document.rests_on.get(setting.name, ()):
            value = setting.document.variables.get(variable)
            found[f"${variable}"] = "unset" if value is None or isinstance(value, Unknown) else value
    return found


def _too_few_devices(reading: Reading, devices: int | None) -> list[str]:
    tp, pp, cp, ep = (reading.value(key, 1) for key in ("tp", "pp", "cp", "ep"))
    needs = {"tp x pp x cp": tp * pp * cp, "ep x pp": ep * pp}
    return [
        f"The files start {devices:,} GPUs, which cannot hold {what} = {needed:,}"
        for what, needed in needs.items()
        if devices and devices % needed and (ep > 1 or what.startswith("tp"))
    ]
