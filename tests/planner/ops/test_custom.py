import numpy as np
import pytest
import torch

from planner import SGD, GraphBuilder, Plan, Trainer, estimate, register_op, validate
from planner.ops import OPS, custom
from spmd_rules.notation import RULES


@pytest.fixture(autouse=True)
def forget_ops():
    yield
    while custom._registered:
        name = custom._registered.pop()
        del OPS[name], RULES[name]


def register_projection(**changes):
    parts = {
        "kernel": lambda x, w, gain: gain * np.sin(x) @ w,
        "gradient": lambda dy, x, w, gain: (gain * dy @ w.T * np.cos(x), gain * np.sin(x).T @ dy),
        "flops": lambda x, w, gain: 2 * x[0] * x[1] * w[1],
    }
    register_op("project", "b k, k n -> b n", **parts | changes)


def planned(width=8, **layout):
    b = GraphBuilder()
    hidden = b.linear(b.input("x", ("batch", 4)), width, "fc", bias=False)
    model = b.build(b.project(hidden, b.parameter("w", (width, width // 2)), gain=0.5, name="y"))
    return estimate(model, "1x4xH100", global_batch=4, **layout)


def test_it_trains_as_in_pytorch_when_it_is_cut():
    register_projection()
    plan = planned(tp=2)
    assert plan.parameter_shapes()["w"] == (4, 4)
    assert validate(plan).passed
    trainer, (x, y) = Trainer(plan, SGD(lr=0.1)), np.random.default_rng(0).standard_normal((2, 4, 4))
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in trainer.weights().items()}
    loss = (0.5 * (torch.tensor(x) @ weights["fc.weight"].T).sin() @ weights["w"] - torch.tensor(y)).square().mean()
    loss.backward()
    assert trainer.step([x], y) == pytest.approx(loss.item(), rel=1e-12)
    for name, gradient in trainer.gradients().items():
        np.testing.assert_allclose(gradient, weights[name].grad, atol=1e-12)


def test_it_is_priced_at_its_local_shape():
    register_projection()
    row = next(row for row in planned(4096, tp=2, micro_batch=2).ops() if row.name == "y")
    assert row.flops == 2 * 2 * 2048 * 2048
    assert row.backward_s > row.forward_s > 0


def test_several_outputs_and_integer_inputs():
    register_op(
        "both",
        "... h, ... -> ... h, ... h",
        lambda x, n: (x * n[..., None], x * x),
        lambda da, db, x, n: (da * n[..., None] + 2 * x * db, None),
    )
    b = GraphBuilder()
    one, other = b.ops("both", b.linear(b.input("x", ("batch", 4)), 8, "fc"), b.input("n", ("batch",), "int"))
    assert validate(estimate(b.build(one * other), "1x4xH100", global_batch=4, tp=2)).passed


def test_validation_finds_a_rule_that_promises_too_much():
    register_projection(kernel=lambda x, w, gain: np.sin(x @ w))
    assert validate(planned(tp=2)).reason.startswith("the value y ")


def test_a_kernel_that_disagrees_with_its_rule_is_named():
    register_projection(kernel=lambda x, w, gain: x)
    with pytest.raises(ValueError, match="the kernel of project returned the shapes"):
        validate(planned(), full_size=True)
    register_projection(gradient=lambda dy, x, w, gain: x)
    with pytest.raises(ValueError, match="one value for each of its inputs"):
        validate(planned())


def test_a_saved_plan_needs_the_op_to_be_registered(tmp_path, monkeypatch):
    register_projection()
    planned(tp=2).save(tmp_path / "plan.json")
    assert validate(Plan.load(tmp_path / "plan.json")).passed
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="project"):
        patch.delitem(OPS, "project")
        Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("name", "rule", "message"),
    [("relu", "a -> a", "built in"), ("my op", "a -> a", "takes a name"), ("mine", "a a", "cannot read the rule")],
)
def test_a_bad_registration_changes_nothing(name, rule, message):
    before = dict(OPS), dict(RULES)
    with pytest.raises(ValueError, match=message):
        register_op(name, rule, np.negative, np.negative)
    assert before == (OPS, RULES)
