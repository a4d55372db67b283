"""Any reshard path keeps the tensor, and moves the bytes that were priced."""

import random

import numpy as np
import pytest

from planner.executor.collectives import run_step
from planner.executor.shards import gather_copies
from planner.graph.ir import Tensor
from planner.ops.local_op import ShapeEnv
from planner.pricing.work import Place, step_work
from spmd_rules import Mesh
from spmd_rules.layout import PARTIAL_OPS, Layout
from spmd_rules.resharding import COLLECTIVES, is_legal, reshard_path
from tests.planner.random_plans import dealt, random_layout

TENSOR = Tensor("x", (("a",), ("b", "c")), "fp32")


def check_path(source, target, shape_env):
    mesh, whole = shape_env.mesh, np.random.default_rng(0).standard_normal(TENSOR.shape(shape_env.sizes))
    pieces, layout, path = dealt(whole, TENSOR, source, shape_env), source, reshard_path(source, target, mesh)
    for step in path:
        assert step.source == layout and is_legal(step, mesh)
        (pieces, elements), layout = run_step(step, pieces, TENSOR, shape_env), step.target
        priced = step_work(step, TENSOR, "fp32", Place(shape_env, mesh)).collectives
        assert 4 * elements == sum(collective.nbytes for collective in priced), step
        for copy in gather_copies(pieces, TENSOR, layout, shape_env):
            assert np.abs(copy - whole).max() < 1e-12, step
    assert layout == target
    return {step.kind for step in path}


def test_random_paths():
    kinds = set()
    for seed in range(400):
        rng = random.Random(seed)
        mesh = Mesh(rng.choice([(2,), (3,), (2, 2), (2, 3), (4, 2), (2, 2, 2), (3, 2, 2)]))
        sizes = {factor: rng.choice([2, 4, 7, 12, 13]) for factor in TENSOR.factors}
        ends = [random_layout(rng, list(sizes.values()), mesh, partial=True) for _ in range(2)]
        kinds |= check_path(
            *(end.with_partial(end.partial, rng.choice(PARTIAL_OPS)) for end in ends), ShapeEnv(sizes, mesh)
        )
    assert kinds == {*COLLECTIVES, "slice", "keep_once", "pad"}


@pytest.mark.parametrize("target", [Layout(((), (), ())), Layout(((), ("0",), ()))])
def test_pieces_may_be_empty(target):
    assert check_path(Layout((("0",), (), ())), target, ShapeEnv({"a": 3, "b": 2, "c": 1}, Mesh((4,))))


def test_a_vocabulary_that_does_not_divide_is_priced_as_padded():
    shape_env = ShapeEnv({"a": 50257, "b": 1, "c": 1}, Mesh((8,)))
    (step,) = reshard_path(Layout((("0",), (), ())), Layout(((), (), ())), shape_env.mesh)
    assert step_work(step, TENSOR, "bf16", Place(shape_env, shape_env.mesh)).collectives[0].nbytes == 2 * 50264
