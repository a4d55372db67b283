"""Figures as people read them."""

import re
from collections.abc import Callable
from math import floor, log10

CAUSES = {
    "compute": "compute",
    "recompute": "recompute",
    "tensor": "tensor traffic",
    "context": "context traffic",
    "expert": "expert traffic",
    "data": "data traffic",
    "pipeline": "pipeline traffic",
    "bubble": "pipeline bubble",
    "optimizer": "optimizer",
    "host": "offload",
    "launch": "kernel launches",
}
"""Traffic counts only where no compute hides it."""

KINDS = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "overhead": "overhead",
}


def number(value: float) -> str:
    """Round to three significant digits, since a prediction has no more."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.{max(0, 2 - floor(log10(abs(rounded))))}f}" if value else "0"


def _scaled(value: float, units: dict[str, float]) -> str:
    """Write a value in the largest unit that it reaches. `units` run from the largest down."""
    unit = next((unit for unit, size in units.items() if float(f"{abs(value):.3g}") >= size), [*units][-1])
    return number(value / units[unit]) + unit


def seconds(time_s: float) -> str:
    return _scaled(time_s, {" s": 1, " ms": 1e-3, " us": 1e-6}) if time_s else "0"


def days(count: float) -> str:
    return _scaled(count, {" days": 1, " hours": 1 / 24, " minutes": 1 / 1440})


def size(nbytes: float) -> str:
    if abs(nbytes) < 2**10:
        return f"{nbytes:.0f} B"
    return _scaled(nbytes, {" TiB": 2**40, " GiB": 2**30, " MiB": 2**20, " KiB": 2**10})


def gib(size_gib: float) -> str:
    return size(size_gib * 2**30)


def amount(count: float) -> str:
    """Write a count, such as 8.03B or 59,200."""
    if count < 1000 and count == round(count):
        return f"{count:.0f}"
    return _scaled(count, {"T": 1e12, "B": 1e9, "M": 1e6}) if count >= 999_500 else number(count)


def flops(count: float) -> str:
    return _scaled(count, {" EFLOP": 1e18, " PFLOP": 1e15, " TFLOP": 1e12, " GFLOP": 1e9, " MFLOP": 1e6, " FLOP": 1})


def tidy(figure: str) -> str:
    """Drop the zeros that end the decimals of an exact figure, so that 5.00 s becomes 5 s."""
    return re.sub(r"(?:(\.\d*[1-9])|\.)0+(?!\d)", r"\1", figure)


def share(fraction: float) -> str:
    return f"{fraction:.1%}"


def change(new: float, old: float) -> str:
    """Write a relative change, such as +38%, or +0.4% where it is small."""
    ratio = new / old - 1
    return f"{ratio:+.{0 if abs(ratio) >= 0.0995 else 1}%}" if abs(ratio) >= 0.0005 else "same"


def signed(value: float, show: Callable[[float], str]) -> str:
    return "-+"[value > 0] + show(abs(value))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def shape(sizes: tuple[int, ...] | list[int]) -> str:
    return "x".join(map(str, sizes)) or "scalar"


def batch(samples: int, seq_len: int | None) -> str:
    return f"{counted(samples, 'sequence')} of {seq_len:,} tokens" if seq_len else counted(samples, "sample")


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def pattern(name: str) -> str:
    """Give a name that stands for all the repeats of a block, as `--pin` takes it."""
    return name.replace("{i}", "*")
