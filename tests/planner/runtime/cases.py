"""Small plans, by name or by seed."""

import random
from functools import cache

from planner import GraphBuilder, estimate, load_model, plan
from planner.models import Experts, build_decoder, gpt_like, llama_like
from planner.ops.analysis import can_cut_context
from tests.planner import random_plans
from tests.planner.models.test_families import tiny


def llama(layers=2, **more):
    return build_decoder("llama", llama_like(layers, 16, 12, 4, 2, 12, 16, **more))


def gpt(layers=2):
    """Its head is tied to its embedding, its QKV is fused, and its vocabulary divides by nothing."""
    return build_decoder("gpt", gpt_like(layers, 8, 12, 4, 4, 11, 16))


def mixture():
    return llama(1, experts=Experts(4, 2, 6, bias=True))


def loose_experts():
    """Each product is a block of its own, so routed tensors cross blocks and stages."""
    b = GraphBuilder("loose_experts")
    x = b.linear(b.input("x", ("batch", 4, 6)), 6, "in")
    scores = b.softmax(b.linear(x, 4, "router"))
    chosen = b.top_k_mask(scores, k=2)
    routed = b.einsum(b.dispatch(x, chosen, k=2), b.parameter("up", (4, 6, 8)), equation="ebsi,eio->ebso")
    routed = b.einsum(b.norm(b.gelu(routed), "rms", "norm"), b.parameter("down", (4, 8, 6)), equation="ebsi,eio->ebso")
    return b.build(b.linear(b.combine(routed, scores * chosen), 3, "out"), "mse")


# name: the model, the number of ranks, and the layout
NAMED = {
    "one device": (gpt, 1, {"recompute": "full"}),
    "data": (llama, 2, {"global_batch": 4, "optimizer": "sgd"}),
    "flattened batch": (random_plans.frozen, 2, {"global_batch": 4, "micro_batch": 1, "seq_len": None}),
    "zero 1": (gpt, 2, {"zero": 1, "global_batch": 4}),
    "zero 2": (llama, 2, {"zero": 2, "global_batch": 4, "precision": "fp32"}),
    "zero 3, recomputed": (llama, 2, {"zero": 3, "recompute": "full"}),
    "tensor with sequence": (gpt, 2, {"tp": 2, "sequence_parallel": True, "recompute": "selective"}),
    "context by all-to-all": (llama, 2, {"cp": 2, "context_style": "all-to-all"}),
    "context by all-gather": (llama, 2, {"cp": 2, "context_style": "all-gather"}),
    "gpipe": (gpt, 2, {"pp": 2, "schedule": "gpipe"}),
    "zero bubble": (gpt, 2, {"pp": 2, "schedule": "zero-bubble", "global_batch": 3}),
    "interleaved": (lambda: gpt(4), 2, {"pp": 2, "virtual_stages": 2}),
    "experts": (mixture, 2, {"ep": 2}),
    "fused loss": (gpt, 2, {"tp": 2, "loss_kernel": "fused"}),
    "chunked loss, tensor": (gpt, 2, {"tp": 2, "sequence_parallel": True, "loss_kernel": "chunked", "seq_len": 10}),
    "chunked loss, zero 3": (
        llama,
        2,
        {"zero": 3, "micro_batch": 2, "loss_kernel": "chunked", "global_batch": 8, "seq_len": 11},
    ),
    "chunked loss, context": (llama, 2, {"cp": 2, "loss_kernel": "chunked"}),
    "chunked loss, zero bubble": (gpt, 2, {"pp": 2, "schedule": "zero-bubble", "loss_kernel": "chunked"}),
    "ring of three": (lambda: llama(1), 3, {"cp": 3, "context_style": "ring", "seq_len": 12, "global_batch": 1}),
    "uneven tensor and ring": (lambda: gpt(1), 6, {"tp": 3, "cp": 2, "context_style": "ring", "global_batch": 1}),
    "experts with tensor": (mixture, 4, {"ep": 2, "tp": 2, "sequence_parallel": True, "recompute": "full"}),
    "tensor, zero 3 and pipeline": (gpt, 8, {"tp": 2, "pp": 2, "zero": 3, "global_batch": 4}),
}
RANDOM_MODELS = random_plans.MODELS | {model.__name__: cache(model) for model in (mixture, loose_experts)}


@cache
def plan_of(key):
    """A name, a Hugging Face family, or a model's name and a seed."""
    if key == "searched":
        return plan(
            random_plans.convolutional(), "1x2xH100", global_batch=4, tp=2, pins={"conv1.weight": "[-, tp, -, -]"}
        )
    if isinstance(key, str):
        model, ranks, layout = NAMED[key]
        return estimate(model(), f"1x{ranks}xH100", **{"global_batch": 2, "seq_len": 8} | layout)
    if key[0] == "family":
        graph = load_model(tiny(key[1]))
        experts = {"ep": 2} if any(node.op == "dispatch" for node in graph.nodes) else {}
        # The default style is the ring, unless the model cannot have one.
        layout = {"cp": 2} if can_cut_context(graph) else {"pp": 2}
        return estimate(graph, "1x2xH100", global_batch=1, seq_len=12, **layout, **(experts if "cp" in layout else {}))
    return random_plans.random_plan(random.Random(key[1]), RANDOM_MODELS[key[0]]())
