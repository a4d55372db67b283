"""Each limit refuses a layout that the project's own engine takes."""

from dataclasses import fields, replace

import pytest

import planner
from cluster_specs.inputs.errors import InputError
from planner.models import build_decoder, llama_like
from planner.models.decoder import Decoder, Experts, Latent, Names, Rope
from planner.plans.checks import why_unsupported
from planner.search.refinement import other_orders
from planner.trainers.decoder_traits import Trait, rope_scaling_of, traits_of
from tests.planner.trainers.trainer_plans import model, tiny

SP = {"sequence_parallel": True}
REFUSED = [
    ("megatron", "llama", {"zero": 2, "pp": 2}, "ZeRO-2 with a pipeline"),
    ("megatron", "llama", {"zero": 1, "optimizer": "sgd"}, "ZeRO with sgd"),
    ("megatron", "llama", {"pp": 2, "schedule": "gpipe"}, "the gpipe schedule"),
    ("megatron", "llama", {"recompute": "selective", "recompute_layers": 2}, "selective recompute of only some"),
    ("megatron", "llama", {"tp": 4, "seq_len": 62, **SP}, "seq_len divides by 4"),
    ("megatron", "llama", {"tp": 4, "cp": 2, "context_style": "all-to-all"}, "key/value heads divide"),
    ("megatron", "llama", {"passes": {"in_place": False}}, "without the pass in_place"),
    ("megatron", "mistral", {"cp": 2, "context_style": "ring"}, "a sliding window"),
    ("megatron", "deepseek", {"cp": 2, "context_style": "all-gather"}, "latent attention"),
    ("megatron", "mixtral", {"tp": 2}, "experts with tp but without sequence_parallel"),
    ("megatron", "mixtral", {"ep": 4, "zero": 1, "zero_group": 2}, "beyond their zero_group"),
    ("torchtitan", "llama", {"tp": 2, "zero": 3, "sequence_parallel": False}, "tp without sequence_parallel"),
    ("torchtitan", "llama", {"tp": 8, "zero": 3, **SP}, "4 key/value heads on tp 8"),
    ("torchtitan", "llama", {"tp": 2, **SP}, "ZeRO-0 beside"),
    ("torchtitan", "llama", {"tp": 4, "pp": 4, "zero": 1, **SP}, "without dp or cp"),
    ("torchtitan", "llama", {"cp": 4, "zero": 3, "zero_group": 2, "context_style": "all-gather"}, "multiple of cp"),
    ("torchtitan", "llama", {"pp": 4, "zero": 1, "micro_batch": 8}, "fewer micro-batches than stages"),
    ("torchtitan", "llama", {"zero": 1, "precision": "fp8"}, "0.2.2 cannot run ZeRO-1 without a pipeline"),
    ("torchtitan", "llama", {"precision": "fp16"}, "in fp16"),
    ("torchtitan", "llama", {"recompute": "full", "recompute_layers": 2}, "recompute of only some"),
    ("torchtitan", "mixtral", {"pp": 2, "zero": 1, "tp": 2, **SP}, "etp, and 0.2.2 cannot run a pipeline of mixtral"),
    ("torchtitan", "llama-3.2", {"cp": 2, "zero": 3}, "unless seq_len divides by 256"),
    ("torchtitan", "qwen3", {"pp": 2, "zero": 1}, "a pipeline with tied embeddings"),
    ("torchtitan", "llama-3.2", {"precision": "fp8"}, "since it has"),
    ("torchtitan", "mixtral", {"tp": 4, "ep": 2, "etp": 2, "zero": 3, **SP}, "etp other than"),
    ("deepspeed", "llama", {"tp": 2, **SP}, "tp with sequence_parallel"),
    ("deepspeed", "llama", {"pp": 2, "zero": 2}, "ZeRO-2 with a pipeline"),
    ("deepspeed", "llama", {"zero": 3, "zero_group": 8}, "within a zero_group"),
    ("deepspeed", "llama", {"recompute": "selective"}, "selective recompute"),
    ("deepspeed", "mixtral", {"ep": 2, "pp": 2}, "ep with a pipeline"),
]


def test_sequence_parallelism_is_the_default_of_a_trainer_that_has_nothing_else():
    assert tiny("llama", engine="torchtitan", tp=2, zero=3).layout.sequence_parallel


@pytest.mark.parametrize(("engine", "kind", "layout", "reason"), REFUSED)
def test_estimate_refuses_what_the_engine_cannot_run(engine, kind, layout, reason):
    assert why_unsupported(tiny(kind, **layout)) is None
    with pytest.raises(InputError, match=f"{engine} cannot run .*{reason}"):
        tiny(kind, engine=engine, **layout)


def test_trainers_have_one_setting_for_all_stages_and_one_mesh_order():
    plan = tiny(engine="megatron", tp=2, pp=2, zero=1, recompute="full")
    first, last = plan.chunks
    others = {
        "different ZeRO stages": last._replace(zero=0),
        "recompute differently": last._replace(recompute_layers=1),
        "sharded differently": last._replace(sharding=tiny(tp=2, pp=2, **SP).chunks[0].sharding),
    }
    for reason, chunk in others.items():
        assert reason in why_unsupported(replace(plan, chunks=(first, chunk)))
    assert why_unsupported(replace(plan, chunks=(first, last._replace(recompute_layers=4)))) is None
    assert "order" in why_unsupported(next(other_orders(plan)))


def test_key_heads_and_tp_must_divide_one_way_or_the_other():
    assert why_unsupported(tiny(engine="megatron", tp=8)) is None
    with pytest.raises(InputError, match="6 key/value heads on tp 4"):
        tiny(model("llama", hidden_size=96, num_attention_heads=12, num_key_value_heads=6), engine="megatron", tp=4)


def test_trainers_cut_only_between_layers():
    assert tiny(engine="megatron", cuts=["model.layers.4.output"]).layout.pp == 2
    with pytest.raises(InputError, match="cuts inside a layer"):
        tiny(engine="megatron", cuts=["model.layers.4.middle"])


def test_only_deepspeed_takes_a_model_that_is_no_decoder():
    builder = planner.GraphBuilder("mlp")
    graph = builder.build(builder.linear(builder.input("x", ("batch", 64)), 64, "fc"))
    assert planner.estimate(graph, "1x4xH100", engine="deepspeed", zero=3).layout.zero == 3
    for engine, layout in (("megatron", {}), ("torchtitan", {}), ("deepspeed", {"tp": 2})):
        with pytest.raises(InputError, match=f"{engine} cannot run .*decoder"):
            planner.estimate(graph, "1x4xH100", engine=engine, **layout)


def test_traits_tell_decoders_from_llama():
    assert traits_of(model("llama")) == ()
    assert traits_of(model("qwen3")) == (Trait.TIED, Trait.OWN_HEAD_SIZE, Trait.HEAD_NORMS)
    assert traits_of(model("llama", rope_scaling={"rope_type": "dynamic", "factor": 2})) == (Trait.OTHER_ROPE,)
    spec = llama_like(1, 32, 64, 2, 2, 64, 16)
    assert rope_scaling_of(build_decoder("plain", spec)).rope_theta == 10000
    assert traits_of(build_decoder("odd", replace(spec, rope=Rope((0.5,) * 8)))) == (Trait.OTHER_ROPE,)


def test_a_new_field_of_a_decoder_is_noticed():
    """An export would drop it. Give it a Trait, or pass it to each trainer, and then count it here."""
    assert [len(fields(part)) for part in (Decoder, Experts, Latent, Names, Rope)] == [49, 17, 5, 21, 6]
