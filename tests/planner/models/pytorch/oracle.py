"""Training a plan beside the PyTorch module that it was made from."""

import copy

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from planner import SGD, Trainer


class Formula(nn.Module):
    """A function of the inputs, and of the layers and weights that it is given by name."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part)) if isinstance(part, tuple) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def floats(*shape):
    return torch.randn(shape, dtype=torch.float64)


def ids(rows, *shape):
    return torch.randint(rows, shape)


def jittered(module):
    """In float64, and without the exact ones and zeros behind which a wrong weight would go unseen."""
    with torch.no_grad():
        for weight in module.double().parameters():
            weight += 0.1 * torch.randn_like(weight)
    return module


def assert_trains_alike(plan, module, inputs, tolerance=1e-9, steps=2):
    """`inputs` is a tuple, or a dict of keywords."""
    module, trainer = copy.deepcopy(module), Trainer(plan, SGD(lr=0.05), dropout=False)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.05)
    for _ in range(steps):
        output = tree_leaves(module(**inputs) if isinstance(inputs, dict) else module(*inputs))[0]
        if plan.graph.loss_name == "cross_entropy":
            labels = ids(output.shape[-1], *output.shape[:-1])
            loss = nn.functional.cross_entropy(output.flatten(0, -2), labels.flatten())
        else:
            labels = floats(*output.shape)
            loss = nn.functional.mse_loss(output, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found = trainer.step([x.numpy() for x in tree_leaves(inputs)], labels.numpy())
        np.testing.assert_allclose(found, loss.item(), rtol=tolerance)
    weights = trainer.weights()
    for name, weight in module.named_parameters(remove_duplicate=False):
        if weight.grad is not None or name in weights:
            np.testing.assert_allclose(weights[name], weight.detach(), rtol=tolerance, atol=tolerance, err_msg=name)
