"""Tiny models, with batches as a collator makes them."""

from functools import cache

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from planner import load_model
from tests.planner.models.test_families import tiny

DECODER = {"num_hidden_layers": 4, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 37}
LLAMA = DECODER | {"intermediate_size": 24, "num_key_value_heads": 2, "pad_token_id": 1, "initializer_range": 0.1}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
CONFIGS = {
    "llama": LLAMA | {"model_type": "llama"},
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "gpt2": DECODER | NO_DROPOUT | {"model_type": "gpt2", "n_positions": 32, "bos_token_id": 0, "eos_token_id": 0},
    "mixtral": LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "vit": {
        "model_type": "vit",
        "hidden_size": 32,
        "intermediate_size": 24,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "image_size": 16,
        "patch_size": 8,
        "num_labels": 5,
    },
    "resnet": {
        "model_type": "resnet",
        "embedding_size": 8,
        "hidden_sizes": [8, 16],
        "depths": [2, 2],
        "layer_type": "basic",
        "hidden_act": "silu",  # at a kink, rounding decides the gradient
        "num_labels": 5,
    },
}
ENCODERS = {
    "bert": DECODER
    | {
        "model_type": "bert",
        "architectures": ["BertForMaskedLM"],
        "intermediate_size": 24,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    },
    "t5": DECODER
    | {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        "d_kv": 8,
        "d_ff": 24,
        "num_decoder_layers": 2,
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    },
}
IMAGES = {"vit": 16, "resnet": 32}


class Attention(nn.Module):
    """Written as in many tutorials: a fused QKV, and sizes that assume all heads."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = (t.view(batch, length, 4, width // 4).transpose(1, 2) for t in self.qkv(self.norm(x)).split(32, 2))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).contiguous().view(batch, length, width))
        return x + self.mlp(x)


class OwnTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.positions = nn.Embedding(37, 32), nn.Parameter(torch.randn(32, 32))
        self.blocks, self.head = nn.ModuleList(Attention() for _ in range(4)), nn.Linear(32, 37)

    def forward(self, input_ids):
        x = self.table(input_ids) + self.positions[: input_ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Tutorial(nn.Module):
    """PyTorch's own layers, after a table of positions that is a buffer."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(37, 32), nn.Linear(32, 37)
        self.register_buffer("positions", torch.arange(32 * 32.0).view(32, 32).sin())
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(32, 4, 48, 0.0, "gelu", batch_first=True) for _ in "ab")

    def forward(self, input_ids):
        x = self.table(input_ids) + self.positions[: input_ids.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def own_mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, 4))


OWN = {"own": OwnTransformer, "tutorial": Tutorial, "mlp": own_mlp}
GIVE_LOGITS = ("own", "tutorial")


def config_of(name):
    return (CONFIGS | ENCODERS).get(name) or tiny(name.removeprefix("family:"))


def new_module(name, **changes):
    torch.manual_seed(0)
    if name in OWN:
        return OWN[name]()
    if name.startswith("family:"):  # their experts are too narrow for the grouped kernel
        changes |= {"experts_implementation": "eager", "use_cache": False}
    config = transformers.AutoConfig.for_model(**config_of(name) | changes)
    kind = transformers.AutoModelForImageClassification if name in IMAGES else transformers.AutoModelForCausalLM
    module = getattr(transformers, config.architectures[0])(config) if name in ENCODERS else kind.from_config(config)
    for key, weight in module.named_parameters():
        if key.endswith("bias") and not weight.is_meta:  # a bias of zero could be added twice unnoticed
            nn.init.normal_(weight, std=0.1)
    return module.train(not name.startswith("family:"))


@cache
def graph_of(name):
    if name in GIVE_LOGITS:
        return load_model(new_module(name), (torch.zeros(2, 12, dtype=torch.long),), "cross_entropy")
    if name == "mlp":
        return load_model(new_module(name), (torch.zeros(2, 6),), "mse")
    return load_model(config_of(name))


def batch_of(name, step, rows):
    """Each step has another length. Rows are padded on the right, or in odd steps on the left, and prompts masked."""
    random = torch.Generator().manual_seed(step)
    if name == "mlp":
        return {"input": torch.randn(rows, 6, generator=random), "labels": torch.randn(rows, 4, generator=random)}
    if name in IMAGES:
        pixels = torch.randn(rows, 3, IMAGES[name], IMAGES[name], generator=random)
        return {"pixel_values": pixels, "labels": torch.randint(5, (rows,), generator=random)}
    length = (12, 9, 11)[step % 3]
    ids = torch.randint(2, 23, (rows, length), generator=random)
    real = torch.arange(length) < torch.randint(4, length + 1, (rows, 1), generator=random)
    real = real.flip(1) if step % 2 else real
    labels = ids.masked_fill(~real | (real.cumsum(1) <= 2), -100)
    labels[1:2] = -100  # one row has nothing to learn from
    if name in GIVE_LOGITS:
        return {"input_ids": ids, "labels": labels}
    return {"input_ids": ids.masked_fill(~real, 1), "attention_mask": real.long(), "labels": labels}


def plain_loss(name, module, batch):
    if name == "mlp":
        return F.mse_loss(module(batch["input"]), batch["labels"])
    if name in GIVE_LOGITS:
        return F.cross_entropy(module(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())
    return module(**batch).loss
