"""What the ranks do: train under a plan, beside a plain copy that takes each batch whole."""

import warnings
from unittest.mock import patch

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

from planner import Plan, apply_plan, estimate
from planner.native.saving import checkpoint_entry
from tests.planner.native.models import IMAGES, batch_of, graph_of, new_module, plain_loss

ROWS = (8, 8, 5)  # the last batch is short


def plan_of(name, ranks, **layout):
    """`split` gives the layers of each chunk, and `balanced` is for the module."""
    split = layout.pop("split", None)
    layout.pop("balanced", None)
    lengths = {} if name in IMAGES or name == "mlp" else {"seq_len": 12}
    plan = estimate(graph_of(name), f"1x{ranks}xH100", **{"global_batch": 8, "precision": "fp32"} | lengths | layout)
    if split:
        bounds = [0, *(1 + sum(split[: at + 1]) for at in range(len(split) - 1)), len(plan.graph.layers)]
        chunks = tuple(c._replace(start=a, stop=b) for c, a, b in zip(plan.chunks, bounds, bounds[1:]))
        plan = Plan(plan.graph, plan.cluster, plan.job, plan.mesh, plan.micro_batch, plan.schedule, chunks)
    return plan


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach()


def share_of(batch, sharded):
    return {key: x[sharded.data_rank :: sharded.data_ranks] for key, x in batch.items()}


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)


def worst_error(name, path, balanced=False):
    """Return the largest difference from one process: of losses, gradient norms, weights and buffers."""
    changes = {"output_router_logits": True, "router_aux_loss_coef": 0.5} if balanced else {}
    plain = new_module(name, **changes)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sharded = apply_plan(new_module(name, **changes), plan := Plan.load(path))
        if plan.job.value("lora_rank"):
            plain = with_random_adapters(sharded, plain, plan.job.value("lora_rank"))
        return compare(name, sharded, plain)


def with_random_adapters(sharded, plain, rank):
    """Give both the same adapters. With the second matrix at zero, the first would get no gradient."""
    import peft  # it takes seconds, on each rank

    plain = peft.get_peft_model(plain, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    own = dict(sharded.module.named_parameters())
    for key, weight in plain.named_parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.1)
            if key in own:
                entry = checkpoint_entry(own[key])
                for chunk in entry.__create_chunk_list__():
                    block = weight[tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes))]
                    entry.__get_tensor_shard__(MetadataIndex(key, chunk.offsets)).copy_(block.detach())
    return plain


def compare(name, sharded, plain, rows=ROWS):
    errors, optimizers = {}, [sgd(sharded.module), sgd(plain)]
    for step, count in enumerate(rows):
        batch = batch_of(name, step, count)
        expected = plain_loss(name, plain, batch)
        expected.backward()
        errors[f"loss {step}"] = sharded.forward_backward(share_of(batch, sharded)) - expected
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        errors[f"norm {step}"] = sharded.clip_grad_norm_(0.5) / norm - 1
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    batch = batch_of(name, 4, 3)
    sharded.module.eval()
    errors["evaluation"] = sharded.evaluate(share_of(batch, sharded)) - plain_loss(name, plain.eval(), batch)
    expected = plain.state_dict()
    errors |= {key: whole(x) - expected[key] for key, x in sharded.module.state_dict().items()}
    sizes = {key: float(x.detach().abs().max().float().nan_to_num(torch.inf)) for key, x in errors.items()}
    return max((size, key) for key, size in sizes.items())


def worst_errors(cases):
    return [worst_error(*case) for case in cases]


def one_step(name, sharded, optimizer, step):
    loss = sharded.forward_backward(share_of(batch_of(name, step, 8), sharded))
    optimizer.step()
    optimizer.zero_grad()
    return float(loss)


def adam(module):
    return torch.optim.AdamW(module.parameters(), lr=1e-2, eps=1e-3)


def plain_training(name, steps, module=None):
    module = module or new_module(name)
    optimizer, losses = adam(module), []
    for step in range(steps):
        (loss := plain_loss(name, module, batch_of(name, step, 8))).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return module, losses


