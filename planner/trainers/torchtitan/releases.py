"""The fields of torchtitan's declaration in which its two releases differ.

FSDP fetches the weights for each micro-batch, except under ZeRO-1.
"""

from typing import Any

NEWEST: dict[str, Any] = {
    "selective_policy": "between products",
    "portable_attention": False,
    "zero_stages_of_passes": {"refetch_weights": (0, 2)},
}

OLDER: dict[str, Any] = {
    "selective_policy": "alternate products",
    "portable_attention": True,  # as in its measured runs, from before it preferred cuDNN
    "zero_stages_of_passes": {"refetch_weights": (0, 2), "gradient_merge": (1,)},
}
