"""The state of the device's generator, which outlives chips and programs."""

import zlib
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from poptile import _native
from poptile._errors import Error
from poptile._option_group import checked_integer
from poptile._tensors import memory_between

RANDOM_STATE = "poptile.random_state"

# The low bits of a seed say under which of PyTorch's seeds it was taken.
_TAG_BITS = 20
# A rewind of PyTorch's generator is noticed for this many of the first calls, and of the last.
_REMEMBERED_CALLS = 2048


class RandomState:
    """A seed, and a count of the batches that have been drawn for.

    Without a fixed seed, it follows PyTorch's generator. Seeding that one starts a new stream, and
    putting it back to where it was before a call repeats that call's draws. Other draws from it
    change nothing, so this state alone resumes a run.
    """

    def __init__(self, seed: int | None) -> None:
        self._follows = seed is None
        self.tensor = None if seed is None else checked_state([seed, 0])
        # PyTorch's seed and state when they were last looked at.
        self._host_seed: int | None = None
        self._host_state: int | None = None
        # By PyTorch's state before a call, the state that this call had.
        self._earlier: dict[int, list[int]] = {}

    def current(self) -> Tensor:
        """The state that a call would start from now."""
        if self._follows and (host_state := _digest(torch.default_generator)) != self._host_state:
            seed = torch.initial_seed()
            if host_state in self._earlier and host_state != _just_seeded(seed):
                self.tensor = checked_state(self._earlier[host_state])
            elif host_state == _just_seeded(seed) or not self._belongs_to(seed):
                self.tensor = checked_state([(host_state << _TAG_BITS | _tag(seed)) % 2**63, 0])
            self._host_seed, self._host_state = seed, host_state
        assert self.tensor is not None
        return self.tensor

    def begin_call(self) -> Tensor:
        """The call's state. PyTorch's generator moves on, as after a draw on the host."""
        state = self.current()
        if self._follows:
            assert self._host_state is not None
            self._earlier[self._host_state], self._host_state = state.tolist(), None
            if len(self._earlier) > 3 * _REMEMBERED_CALLS:
                calls = list(self._earlier.items())
                self._earlier = dict(calls[:_REMEMBERED_CALLS] + calls[-_REMEMBERED_CALLS:])
            torch.rand((), device="cpu")
        return state

    def set(self, state: object) -> None:
        self.tensor, self._earlier = checked_state(state), {}
        self._host_seed, self._host_state = torch.initial_seed(), _digest(torch.default_generator)

    def _belongs_to(self, seed: int) -> bool:
        """A checkpoint may put PyTorch's generator back after this one, with its earlier seed."""
        if self.tensor is None:
            return False
        return seed == self._host_seed or int(self.tensor[0]) % 2**_TAG_BITS == _tag(seed)


def _tag(seed: int) -> int:
    return zlib.crc32(str(seed).encode()) % (1 << _TAG_BITS)


def _digest(generator: torch.Generator) -> int:
    return _native.digests([memory_between(generator.get_state())])[0]


@lru_cache(maxsize=16)
def _just_seeded(seed: int) -> int:
    return _digest(torch.Generator().manual_seed(seed))


def checked_state(state: object) -> Tensor:
    """The weight for a seed and a count of steps."""
    if not isinstance(state, Sequence) or len(state) != 2:
        raise Error(f"rng_state must be a seed and a count of steps, but is {state!r}")
    seed = checked_integer("the seed of rng_state", state[0], -(2**63), 2**64 - 1)
    steps = checked_integer("the count of rng_state", state[1], 0, 2**63 - 1)
    return torch.tensor([(seed + 2**63) % 2**64 - 2**63, steps], device="cpu")
