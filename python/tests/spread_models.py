"""Small models for the tests of several chips, and their training on the CPU."""

import copy
from pathlib import Path

import poptile
import torch
from torch import nn
from torch.testing import assert_close

WORDS, WIDTH, LENGTH = 37, 24, 5
_SMALL_CHIP = Path(__file__).with_name("eight_tiles.toml")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, gate):
        return x + gate * self.down(nn.functional.gelu(self.up(self.norm(x))))


class LanguageModel(nn.Module):
    """Its head is tied to its embedding. Every block reads the gate, and the last the embedding."""

    def __init__(self, is_tied=True):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, WORDS)
        if is_tied:
            self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, ids, labels):
        x = first = self.embed(ids)
        gate = (ids % 3 > 0)[..., None].float()
        for block in self.blocks:
            x = block(x, gate)
        logits = self.head(x + first)
        return logits, nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def with_blocks(model, ipus=(1, 2, 2), head=None):
    """The embedding stays on chip 0."""
    for block, ipu in zip(model.blocks, ipus, strict=True):
        poptile.BeginBlock(block, ipu_id=ipu)
    if head is not None:
        poptile.BeginBlock(model.head, ipu_id=head)
    return model


def batches(steps, size):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(WORDS, (steps, 2, size, LENGTH), generator=generator)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.2, momentum=0.9)


def trained_on_cpu(model, data, make_optimizer=sgd, scale=1, max_norm=None):
    model = copy.deepcopy(model)
    optimizer = make_optimizer(model.parameters())
    for ids, labels in data:
        optimizer.zero_grad()
        (model(ids, labels)[1] * scale).backward()
        if max_norm is not None:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    return model, optimizer


def trained(model, options, data, make_optimizer=sgd):
    optimizer = make_optimizer(model.parameters())
    executor = poptile.trainingModel(model, options, optimizer)
    for ids, labels in data:
        executor(ids, labels)
    return executor, optimizer


def assert_same_weights(found, expected):
    assert_close(dict(found.state_dict()), dict(expected.state_dict()), rtol=1e-4, atol=1e-6)


def options(accumulation=1, strategy=None):
    """Eight tiles, and dead memory poisoned."""
    made = poptile.Options().finestSplit().strictMode().target(_SMALL_CHIP)
    made.Training.gradientAccumulation(accumulation)
    return made if strategy is None else made.setExecutionStrategy(strategy)
