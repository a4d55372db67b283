import os
import random

import numpy as np
import pytest

from planner import SGD, Plan, Trainer, estimate, validate
from planner.executor.data import random_batch
from tests.planner.random_plans import MODELS, cluster


def cut(model, *cuts, **layout):
    devices = (len(cuts) + 1) * layout.get("tp", 1) // layout.get("virtual_stages", 1)
    return estimate(MODELS[model](), cluster(devices), global_batch=4, cuts=list(cuts), **layout)


def received(plan):
    return [{crossing.name: crossing.value.dtype for crossing in chunk.received} for chunk in plan.program.chunks[1:]]


def check_trains_like_the_uncut_model(model, plan):
    """Validation compares with the cut graph on one device, so this also shows that cutting kept the graph."""
    assert validate(plan).passed
    whole = estimate(MODELS[model](), cluster(1), global_batch=4, seq_len=plan.job.seq_len)
    data = list(random_batch(whole.graph, whole.job.sizes(whole.graph, 4)).values())
    ours, theirs = (Trainer(one, SGD(0.01)) for one in (plan, whole))
    for _ in range(2):
        assert ours.step(data[:-1], data[-1]) == pytest.approx(theirs.step(data[:-1], data[-1]), rel=1e-12)
    for name, weight in theirs.weights().items():
        np.testing.assert_allclose(ours.weights()[name], weight, atol=1e-12)


def test_cuts_between_layers_keep_the_block_folded():
    plan = cut("llama", "model.layers.0.output", "model.layers.2.output", seq_len=4, tp=2)
    assert plan.graph is MODELS["llama"]()
    assert [(chunk.start, chunk.stop) for chunk in plan.chunks] == [(0, 2), (2, 4), (4, 6)]
    check_trains_like_the_uncut_model("llama", plan)


@pytest.mark.parametrize("model", ["llama", "gpt"])
def test_a_cut_inside_a_repeated_block(model, tmp_path):
    """GPT's head is tied to its embedding, and its dropout must not notice the cut."""
    name = "model.layers.1.middle" if model == "llama" else "transformer.h.1.middle"
    cut(model, name, seq_len=4, tp=2, zero=1, recompute="full").save(tmp_path / "plan.json")
    plan = Plan.load(tmp_path / "plan.json")
    assert received(plan) == [{name: "bf16"}]
    assert plan.program.holders == ({"transformer.wte.weight": [0, 1]} if model == "gpt" else {})
    check_trains_like_the_uncut_model(model, plan)


def test_only_the_named_consumers_fall_after_the_cut():
    plan = cut("gpt", ["transformer.h.0.middle@transformer.h.0.output", "transformer.h.0.mlp.c_fc"], seq_len=4)
    assert set(received(plan)[0]) == {"transformer.h.0.middle", "transformer.h.0.mlp.c_fc"}
    check_trains_like_the_uncut_model("gpt", plan)


def test_a_tensor_that_skips_a_stage_is_relayed_in_its_own_dtype():
    plan = cut("lookups", "hidden, positive, turned@second", "two")
    assert received(plan) == [
        {"hidden": "bf16", "positive": "bool", "turned": "int64"},
        {"two": "bf16", "turned": "int64"},
    ]
    assert [crossing.name for crossing in plan.program.chunks[2].received if crossing.gradient] == ["two"]
    check_trains_like_the_uncut_model("lookups", plan)


def test_a_skipping_tensor_may_be_listed_in_each_cut_that_it_crosses():
    once = cut("lookups", "hidden, positive, turned@second", "two")
    twice = cut("lookups", "hidden, positive, turned@second", "two, turned@second")
    assert received(twice) == received(once)


def test_cuts_for_virtual_stages():
    cuts = ["model.embed_tokens", "model.layers.0.middle", "model.layers.1.output"]
    plan = cut("llama", *cuts, seq_len=4, virtual_stages=2)
    assert (plan.layout.pp, plan.layout.schedule, [list(names) for names in received(plan)]) == (
        2,
        "interleaved",
        [[name] for name in cuts],
    )
    check_trains_like_the_uncut_model("llama", plan)


def test_a_cut_in_a_block_with_a_shared_weight_and_two_carries():
    plan = cut("shared", "layers.1.add@layers.2.matmul, layers.1.add_1, norm@layers.2.add@layers.3.add")
    assert plan.program.holders == {"weight": [0, 1]}
    check_trains_like_the_uncut_model("shared", plan)


@pytest.mark.parametrize("seed", range(int(os.environ.get("PLAN_MODEL_SEEDS", 16))))
def test_a_graph_can_be_cut_after_any_of_its_ops(seed):
    rng, model = random.Random(seed), list(MODELS)[seed % len(MODELS)]
    graph = MODELS[model]()
    ops = [(node, layer) for layer in graph.layers for node in layer.block.nodes]
    made = {graph.resolve(t, layer): at for at, (node, layer) in enumerate(ops) for t in node.outputs}
    edges = [
        (made[name], at, f"{name}@{graph.resolve(node.outputs[0], layer)}")
        for at, (node, layer) in enumerate(ops)
        for name in (graph.resolve(tensor, layer) for tensor in node.inputs)
        if name in made
    ]
    places = sorted(rng.sample(range(1, len(ops)), rng.choice([1, 2])))
    cuts = [[edge for start, end, edge in edges if start < place <= end] for place in places]
    plan = cut(model, *cuts, **{"seq_len": 4} if "seq" in graph.sizes else {}, recompute=rng.choice(["none", "full"]))
    check_trains_like_the_uncut_model(model, plan)


@pytest.mark.parametrize(
    ("cuts", "message"),
    [
        (
            ["model.layers.0.mlp.up_proj"],
            r"cut 1 does not separate.*up_proj - .*post_attention_layernorm - .*gate_proj",
        ),
        (["model.layers.0.outptu"], "Did you mean 'model.layers.0.output'"),
        (["input_ids"], "is no tensor that one op makes and another reads"),
        (["model.layers.0.output@logits"], "'logits' does not read model.layers.0.output"),
        (["model.layers.1.output", "model.layers.0.output"], "in the order of the model"),
        (["model.layers.0.output", "model.layers.0.output"], "would be empty"),
    ],
)
def test_a_bad_cut_is_refused(cuts, message):
    with pytest.raises(ValueError, match=message):
        cut("llama", *cuts)
