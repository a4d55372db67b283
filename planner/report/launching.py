"""How to launch a plan: with the user's own module, by an export to a trainer, or on the interpreter."""

from math import ceil
from typing import NamedTuple

from planner.plans.exporting import ExportOption, export_options, trainers_for_job, usable_export
from planner.plans.plan import Plan
from planner.report import wording
from planner.trainers import DEFAULT_ENGINE, native_lines, python_lines
from planner.trainers.native_limits import INTERPRETED, obstacle_to, unhonoured_switch
from planner.trainers.native_modules import has_module

_UNSAVED = "plan.json"


class Launch(NamedTuple):
    """`sentence` leads up to the `lines`, which are a shell command or Python. `target` is what they export to."""

    target: str | None
    sentence: str
    lines: tuple[str, ...]


def launch_of(plan: Plan, plan_path: str | None) -> Launch:
    path = plan_path or _UNSAVED
    lead = "Run" if plan_path else f"Save the plan with -o {path}, and run"
    launch = (
        _by_python(plan, path, lead)
        or _without_module(plan, path, lead)
        or _by_export(plan, path, lead)
        or _by_own_runtime(plan, path, lead)
    )
    if plan.estimate.fits:
        return launch
    return launch._replace(sentence=f"As it stands, it would run out of memory. {launch.sentence}")


def _by_export(plan: Plan, path: str, lead: str) -> Launch | None:
    return _exported(plan, usable_export(plan, path), lead)


def _exported(plan: Plan, option: ExportOption | None, lead: str) -> Launch | None:
    if not (option and option.command and option.as_run):
        return None
    if not option.as_priced and plan.estimate.fits:
        estimate = option.as_run.estimate
        figures = f"{wording.seconds(estimate.step_time_s)} a step and {wording.gib(estimate.peak_memory_gib)}"
        lead = f"As {option.target} runs this plan, the prediction is {figures}. {lead}"
    return Launch(option.target, f"{lead}:", (option.command,))


def _by_python(plan: Plan, path: str, lead: str) -> Launch | None:
    if not (lines := python_lines(plan, path)):
        return None
    if lines != native_lines.python_lines(plan, path):
        return Launch(None, "Under torchrun, set up your module with PyTorch's FSDP:", tuple(lines))
    sentence = f"{lead} these lines under torchrun, to train your own module on native PyTorch:"
    return Launch(None, sentence, (*lines, *_other_trainer(plan, path)))


def _without_module(plan: Plan, path: str, lead: str) -> Launch | None:
    """An ONNX file or a graph of the user's own gives no module to hand to a trainer."""
    if has_module(plan.graph) or plan.job.engine != DEFAULT_ENGINE or unhonoured_switch(plan.job, INTERPRETED):
        return None
    if not (export := _other_trainer(plan, path)):
        return None  # the last resort is the interpreter too, and says why
    sentence = f"{lead} these lines under torchrun, to train the model on this project's interpreter:"
    return Launch(None, sentence, (*_interpreter_lines(plan, path), *export))


def _other_trainer(plan: Plan, path: str) -> list[str]:
    option = usable_export(plan, path)
    return [f"# Or train it with {option.target}: {option.command}"] if option else []


def _interpreter_lines(plan: Plan, path: str) -> tuple[str, ...]:
    if has_module(plan.graph):
        model = f"model = parallelize(module, Plan.load({path!r}))"
    else:
        start = "stored weights" if "path" in plan.graph.origin else "random weights; load_state_dict gives it others"
        model = f"model = parallelize(None, Plan.load({path!r}))  # it starts from {start}"
    inputs = ", ".join(f"batch[{tensor.name!r}]" for tensor in plan.graph.inputs)
    labels = ", labels" if plan.graph.label else ""
    return (
        "import torch",
        "from planner import Plan, parallelize",
        model,
        native_lines.optimizer_line(plan, "model"),
        f"loss = model.forward_backward([{inputs}]{labels})  # and then optimizer.step()",
    )


def _native_runner_up(plan: Plan) -> str:
    """Name the tolerance at which the search would return a plan that needs no interpreter."""
    if not (other := next(filter(python_lines, plan.runners_up), None)):
        return ""
    fastest_s = min(each.estimate.step_time_s for each in (plan, *plan.runners_up))
    percent = ceil(100 * (other.estimate.step_time_s / fastest_s - 1))
    return f" With --tolerance {percent}% you get one that PyTorch runs by itself, such as {other.layout}."


def _by_own_runtime(plan: Plan, path: str, lead: str) -> Launch:
    options = export_options(plan, path)
    obstacles = "; ".join(each.obstacle or f"it would be slower or less safe on {each.target}" for each in options)
    if has_module(plan.graph) and (obstacle := obstacle_to(plan)):
        obstacles += f"; apply_plan cannot run {obstacle.what}"
    trainers = [name for name in trainers_for_job(plan) if name != plan.job.engine]
    advice = f" For one that suits a trainer, plan with --engine {' or '.join(trainers)}." if trainers else ""
    if lacking := unhonoured_switch(plan.job, INTERPRETED):
        # A trainer on which the plan is slower or tighter than was priced is still better than none.
        fitting = {each: each.as_run.estimate for each in options if each.as_run and each.as_run.estimate.fits}
        best = min(fitting, key=lambda each: (not fitting[each].safe, fitting[each].step_time_s), default=None)
        if launch := _exported(plan, best, lead):
            caveat = f"No trainer runs this plan as fast and as safely as it was priced.{advice}"
            return launch._replace(sentence=f"{caveat} {launch.sentence}")
        reason = f"{obstacles}; and this project's interpreter cannot run {lacking.what}"
        return Launch(None, f"Nothing can launch this plan: {reason}.{advice}", ())
    priced = "" if plan.job.engine == DEFAULT_ENGINE else f" The figures above are for {plan.job.engine}, not for that."
    return Launch(
        None,
        f"No export takes this plan ({obstacles}), so it needs this project's interpreter.{priced}"
        f"{_native_runner_up(plan) or advice} {lead} these lines under torchrun:",
        _interpreter_lines(plan, path),
    )
