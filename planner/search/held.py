"""What follows from the options that the user holds: a schedule needs a pipeline, and so on."""

from math import prod

from cluster_specs.inputs.errors import warn
from planner.program.request import Request
from planner.program.switches import Scope, switches_in

DEGREES = ("dp", "tp", "pp", "cp")


def _needs(given: Request) -> dict[str, str]:
    """For each option that is held and does nothing without it, name the degree that must be above 1."""
    return {
        switch.key: switch.needs.key
        for switch in switches_in(Scope.LAYOUT)
        if switch.needs and getattr(given, switch.key) not in (None, switch.default)
    }


def unassigned_devices(given: Request, devices: int) -> int:
    """Return the product of the degrees that are left open."""
    return int(devices // prod(getattr(given, degree) or 1 for degree in DEGREES))


def needed_degrees(given: Request, devices: int) -> set[str]:
    """Name the open degrees that must be above 1 for the held options to take effect."""
    degrees = {degree for degree in _needs(given).values() if getattr(given, degree) is None}
    return degrees if unassigned_devices(given, devices) > 1 else set()


def warn_of_idle_options(given: Request, devices: int) -> None:
    for key, degree in _needs(given).items():
        if degree not in needed_degrees(given, devices) and getattr(given, degree) in (None, 1):
            warn(f"{key}: this needs {degree} above 1, which the cluster and the other options leave no room for.")
    if given.zero == 0 and (given.zero_group or 1) > 1:
        warn("zero_group: this needs zero above 0, and so has no effect.")
