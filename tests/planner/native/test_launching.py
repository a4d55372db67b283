"""What is refused, and the lines with which an answer ends."""

import re
from dataclasses import replace

import pytest
import torch

from benchmarks.host_cost import alone
from planner import GraphBuilder, apply_plan, estimate, load_model, parallelize, plan
from planner.native.checks import check_plan
from planner.program.switches import Kind, Scope, switches_in
from planner.report.launching import launch_of
from planner.search.simplicity import complexity
from planner.trainers import python_lines
from planner.trainers.native_limits import INTERPRETED, NATIVE, obstacle_to
from tests.planner.native.models import batch_of, graph_of, new_module
from tests.planner.native.ranks import plan_of

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a fake group would be taken for NCCL")
JOB = {"global_batch": 2, "seq_len": 12, "precision": "fp32"}


def run_lines(found, **names):
    """Run the launch lines as a user's script would, and return its variables."""
    found.save("plan.json")
    with alone(found):
        exec("\n".join(launch_of(found, "plan.json").lines), names)
    return names


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_default_plan_ends_with_lines_that_train_the_module():
    found, batch = plan(graph_of("llama"), "1xH100", **JOB), batch_of("llama", 0, 2)
    assert not complexity(found).needs_own_runtime
    names = run_lines(found, module=new_module("llama"), batch=batch)
    torch.testing.assert_close(names["loss"], new_module("llama")(**batch).loss.detach())
    assert isinstance(names["optimizer"], torch.optim.AdamW) and names["optimizer"].defaults["fused"]


def test_a_model_without_a_module_ends_with_lines_for_the_interpreter():
    b = GraphBuilder()
    found = estimate(b.build(b.linear(b.input("x", ("batch", 4)), 3, "fc"), "mse"), "1xH100", global_batch=2)
    names = run_lines(found, batch={"x": torch.zeros(2, 4)}, labels=torch.full((2, 3), 2.0))
    assert float(names["loss"]) == 4  # the bias starts at zero


def test_an_onnx_model_starts_from_its_files_weights():
    from onnx import TensorProto, helper, numpy_helper, save

    weight, x = torch.randn(4, 3), torch.randn(2, 4)
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", n])] for name, n in (("x", 4), ("y", 3))]
    nodes, stored = [helper.make_node("MatMul", ["x", "w"], ["y"])], [numpy_helper.from_array(weight.numpy(), "w")]
    save(helper.make_model(helper.make_graph(nodes, "product", *ends, stored)), "product.onnx")
    found = estimate(load_model("product.onnx", loss="mse"), "1xH100", global_batch=2, precision="fp32")
    names = run_lines(found, batch={"x": x}, labels=torch.zeros(2, 3))
    torch.testing.assert_close(names["loss"], (x @ weight).square().mean())


def test_the_lines_for_plain_fsdp_train_a_decoder_that_is_recomputed():
    found, batch = plan_of("llama", 1, engine="fsdp", recompute="full"), batch_of("llama", 0, 1)
    module, plain = new_module("llama"), new_module("llama")
    with alone(found):
        exec("\n".join(launch_of(found, None).lines).replace('"cuda"', '"cpu"'), {"module": module})
        for each in (module, plain):
            each(**batch).loss.backward()
        torch.testing.assert_close(next(module.parameters()).grad.full_tensor(), next(plain.parameters()).grad)


def other_values(row):
    return [value for value in ((2,) if isinstance(row.values, Kind) else row.values) if value != row.default]


@pytest.mark.parametrize(("runtime", "honoured"), [(apply_plan, NATIVE), (parallelize, INTERPRETED)])
def test_every_switch_that_is_not_listed_as_honoured_is_refused_by_name(runtime, honoured):
    plain, module = plan_of("llama", 1, engine="fsdp"), new_module("llama")
    unlisted = [row for row in switches_in(Scope.TRAINER) if row.key not in honoured]
    assert len(unlisted) > 3
    for row in unlisted:
        for value in other_values(row):
            changed = replace(plain, job=plain.job.with_values(**{row.key: value}))
            with pytest.raises(ValueError, match=f"cannot run .*--(no-)?{row.flag[2:]}"):
                runtime(module, changed)
            if row.key != "compile":
                assert "fully_shard" not in "".join(python_lines(changed))


@pytest.mark.parametrize(
    ("switch", "line"),
    [
        ({"compile": True}, "layer.compile()"),
        ({"optimizer": "sgd"}, "torch.optim.SGD"),
        ({"lora_rank": 2}, "sharded = apply_plan"),
        ({"gradient_dtype": "fp32"}, "sharded = apply_plan"),
        ({"master_weights": False}, "sharded = apply_plan"),
        ({"offload": "optimizer,parameters"}, "sharded = apply_plan"),
    ],
    ids=str,
)
def test_the_lines_of_the_engine_fsdp_carry_each_switch_out(switch, line):
    found = plan_of("llama", 2, engine="fsdp", zero=3, precision="bf16", **switch)
    assert line in "\n".join(launch_of(found, None).lines)


@pytest.mark.parametrize(
    ("name", "layout", "what"),
    [
        ("llama", {"tp": 4}, "do not divide by tp 4"),
        ("llama", {"precision": "fp8"}, "in fp8"),
        ("llama", {"tp": 2, "compile": True, "recompute": "selective"}, "torch.compile fails"),
        ("own", {"cp": 2}, "context parallelism"),
        ("mixtral", {"tp": 2, "etp": 4}, "etp 4 with tp 2"),
    ],
    ids=str,
)
def test_a_refusal_gives_the_flags_of_a_plan_that_is_taken(name, layout, what):
    with pytest.raises(ValueError, match=what) as refusal:
        check_plan(plan_of(name, 4, **layout))
    key, value = re.search(r"--([\w-]+) ?(\w*)", str(refusal.value)).groups()
    changed = {key: int(value) if value.isdigit() else value or layout[key] // 2}
    assert obstacle_to(plan_of(name, 4, **layout | changed)) is None


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda: new_module("gpt2"), "has no weight model.embed_tokens.weight"),
        (lambda: new_module("llama", intermediate_size=8), r"shape \(8, 32\), but the plan is for \(24, 32\)"),
        (lambda: new_module("llama", hidden_act="gelu"), "not the plan's model: its activation"),
        (lambda: "llama", "takes a torch module and a Plan, not str"),
    ],
)
def test_a_module_that_is_not_the_plans_model_is_refused_before_any_rank_waits(module, message):
    with pytest.raises(ValueError, match=message):
        apply_plan(module(), plan_of("llama", 2))


def test_a_failure_in_the_first_batch_is_shown_and_the_next_batch_trains():
    found, batch = plan_of("llama", 1), batch_of("llama", 0, 2)
    with alone(found):
        sharded = apply_plan(new_module("llama"), found)
        for bad, message in [("text", "a batch is a dict"), ({"input_ids": batch["input_ids"]}, "has no labels")]:
            with pytest.raises(ValueError, match=message):
                sharded.forward_backward(bad)
        torch.testing.assert_close(sharded.forward_backward(batch), new_module("llama")(**batch).loss.detach())
