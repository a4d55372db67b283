"""Quantities as people type them, and back."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Annotated

from pydantic import BeforeValidator

from cluster_specs.inputs.errors import InputError, quoted

MAX_COUNT = 10**18
_LARGEST, _SMALLEST = Decimal("1e30"), Decimal("1e-30")

_DECIMAL = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}
_BINARY = {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_PREFIXES = _DECIMAL | _BINARY
# "8k" is how everyone writes a context of 8192, and "15T" is how everyone writes 15e12 tokens.
_COUNT_UNITS = _PREFIXES | {"k": 2**10, "b": 10**9}
_BYTE_UNITS = {prefix + name: size for prefix, size in _PREFIXES.items() for name in ("b", "byte", "bytes")}
_FLOP_UNITS = {prefix + name: size for prefix, size in _DECIMAL.items() for name in ("flop/s", "flops", "flops/s")}
_SUBSECONDS = {"s": 0, "ms": -3, "us": -6, "\N{GREEK SMALL LETTER MU}s": -6, "ns": -9}
_TIME_UNITS = {name + end: Decimal(10) ** power for name, power in _SUBSECONDS.items() for end in ("", "ec")}

_QUANTITY = re.compile(
    r"(?P<sign>[+-]?)(?:(?P<grouped>[1-9]\d{0,2}(?:[,_ ']\d{3})+(?:\.\d+)?)|(?P<plain>\d+(?:[.,]\d*)?|\.\d+))"
    r"(?P<exponent>e[+-]?\d{1,3})? *(?P<unit>[^\d ,.].*)?",
    re.IGNORECASE | re.ASCII,
)
_RATE = re.compile(r"(?P<prefix>[kmgtp]i??|)(?P<what>bits?|bytes?|b)(?P<per>/s|/sec|ps)", re.IGNORECASE | re.ASCII)


def _split(value: object, example: str, *, allow_zero: bool = False) -> tuple[Decimal, str]:
    """Return the exact number, and the unit after it."""
    text = ""
    if isinstance(value, str):
        text = unicodedata.normalize("NFKC", value[:200]).strip().replace("\N{MINUS SIGN}", "-")
    elif isinstance(value, Real) and not isinstance(value, bool) and not value < -1e100 and value < 1e100:
        text = str(value)
    match = _QUANTITY.fullmatch(text) if len(text) < 100 else None
    if not match:
        raise InputError(f"{quoted(value)} is not a finite number. Write it like {example}.")
    digits = re.sub("[,_ ']", "", match["grouped"]) if match["grouped"] else match["plain"].replace(",", ".")
    number = Decimal(match["sign"] + digits + (match["exponent"] or ""))
    if number < 0 or (number == 0 and not allow_zero):
        raise InputError(f"{quoted(value)} must be {'zero or more' if allow_zero else 'above zero'}.")
    if number and not _SMALLEST < number < _LARGEST:
        raise InputError(f"{quoted(value)} is out of range. Write it like {example}.")
    return number, (match["unit"] or "").replace(" ", "")


def _bad_unit(value: object, unit: str, example: str) -> InputError:
    cause = f"has the unknown unit {quoted(unit)}" if unit else "has no unit, so it is ambiguous"
    return InputError(f"{quoted(value)} {cause}. Write it like {example}.")


def _scaled(value: object, units: Mapping[str, int | Decimal], example: str, *, allow_zero: bool = False) -> Decimal:
    number, unit = _split(value, example, allow_zero=allow_zero)
    if unit.lower() not in units:
        raise _bad_unit(value, unit, example)
    return number * units[unit.lower()]


def parse_count(value: object) -> int:
    """Read a whole number above zero. `k` is 1024; `M`, `B` or `G`, and `T` are powers of ten; `Mi` and `Gi` of two."""
    count = _scaled(value, _COUNT_UNITS, "8192, 8k, 1e9 or 15T")
    if count != count.to_integral_value():
        raise InputError(f"{quoted(value)} is not a whole number.")
    if count > MAX_COUNT:
        raise InputError(f"{quoted(value)} is above the limit of {MAX_COUNT:.0e}.")
    return int(count)


def parse_number(value: object) -> float:
    """Read a finite number above zero, or a percentage."""
    return float(_scaled(value, {"": 1, "%": Decimal("0.01")}, "0.8, with no unit"))


def parse_share(value: object) -> float:
    """Read a part of a whole, from nothing up to less than all of it."""
    share = float(_scaled(value, {"": 1, "%": Decimal("0.01")}, "0.08 or 8%", allow_zero=True))
    if share >= 1:
        raise InputError(f"{quoted(value)} must be below 100%. Write it like 0.08 or 8%.")
    return share


def parse_bytes(value: object) -> int:
    """Read a size with its unit. `GB` is 10^9 bytes and `GiB` is 2^30."""
    return max(1, round(_scaled(value, _BYTE_UNITS, "'80 GiB' or '80 GB'")))


def parse_bytes_per_s(value: object) -> float:
    """Read a bandwidth. `Gb/s`, `Gbit/s` and `gbps` are bits; `GB/s` is bytes; `gb/s` is refused as ambiguous."""
    example = "'400 Gb/s' (bits) or '50 GB/s' (bytes)"
    number, unit = _split(value, example)
    match = _RATE.fullmatch(unit)
    if not match:
        raise _bad_unit(value, unit, example)
    prefix, what, per = match.groups()
    # Where all letters share one case, the case of the b says nothing, and only custom is left to go by.
    if (what == "b" and unit.islower() and per != "ps") or (what == "B" and per == "PS"):
        raise InputError(f"{quoted(value)} is ambiguous: bits or bytes? Write it like {example}.")
    is_bits = what == "b" or what.lower().startswith("bit")
    return float(number * _PREFIXES[prefix.lower()] / (8 if is_bits else 1))


def parse_seconds(value: object) -> float:
    """Read a duration with its unit. Zero is allowed, since a latency may be left out of the account."""
    return float(_scaled(value, _TIME_UNITS, "'5 us' or '1.5 ms'", allow_zero=True))


def parse_time_limit(value: object) -> float:
    """Read a duration, which is in seconds unless it has a unit."""
    return float(_scaled(value, _TIME_UNITS | {"": 1, "m": 60, "min": 60, "h": 3600}, "30, '30 s' or '2 min'"))


def parse_days(value: object) -> float:
    """Read a long duration with its unit, and return it in days."""
    minutes = {"min": 1, "minute": 1, "h": 60, "hr": 60, "hour": 60, "d": 1440, "day": 1440, "w": 10080, "week": 10080}
    return float(_scaled(value, minutes | {f"{unit}s": size for unit, size in minutes.items()}, "12h, 3d or 2w") / 1440)


def parse_flops_per_s(value: object) -> float:
    return float(_scaled(value, _FLOP_UNITS, "'989 TFLOP/s'"))


def _format(value: float, unit: str, size: int | Decimal, parse: Callable[[object], float]) -> str:
    """Write the shortest text in `unit` that parses back to exactly `value`."""
    for digits in range(1, 25):
        text = f"{Decimal(f'{Decimal(value) / size:.{digits}g}').normalize():f} {unit}"
        if parse(text) == value:
            break
    return text


def format_bytes(nbytes: int) -> str:
    return _format(nbytes, "GiB", 2**30, parse_bytes)


def format_bytes_per_s(bytes_per_s: float, *, bits: bool = False) -> str:
    return _format(bytes_per_s, "Gb/s" if bits else "GB/s", 10**9 // (8 if bits else 1), parse_bytes_per_s)


def format_seconds(time_s: float) -> str:
    return _format(time_s, "us", Decimal("1e-6"), parse_seconds)


def format_flops_per_s(flops_per_s: float) -> str:
    return _format(flops_per_s, "TFLOP/s", 10**12, parse_flops_per_s)


Count = Annotated[int, BeforeValidator(parse_count, json_schema_input_type=int | str)]
Number = Annotated[float, BeforeValidator(parse_number, json_schema_input_type=float | str)]
Share = Annotated[float, BeforeValidator(parse_share, json_schema_input_type=float | str)]
Bytes = Annotated[int, BeforeValidator(parse_bytes, json_schema_input_type=str)]
BytesPerSecond = Annotated[float, BeforeValidator(parse_bytes_per_s, json_schema_input_type=str)]
Seconds = Annotated[float, BeforeValidator(parse_seconds, json_schema_input_type=str)]
TimeLimit = Annotated[float, BeforeValidator(parse_time_limit, json_schema_input_type=float | str)]
FlopsPerSecond = Annotated[float, BeforeValidator(parse_flops_per_s, json_schema_input_type=str)]
