from planner.cli.options import Json, PlanPath, Price, Tokens
from planner.cli.output import answer


def compare(
    first: PlanPath, second: PlanPath, tokens: Tokens = None, price: Price = None, as_json: Json = False
) -> None:
    """Set two saved plans side by side, cause by cause.

    \b
    Example:
      plan-model compare ours.json searched.json --tokens 1T --price 2.50
    """
    from planner.plans.plan import Plan
    from planner.report.budget import read_budget
    from planner.report.comparison import comparison_figures, comparison_screen
    from planner.report.figures import Report

    budget = read_budget(tokens, price)
    a, b = (Report(Plan.load(path), budget=budget) for path in (first, second))
    answer(as_json, comparison_figures(a, b), comparison_screen(a, b, (first, second)))
