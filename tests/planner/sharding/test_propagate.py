"""`propagate` and pins, as a user meets them."""

import pytest

from planner import GraphBuilder, load_model, propagate
from spmd_rules import Mesh, TensorSpec

MESH = Mesh((2, 4), names=("dp", "tp"))


@pytest.fixture(scope="module")
def mlp():
    b = GraphBuilder("mlp")
    hidden = b.gelu(b.linear(b.input("x", ("batch", 16)), 64, "up"), name="hidden")
    return b.build(b.linear(hidden, 16, "down"))


def steps(result):
    return [(step.tensor, step.kind, *step.axes) for step in result.reshards]


def test_a_column_split_implies_the_row_split_and_one_reduction(mlp):
    result = propagate(mlp, MESH, {"x": "[dp, -]", "up.weight": "[tp, -]"})
    mappings = {name: result[name].dims_mapping for name in ("up.bias", "hidden", "down.weight", "down", "labels")}
    assert mappings == {"up.bias": (1,), "hidden": (0, 1), "down.weight": (-1, 1), "down": (0, -1), "labels": (0, -1)}
    assert result["down.product"].partial == (1,)
    assert steps(result)[0] == ("down.product", "all_reduce", "tp")
    assert "all_reduce(tp) down.product: [dp, -] sum(tp) -> [dp, -]" in str(result)
    assert "hidden [dp, tp] = gelu(up [dp, tp])" in str(result)


def test_layouts_spread_backwards_too(mlp):
    result = propagate(mlp, MESH, {"down": "[dp, -]", "down.weight": "[-, tp]"})
    assert (result["x"].dims_mapping, result["up.weight"].dims_mapping) == ((0, -1), (1, -1))


def test_the_result_is_a_fixed_point(mlp):
    first = propagate(mlp, MESH, {"hidden": "[dp, tp]"}).layouts
    pins = {name: spec for name, spec in first.items() if spec.partial_op != "mean"}
    assert propagate(mlp, MESH, pins).layouts == first


@pytest.mark.parametrize("layout", ["[dp*tp, -]", "dp*tp,-", ((0, 1), -1), TensorSpec((8, 16), ((0, 1), -1))])
def test_each_way_to_write_a_layout(mlp, layout):
    assert propagate(mlp, MESH, {"x": layout})["down"].dims_mapping == ((0, 1), -1)


def test_pins_that_disagree_across_an_op_get_a_reshard_between_them(mlp):
    result = propagate(mlp, MESH, {"up": "[tp, -]", "hidden": "[-, tp]"})
    assert (result["up"].dims_mapping, result["hidden"].dims_mapping) == ((1, -1), (-1, 1))
    assert [step.kind for step in result.reshards if step.tensor in ("up", "hidden")] == ["all_to_all"]


def test_two_globs_give_llama_megatrons_layout():
    pins = {"input_ids": "[dp, -]", "*.q_proj.weight": "[tp, -]", "*.up_proj.weight": "[tp, -]"}
    result = propagate(load_model("llama-3-8b"), MESH, pins)
    for names, mapping in [("self_attn.k self_attn.v mlp.gate", (1, -1)), ("self_attn.o mlp.down", (-1, 1))]:
        assert {result[f"model.layers.31.{name}_proj.weight"].dims_mapping for name in names.split()} == {mapping}
    assert [step.kind for step in result.reshards if "layers" in step.tensor] == ["all_reduce"] * 2


def test_a_fused_qkv_is_cut_by_heads():
    result = propagate(load_model("gpt3-175b"), MESH, {"*.c_attn.weight": "[-, tp]"})
    assert "c_attn.weight [-, (-, tp, -)]" in str(result)
    assert [step.kind for step in result.reshards] == ["all_reduce"]


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"up.wieght": "[tp, -]"}, "'up.wieght' matches no tensor of mlp. Did you mean 'up.weight'"),
        ({"*.weight": "[tp, -]", "up.weight": "[-, tp]"}, r"\*.weight=\[tp, -\] and up.weight=\[-, tp\] contradict"),
        ({"up.weight": "[tp]"}, "it has 1 dimensions, but the tensor has 2"),
        ({"up.weight": "[tp, tp]"}, "up.weight.*used twice"),
        ({"up.weight": "[pp, -]"}, "no axis 'pp'"),
        ({"up.weight": "[-, -] sum(tp)"}, "only a computed tensor"),
        ({"up.weight": (2, -1)}, "names an axis"),
        ({"up.weight": 1}, "up.weight"),
    ],
)
def test_a_bad_pin_is_named(mlp, pins, message):
    with pytest.raises(ValueError, match=message):
        propagate(mlp, MESH, pins)


def test_a_tuple_is_no_mesh():
    with pytest.raises(ValueError, match="a mesh such as"):
        propagate(load_model("gpt2"), (2, 4), {})
