"""The cache of keys and values, as the model sees it during a capture.

Each layer's tensors are state of the program, and have a slot for every position of the context.
Where a step writes is data, so one program serves all positions. The model's own masks hide the
slots that a token may not see, for causality, padding or a sliding window.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from poptile._capture import state
from poptile._errors import Error

Types = dict[str, tuple[torch.dtype, torch.Size]]
"""By name, the state that the prompt's program leaves for the decoder's."""


@dataclass(frozen=True)
class Write:
    """Where one step's keys and values go."""

    context: int
    start: Tensor
    """The slot of its first token."""
    is_prompt: bool
    order: Tensor | None
    """In a beam search, the row that each row goes on from."""


def sliding_layers(config: Any) -> list[bool]:
    """For each layer of the decoder, whether it attends to a window."""
    layers = cache_utils.DynamicCache(config=config).layers
    for layer in layers:
        if type(layer) not in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer):
            raise Error(
                "generate keeps only the keys and values of attention on the device, but this "
                f"model's cache has a {type(layer).__name__}"
            )
    return [type(layer) is cache_utils.DynamicSlidingWindowLayer for layer in layers]


def cache_for(config: Any, write: Write, types: Types) -> cache_utils.Cache:
    """The cache of one step."""
    sliding = sliding_layers(config)
    layers: list[Any] = [_Growing(f"cache.{at}", write, it) for at, it in enumerate(sliding)]
    own = cache_utils.Cache(layers=layers)
    if not config.is_encoder_decoder:
        return own
    layers = [_Fixed(f"cache.{at}.cross", write.is_prompt, types) for at in range(len(sliding))]
    return cache_utils.EncoderDecoderCache(own, cache_utils.Cache(layers=layers))


def keep(name: str, value: Tensor, types: Types) -> None:
    """Leaves `value` on the tiles for the decoder."""
    types[name] = value.dtype, value.shape
    state(name, value.dtype, value.shape).copy_(value)


def kept(name: str, types: Types) -> Tensor:
    return state(name, *types[name])


class _Layer(cache_utils.CacheLayerMixin):
    is_compileable = True
    is_sliding = False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """State is made when it is first used."""


class _Growing(_Layer):
    """That of a layer's attention to the tokens so far."""

    def __init__(self, name: str, write: Write, is_sliding: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._name, self._write, self._added = name, write, 0
        self.is_sliding, self.is_initialized = is_sliding, True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self._added:
            raise Error("generate does not support a model that fills one layer's cache twice")
        self._added = key_states.shape[-2]
        self.keys = self._written(f"{self._name}.keys", key_states)
        self.values = self._written(f"{self._name}.values", value_states)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._write.context, 0

    def get_seq_length(self) -> Any:
        return self._write.start + self._added

    def get_max_length(self) -> int:
        return self._write.context

    def _written(self, name: str, new: Tensor) -> Tensor:
        write, (*rows, count, size) = self._write, new.shape
        slots = state(name, new.dtype, (*rows, write.context, size))
        old = slots if write.order is None else slots.index_select(0, write.order)
        offsets = torch.arange(write.context) - write.start
        if count > 1:
            new = new.index_select(-2, offsets.clamp(0, count - 1))
        offsets = offsets[:, None]
        if write.is_prompt:
            # A mask does not hide a NaN that an earlier text has left in a later slot.
            result = torch.where(offsets < 0, old, new.masked_fill(offsets >= count, 0))
        else:
            result = torch.where(offsets == 0, new, old)
        slots.copy_(result)
        return result


class _Fixed(_Layer):
    """That of a layer's attention to the encoder, which only the prompt's program writes."""

    def __init__(self, name: str, is_prompt: bool, types: Types) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names, self._types = (f"{name}.keys", f"{name}.values"), types
        if not is_prompt and self._names[0] in types:
            self.keys, self.values = (kept(name, types) for name in self._names)
            self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        for name, value in zip(self._names, (key_states, value_states), strict=True):
            keep(name, value, self._types)
        self.keys, self.values, self.is_initialized = key_states, value_states, True
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length(), 0

    def get_seq_length(self) -> int:
        return 0 if self.keys is None else self.keys.shape[-2]

    def get_max_length(self) -> int:
        return self.get_seq_length()
