import subprocess
import sys
from pathlib import Path

import pytest

from spmd_rules import Mesh, ShardingError, TensorSpec, declare, infer_forward, infer_grad, infer_reverse, register_rule
from spmd_rules.notation import RULES

MESH = Mesh((2, 4))
SCORER = Path(__file__).parents[3] / "shared" / "tools" / "score_sharding.py"


def spec(shape, *mapping, partial=(), op=None):
    return TensorSpec(shape, mapping or None, partial, op)


def layouts(specs):
    return [(s.dims_mapping, s.partial_op, *s.partial) if s.partial else s.dims_mapping for s in specs]


@pytest.mark.skipif(not SCORER.exists(), reason="the answers recorded from Paddle are not here")
def test_the_answers_recorded_from_paddle():
    result = subprocess.run([sys.executable, SCORER], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


class TestEmbedding:
    def infer(self, ids, table, **attrs):
        result = infer_forward("embedding", MESH, [spec((8, 128), *ids), spec((50257, 512), *table)], **attrs)
        return layouts(result.inputs + result.outputs)

    def test_by_ids_and_columns(self):
        assert self.infer((0, -1), (-1, 1)) == [(0, -1), (-1, 1), (0, -1, 1)]

    @pytest.mark.parametrize("padding_idx", [None, 0, -1])
    def test_by_rows(self, padding_idx):
        assert self.infer((0, -1), (1, -1), padding_idx=padding_idx) == [(0, -1), (1, -1), ((0, -1, -1), "sum", 1)]

    @pytest.mark.parametrize("attrs", [{"vocab_parallel": False}, {"sparse": True}])
    def test_rows_are_gathered_for_a_kernel_that_needs_them_all(self, attrs):
        assert self.infer((0, -1), (1, 0), **attrs)[1] == (-1, 0)

    def test_in_a_conflict_the_larger_tensor_keeps_its_layout(self):
        assert self.infer((1, 0), (1, -1)) == [(-1, 0), (1, -1), ((-1, 0, -1), "sum", 1)]

    def test_row_offsets_tile_a_vocabulary_that_does_not_divide(self):
        rows = [spec((50257, 512), 1, -1).piece(MESH, (1, rank))[0] for rank in range(4)]
        assert [piece.start for piece in rows] == [0, 12564, 25128, 37692]
        assert [row for piece in rows for row in piece] == list(range(50257))

    def test_the_gradient_stays_cut_by_rows(self):
        given = [spec((8, 128), 0, -1), spec((1000, 512), 1, -1), spec((8, 128, 512), 0, -1, -1)]
        assert layouts(infer_grad("embedding", MESH, given).outputs) == [((1, -1), "sum", 0)]

    def test_reverse(self):
        inputs = [spec((8, 128)), spec((1000, 512))]
        by_columns, by_rows = spec((8, 128, 512), 0, -1, 1), spec((8, 128, 512), 0, -1, -1, partial=[1])
        assert layouts(infer_reverse("embedding", MESH, inputs, [by_columns]).inputs) == [(0, -1), (-1, 1)]
        assert layouts(infer_reverse("embedding", MESH, inputs, [by_rows]).inputs) == [(0, -1), (1, -1)]


@pytest.mark.parametrize(
    ("op", "how", "passes"),
    [
        ("transpose", "max", True),
        ("neg", "sum", True),
        ("neg", "mean", True),
        ("neg", "max", False),
        ("relu", "max", True),
        ("relu", "sum", False),
        ("softmax", "sum", False),
        ("cast", "sum", False),
        ("sum", "sum", True),
        ("max", "sum", False),
        ("max", "max", True),
    ],
)
def test_a_partial_value_passes_only_where_that_is_sound(op, how, passes):
    result = infer_forward(op, MESH, [spec((8, 8), partial=[1], op=how)])
    expected = ((1,), how) if passes else ((), None)
    assert [(s.partial, s.partial_op) for s in result.inputs + result.outputs] == [expected] * 2


def test_a_bias_is_added_once():
    result = infer_forward("add", MESH, [spec((8, 8), partial=[1]), spec((8,))])
    assert [s.partial for s in result.inputs + result.outputs] == [(1,)] * 3


@pytest.mark.parametrize("op", ["mul", "matmul"])
def test_two_factors_are_not_partial_over_one_axis(op):
    result = infer_forward(op, MESH, [spec((8, 8), partial=[0, 1]), spec((8, 8), partial=[1])])
    assert [s.partial for s in result.inputs + result.outputs] == [(0, 1), (), (0, 1)]


def test_kinds_of_partial_value_do_not_mix():
    result = infer_forward("mean", MESH, [spec((8, 8), 0, -1, partial=[1])], axes=[0])
    assert layouts(result.inputs + result.outputs) == [(0, -1), ((-1,), "mean", 0)]


def test_a_mean_of_unequal_pieces_is_not_a_partial_mean():
    assert layouts(infer_forward("mean", MESH, [spec((10, 8), 1, 0)], axes=0).outputs) == [(0,)]
    assert layouts(infer_forward("sum", MESH, [spec((10, 8), 1, 0)], axes=0).outputs) == [((0,), "sum", 1)]


def test_several_axes_on_a_dimension_keep_their_order():
    result = infer_forward("matmul", MESH, [spec((16, 8), (1, 0), -1), spec((8, 4))])
    assert layouts(result.outputs) == [((1, 0), -1)]
    result = infer_forward("matmul", MESH, [spec((4, 16), -1, (1, 0)), spec((16, 4))])
    assert layouts(result.inputs + result.outputs) == [(-1, (1, 0)), ((1, 0), -1), ((-1, -1), "sum", 0, 1)]
    assert spec((16,), (1, 0)).piece(MESH, (1, 2)) == (range(10, 12),)


@pytest.mark.parametrize(
    ("given", "shape", "expected"),
    [
        (spec((8, 6), 1, -1), (48,), (1,)),
        (spec((8, 6), -1, 0), (48,), (-1,)),
        (spec((2, 12), 0, 1), (24,), ((0, 1),)),
        (spec((24,), (0, 1)), (2, 12), (0, 1)),
        (spec((6, 4), 0, -1), (4, 6), (0, -1)),
        (spec((6, 4), 1, -1), (24,), (-1,)),
    ],
)
def test_a_reshape_keeps_the_cuts_whose_pieces_stay_contiguous(given, shape, expected):
    assert layouts(infer_forward("reshape", MESH, [given], shape=shape).outputs) == [expected]


def test_grouped_queries_are_cut_with_their_keys():
    q, kv = spec((2, 16, 8, 4), 0, -1, 1, -1), spec((2, 16, 4, 4))
    assert layouts(infer_forward("attention", MESH, [q, kv, kv], causal=True).inputs) == [(0, -1, 1, -1)] * 3
    single = spec((2, 16, 1, 4))
    assert layouts(infer_forward("attention", MESH, [q, single, single]).inputs)[:2] == [
        (0, -1, 1, -1),
        (0, -1, -1, -1),
    ]


def test_the_gradients_of_a_column_parallel_matmul():
    result = infer_grad("matmul", MESH, [spec((8, 16), 0, -1), spec((16, 32), -1, 1), spec((8, 32))])
    assert layouts(result.inputs) == [(0, -1), (-1, 1), (0, 1)]
    assert layouts(result.outputs) == [((0, -1), "sum", 1), ((-1, 1), "sum", 0)]


def test_the_gradient_of_an_op_with_several_outputs():
    parts = [spec((8, 4), 1, -1), spec((8, 4))]
    assert layouts(infer_grad("split", MESH, [spec((8, 8)), *parts], sections=2, axis=1).outputs) == [(1, -1)]


def test_reverse_changes_an_output_that_the_op_cannot_produce():
    result = infer_reverse("softmax", MESH, [spec((8, 8))], [spec((8, 8), 0, 1)], axis=-1)
    assert layouts(result.inputs + result.outputs) == [(0, -1)] * 2


@pytest.fixture
def own_rules():
    known = set(RULES)
    yield
    for op in set(RULES) - known:
        del RULES[op]


def test_a_rule_of_ones_own_works_in_every_direction(own_rules):
    register_rule("scan", "b s h, h -> b s h", whole="s")
    x, w = spec((4, 8, 16), 0, 1, -1), spec((16,))
    assert layouts(infer_forward("scan", MESH, [x, w]).outputs) == [(0, -1, -1)]
    assert layouts(infer_reverse("scan", MESH, [x, w], [spec(x.shape, -1, 0, 1)]).inputs) == [(-1, -1, 1), (1,)]
    assert layouts(infer_grad("scan", MESH, [x, w, x]).outputs) == [(0, -1, -1), ((-1,), "sum", 0)]
    with pytest.raises(ShardingError, match="already has a rule"):
        register_rule("scan", "b -> b")


def test_a_rule_of_ones_own_may_have_attributes_and_several_outputs(own_rules):
    register_rule("top", lambda shapes, k: declare("b n -> b k, b k", shapes, whole="n k", sizes={"k": k}))
    x, top = spec((8, 16), 1, 0), spec((8, 3))
    assert layouts(infer_forward("top", MESH, [x], k=3).outputs) == [(1, -1)] * 2
    assert layouts(infer_grad("top", MESH, [x, top, top], k=3).outputs) == [(1, -1)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: spec((8, 8), 0, 0), "axis 0 is used twice"),
        (lambda: spec((8, 8), 0, -1, partial=[0]), "axis 0 is used twice"),
        (lambda: spec((8, 8), 0), "one entry for each dimension"),
        (lambda: spec((8,), -2), "a mesh axis, -1 or a tuple"),
        (lambda: spec((8, 0)), "positive integers"),
        (lambda: spec((8,), partial=[0], op="min"), "sum, mean, max"),
        (lambda: spec((8,), 0).piece(MESH, (2, 0)), "has no device"),
        (lambda: Mesh((2, 0)), "positive integers"),
        (lambda: Mesh(4), "positive integers"),
        (lambda: Mesh((2, 2), names=("dp", "dp")), "distinct name"),
        (lambda: infer_forward("relu", MESH, [spec((8,), 2)]), "names an axis that a mesh of shape"),
        (lambda: infer_forward("relu", (2, 4), [spec((8,))]), "must be a Mesh"),
        (lambda: infer_forward("relu", MESH, spec((8,))), "a list of TensorSpec"),
        (lambda: infer_forward("matmull", MESH, []), "did you mean 'matmul'"),
        (lambda: infer_forward("matmul", MESH, [spec((8, 4)), spec((8, 4))]), "matmul: the shapes"),
        (lambda: infer_forward("matmul", MESH, [spec((4, 4))] * 2, transpose=True), "are: transpose_a, transpose_b"),
        (lambda: infer_forward("add", MESH, [spec((8,))]), "takes 2 inputs, not 1"),
        (lambda: infer_forward("embedding", MESH, [spec((8,)), spec((4, 4, 4))]), "embedding: the shapes"),
        (lambda: infer_forward("embedding", MESH, [spec((8,)), spec((4, 4))], padding_idx=4), "outside a table"),
        (lambda: infer_forward("softmax", MESH, [spec((8,))], axis=1), "out of range"),
        (lambda: infer_forward("reshape", MESH, [spec((8,))], shape=(3, -1)), "cannot give"),
        (lambda: infer_forward("group_norm", MESH, [spec((2, 8))], groups=0), "group_norm"),
        (lambda: infer_reverse("relu", MESH, [spec((8,))], [spec((4,))]), "must have the shapes"),
        (lambda: infer_grad("matmul", MESH, [spec((4, 4))] * 2), "matmul"),
        (lambda: register_rule("bad", "a b => a"), "cannot read the rule"),
        (lambda: register_rule("bad", "a b -> a", whole="c"), "whole names c"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
