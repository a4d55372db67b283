"""From a step time to days and money."""

from dataclasses import dataclass
from math import ceil

from cluster_specs.inputs.errors import InputError
from cluster_specs.inputs.units import parse_count, parse_number
from planner.plans.plan import Plan
from planner.report import wording

_CURRENCY_SIGNS = "$€£¥₹"


@dataclass(frozen=True)
class Training:
    """A whole run at the predicted speed. What needs a figure that was not given is None."""

    tokens: int | None
    steps: int | None
    days: float | None
    device_hours: float | None
    price: float | None
    cost: float | None
    cost_per_billion_tokens: float | None


@dataclass(frozen=True)
class Budget:
    """`price` is for one device for one hour. For a model without a sequence, `tokens` counts samples."""

    tokens: int | None = None
    price: float | None = None
    currency: str = ""

    def training(self, plan: Plan) -> Training | None:
        if not (self.tokens or self.price):
            return None
        tokens_a_step = plan.job.global_batch * (plan.job.seq_len or 1)
        step_h, devices = plan.estimate.step_time_s / 3600, plan.cluster.devices
        steps = self.tokens and ceil(self.tokens / tokens_a_step)
        step_cost = self.price and self.price * step_h * devices
        return Training(
            tokens=self.tokens,
            steps=steps,
            days=steps and steps * step_h / 24,
            device_hours=steps and steps * step_h * devices,
            price=self.price,
            cost=steps and step_cost and steps * step_cost,
            cost_per_billion_tokens=step_cost and step_cost * 1e9 / tokens_a_step,
        )

    def money(self, amount: float) -> str:
        return self.currency + (f"{amount:.2f}" if 0.1 <= amount < 100 else wording.amount(amount))


def read_budget(tokens: float | str | None, price: float | str | None) -> Budget:
    """Read --tokens and --price. A price may carry a currency sign, which the reports then show."""
    currency = next((sign for sign in _CURRENCY_SIGNS if sign in str(price)), "")
    flag = "--tokens"
    try:
        count = None if tokens is None else parse_count(tokens)
        flag = "--price"
        return Budget(count, None if price is None else parse_number(str(price).replace(currency, "", 1)), currency)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None
