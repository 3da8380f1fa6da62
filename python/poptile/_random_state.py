"""The state of the device's generator, which outlives chips and programs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from poptile._errors import Error
from poptile._option_group import checked_integer

RANDOM_STATE = "poptile.random_state"


def first_state(seed: int | None) -> Tensor:
    """Step 0 of `seed`. Without one, this draws a seed from PyTorch's generator."""
    if seed is None:
        seed = int(torch.randint(2**63 - 1, (), device="cpu"))
    return checked_state([seed, 0])


def checked_state(state: object) -> Tensor:
    """The weight for a seed and a count of steps."""
    if not isinstance(state, Sequence) or len(state) != 2:
        raise Error(f"rng_state must be a seed and a count of steps, but is {state!r}")
    seed = checked_integer("the seed of rng_state", state[0], -(2**63), 2**64 - 1)
    steps = checked_integer("the count of rng_state", state[1], 0, 2**63 - 1)
    return torch.tensor([(seed + 2**63) % 2**64 - 2**63, steps], device="cpu")
