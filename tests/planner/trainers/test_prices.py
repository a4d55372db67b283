"""Each trainer is priced as its export runs. The expected bytes are counted by hand, from the trainers' source."""

import json

import pytest

from cluster_specs.inputs.errors import InputError
from costmodel.memory import in_sequence
from planner import estimate
from planner.plans.exporting import export_options, export_plan
from planner.pricing.buffers import block_memory
from planner.pricing.stage_buffers import stage_held, update_nbytes
from planner.pricing.work import Place, nbytes_of, task_work
from planner.program.job import job_variants
from planner.program.request import Request
from planner.program.tasks import Kind, Phase

PARAMETERS, HIDDEN, KEYS, WIDTH, TOKENS = 8_030_261_248, 4096, 1024, 14336, 2048


def llama(engine, cluster="1x8xH100", model="llama-3-8b", **options):
    return estimate(model, cluster, engine=engine, **{"global_batch": 64, "seq_len": TOKENS} | options)


def layer(plan):
    return plan.program.chunks[0].segments[1].program


def sent(plan, phase):
    leaves = (leaf for task in layer(plan).tasks(phase) for leaf in task.leaves())
    return {leaf.step.kind for leaf in leaves if leaf.is_collective}


def saved_features(plan):
    """Count what a layer keeps of each token, in 16-bit numbers."""
    saved = [value for value in layer(plan).liveness.live_after[Phase.FORWARD] if value.kind is Kind.VALUE]
    return sum(nbytes_of(value, plan.shape_env) for value in saved) / TOKENS / 2


def recomputed_products(plan):
    tasks = layer(plan).tasks(Phase.BACKWARD)
    return {task.outputs[0].tensor.name.split(".")[-1] for task in tasks if task.recomputed and task.is_product}


@pytest.mark.parametrize(("zero", "nbytes"), [(0, 16), (1, 4 + 12 / 8), (2, 2 + 14 / 8), (3, 16 / 8)])
def test_deepspeed_holds_its_documented_bytes_for_each_parameter(zero, nbytes):
    held = stage_held(llama("deepspeed", zero=zero).program, 0)
    assert sum(held) == pytest.approx(nbytes * PARAMETERS)


@pytest.mark.parametrize(("zero", "shards"), [(0, 1), (1, 8), (2, 8), (3, 8)])
def test_deepspeeds_update_copies_a_devices_gradients_to_fp32(zero, shards):
    plan = llama("deepspeed", zero=zero)
    assert update_nbytes(plan.program, 0, plan.engine) == pytest.approx(4 * PARAMETERS / shards)


def test_deepspeed_updates_a_large_zero_3_shard_in_groups():
    plan = llama("deepspeed", model="llama-3-70b", zero=3)
    assert update_nbytes(plan.program, 0, plan.engine) == 6e9


@pytest.mark.parametrize(
    ("zero", "passes", "overlaps"),
    [(2, {}, False), (3, {}, True), (2, {"overlap": True}, True), (3, {"overlap": False}, False)],
)
def test_deepspeed_overlaps_only_zero_3_unless_it_is_told(zero, passes, overlaps, tmp_path):
    plan = llama("deepspeed", zero=zero, passes=passes)
    assert any(task.overlapped for task in layer(plan).tasks(Phase.BACKWARD)) == overlaps
    config = json.loads(export_plan(plan, "deepspeed", tmp_path / "ds.json").files[0].read_text())
    assert config["zero_optimization"].get("overlap_comm", zero == 3) == overlaps


def test_deepspeed_has_fused_kernels_only_on_request_and_its_export_then_says_so(tmp_path):
    plain, fused = llama("deepspeed", zero=3), llama("deepspeed", zero=3, fused_kernels=True)
    assert plain.estimate.allocated_gib > fused.estimate.allocated_gib
    notes = [" ".join(export_plan(plan, "deepspeed", tmp_path / "ds.json").notes) for plan in (plain, fused)]
    assert ["Liger" in text for text in notes] == [False, True]


def test_the_search_turns_fusion_on_but_never_off():
    def tried(engine, key):
        return {job.value(key) for job in job_variants(llama(engine).job, Request())}

    assert (tried("deepspeed", "fused_kernels"), tried("torchtitan", "compile")) == ({False, True}, {True})
    with pytest.raises(InputError, match="torchtitan"):
        llama("megatron", compile=True)


@pytest.mark.parametrize("off", [{"compile": False}, {"passes": {"fuse_norms": False, "fuse_elementwise": False}}])
def test_torchtitan_compiles_unless_the_switch_or_the_passes_say_otherwise(off, tmp_path):
    def exported(plan, name):
        return export_plan(plan, "torchtitan", tmp_path / name).files[0].read_text()

    usual, eager = llama("torchtitan", zero=3), llama("torchtitan", zero=3, **off)
    assert eager.estimate.step_time_s > usual.estimate.step_time_s
    assert ["local_compile_regions=[]" in exported(plan, "recipe.py") for plan in (usual, eager)] == [False, True]
    assert ["[compile]\nenable = true" in exported(plan, "job.toml") for plan in (usual, eager)] == [True, False]


