"""Compares outputs and gradients with PyTorch's, for many functions in one training model."""

import poptile
import torch
from torch import nn


class _Together(nn.Module):
    """Calls each function on its own operands, and weighs all outputs into one loss."""

    def __init__(self, cases):
        super().__init__()
        self.layers = nn.ModuleList(f for f, *_ in cases.values() if isinstance(f, nn.Module))
        self.calls = [(function, len(operands)) for function, *operands in cases.values()]

    def forward(self, *inputs):
        remaining = iter(inputs)
        outputs = [f(*(next(remaining) for _ in range(count))) for f, count in self.calls]
        # The weights differ in size and sign, so that a misplaced gradient shows.
        loss = sum((y.flatten() * (torch.arange(y.numel()) % 7 - 2.5)).sum() for y in outputs)
        return outputs, poptile.identity_loss(loss, "none")


def compare(cases):
    """`cases` maps a name to a function and its float operands.

    Gives, by name, the pair of our output and PyTorch's, and such pairs for the gradients of the
    operands and of the function's parameters.
    """
    model = _Together(cases)
    owners, inputs = {}, []
    for name, (_, *operands) in cases.items():
        for operand in operands:
            owners[f"inputs[{len(inputs)}]"] = name
            inputs.append(torch.as_tensor(operand, dtype=torch.float32).clone())
    layers = [name for name, (function, *_) in cases.items() if isinstance(function, nn.Module)]
    owners |= {key: layers[int(key.split(".")[1])] for key, _ in model.named_parameters()}

    leaves = [x.clone().requires_grad_() for x in inputs]
    expected, loss = model(*leaves)
    wanted = torch.autograd.grad(loss, [*leaves, *model.parameters()])

    options = poptile.Options().outputMode(poptile.OutputMode.All)
    for key in owners:
        options.anchorTensor(key, f"Gradient___{key}")
    executor = poptile.trainingModel(model, options)
    outputs, _ = executor(*inputs)
    gradients = {name: [] for name in cases}
    for (key, name), theirs in zip(owners.items(), wanted, strict=True):
        gradients[name].append((executor.getAnchoredTensor(key), theirs))
    executor.destroy()
    return {
        name: ((ours, theirs.detach()), gradients[name])
        for name, ours, theirs in zip(cases, outputs, expected, strict=True)
    }