def resume_under_each(name, paths, folder):
    """Load from a checkpoint onto the meta device, and take each step under another plan. Return the losses."""
    losses = []
    for step, path in enumerate(paths):
        with torch.device("meta"):
            module = new_module(name)
        sharded = apply_plan(module, Plan.load(path), weights=None if step else folder / "start")
        optimizer = adam(sharded.module)
        if step:
            dcp.load(sharded.training_state(optimizer), checkpoint_id=folder / str(step))
        losses.append(one_step(name, sharded, optimizer, step))
        dcp.save(sharded.training_state(optimizer), checkpoint_id=folder / str(step + 1))
    sharded.save_pretrained(folder / "end")
    return losses


def drawn_weights(name, paths, folder):
    for number, path in enumerate(paths):
        with torch.device("meta"):
            module = new_module(name)
        apply_plan(module, Plan.load(path)).save_pretrained(folder / str(number))


def direct_calls(name, path):
    """Compare the module's own calls with a plain copy's: a backward pass, logits and `generate`."""
    plain, sharded = new_module(name), apply_plan(new_module(name), Plan.load(path))
    ids = batch_of(name, 1, 4)["input_ids"]
    batch, optimizers = {"input_ids": ids, "labels": ids}, [sgd(plain), sgd(sharded.module)]
    with torch.no_grad():
        sharded.module(**batch)  # this must leave no stale weights behind
    plain(**batch).loss.backward()
    sharded.module(**share_of(batch, sharded)).loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    prompts = batch_of(name, 1, 2)
    del prompts["labels"]
    with torch.no_grad():
        torch.testing.assert_close(sharded.module.eval()(**prompts).logits, plain.eval()(**prompts).logits)
    options = {"max_new_tokens": 4 + sharded.data_rank, "do_sample": False, "pad_token_id": 1}
    assert torch.equal(sharded.module.generate(**prompts, **options), plain.generate(**prompts, **options))


def adapted_from_the_hub(name, path, batch, folder):
    """Return the losses before and after one step."""
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    sharded = apply_plan(module, Plan.load(path), weights=name)
    before = sharded.forward_backward(batch)
    torch.optim.AdamW(sharded.module.parameters()).step()
    sharded.save_pretrained(folder)
    return [float(before), float(sharded.evaluate(batch))]


def accumulated(name, path):
    """Two batches before one update, from ranks that were seeded differently."""
    plain, module = new_module(name), new_module(name)
    if torch.distributed.get_rank():
        torch.nn.init.normal_(next(module.parameters()))
    sharded = apply_plan(module, Plan.load(path))
    for step in range(2):
        plain_loss(name, plain, batch_of(name, step, 3 - 2 * step)).backward()
        sharded.forward_backward(share_of(batch_of(name, step, 3 - 2 * step), sharded))
    for key, weight in sharded.module.named_parameters():
        torch.testing.assert_close(whole(weight.grad), plain.get_parameter(key).grad)


def with_dropout(name, path):
    """Ranks that hold copies of a weight must drop the same activations, whatever their own seeds."""
    sharded = apply_plan(new_module(name, resid_pdrop=0.3, embd_pdrop=0.3, attn_pdrop=0.3), Plan.load(path))
    torch.manual_seed(torch.distributed.get_rank())
    batch = batch_of(name, 0, 2)
    first, second = (sharded.module(**batch).logits.detach() for _ in range(2))
    assert not torch.allclose(first, second)
    return first


def partly_frozen(name, path, prefixes):
    """Return the largest difference from one process, and whether FSDP waited for its last reductions each step."""
    modules = [new_module(name), new_module(name)]
    for module in modules:
        for key, weight in module.named_parameters():
            weight.requires_grad_(not key.startswith(prefixes))
    sharded = apply_plan(modules[0], Plan.load(path))
    group = sharded.module.model.layers[2 + torch.distributed.get_rank()]._get_fsdp_state()._fsdp_param_groups[0]
    with patch.object(group, "finalize_backward", wraps=group.finalize_backward) as finalize:
        return compare(name, sharded, modules[1])[0], finalize.call_count >= len(ROWS)


def with_other_last_row(path):
    """The ranks differ in one element, as they may after `resize_token_embeddings`."""
    module = new_module("llama")
    module.lm_head.weight.data[-1, -1] += torch.distributed.get_rank()
    return whole(apply_plan(module, Plan.load(path)).module.lm_head.weight)