def test_torchtitan_saves_its_products_and_recomputes_what_lies_between():
    plan = llama("torchtitan", zero=3, recompute="selective")
    assert not recomputed_products(plan)
    # The input, q, k and v, attention and its projection, gate and up. The softmax's sums are the small rest.
    assert saved_features(plan) == pytest.approx(4 * HIDDEN + 2 * KEYS + 2 * WIDTH, rel=0.002)


def test_torchtitan_replays_the_experts_first_product_and_no_traffic():
    plan = llama("torchtitan", model="mixtral-8x7b", zero=3, ep=8, recompute="selective")
    again = [leaf for task in layer(plan).tasks(Phase.BACKWARD) for leaf in task.leaves() if leaf.recomputed]
    (product,) = (task for task in again if task.is_product)
    assert "gate_up_proj" in product.outputs[0].tensor.name and not any(task.is_collective for task in again)


@pytest.mark.parametrize("older", [{"precision": "fp8"}, {"loss_kernel": "plain"}])
def test_a_plan_for_the_older_torchtitan_is_priced_and_exported_as_that(older, tmp_path):
    plan = llama("torchtitan", zero=3, recompute="selective", **older)
    assert recomputed_products(plan) == {"k_proj", "o_proj", "up_proj"}
    option = export_options(plan)[0]
    assert option.as_priced and option.command.endswith(".toml")
    notes = " ".join(export_plan(llama("torchtitan", zero=3), "torchtitan", tmp_path / "job.toml").notes)
    assert "priced for another release" in notes


def test_torchtitan_gathers_and_scatters_for_each_micro_batch_except_in_a_pipeline():
    plain, staged = llama("torchtitan", zero=2), llama("torchtitan", zero=1, pp=2)
    phases = (Phase.REFRESH, Phase.FORWARD, Phase.BACKWARD, Phase.REDUCE)
    assert [sent(plain, phase) for phase in phases] == [set(), {"all_gather"}, {"reduce_scatter"}, set()]
    assert [sent(staged, phase) for phase in phases] == [{"all_gather"}, set(), set(), {"reduce_scatter"}]


@pytest.mark.parametrize(("precision", "phase"), [("bf16", Phase.REDUCE), ("fp8", Phase.BACKWARD)])
def test_only_the_older_torchtitan_reduces_over_replicas_for_each_micro_batch(precision, phase):
    plan = llama("torchtitan", "2x8xH100", zero=3, zero_group=8, precision=precision)
    assert [each for each in Phase if "all_reduce" in sent(plan, each)] == [phase]


def test_megatron_overlaps_stage_transfers_only_when_interleaved():
    def blocked_s(**layout):
        return llama("megatron", "2x8xH100", pp=2, zero=1, **layout).estimate.simulation.seconds["pipeline"]

    assert blocked_s() > 0 == blocked_s(virtual_stages=2)


def test_a_ring_merges_its_parts_after_each_hop_but_the_first():
    plan = llama("megatron", cp=4, context_style="ring", zero=1)
    attention = next(task for task in layer(plan).tasks(Phase.FORWARD) if task.call and task.call.ring)
    kernels = task_work(attention, Place(plan.shape_env, plan.mesh)).kernels
    assert [(kernel.kind, kernel.times) for kernel in kernels] == [("attention", 4), ("memory", 3)]
    assert kernels[1].nbytes == TOKENS / 4 * HIDDEN * (2 + 4 + 4)


def test_the_older_torchtitan_runs_zero_bubble_uncompiled_and_says_so(tmp_path):
    plan = llama("torchtitan", zero=1, pp=2, schedule="zero-bubble")
    result = export_plan(plan, "torchtitan", tmp_path / "job.toml")
    assert "[compile]\nenable = false" in result.files[0].read_text() and "compile False" in " ".join(result.notes)


def test_torchtitans_plain_loss_holds_four_copies_of_logits_that_tp_cuts():
    def peak_nbytes(tp, compile=False):
        layout = {"zero": 3, "tp": tp, "sequence_parallel": tp > 1}
        plan = llama("torchtitan", **layout, loss_kernel="plain", seq_len=8192, compile=compile)
        loss = plan.program.block_programs()[-1]
        uses = block_memory(loss, plan.shape_env, plan.engine).uses
        return in_sequence([uses[Phase.FORWARD], uses[Phase.BACKWARD]]).peak_nbytes

    logits_nbytes = 8192 * 128256 * 4
    assert (peak_nbytes(1), 2 * peak_nbytes(2)) == pytest.approx((3 * logits_nbytes, 4 * logits_nbytes), rel=0.01)
    assert peak_nbytes(1, compile=True) == pytest.approx(2 * logits_nbytes, rel=0.01)
