"""What the loop passes to the model, in the fixed shapes that the programs take."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from poptile._errors import Error

Tensors = dict[str, Tensor]

# The arguments that have an item for each token, on axis 1, with their ranks.
_OF_TOKENS = {"input_ids": 2, "inputs_embeds": 3, "position_ids": 2, "token_type_ids": 2}
_MASKS = ("attention_mask", "decoder_attention_mask")
# The loop passes these, and the programs have their own.
_IMPLIED = ("cache", "use_cache", "return_dict", "logits_to_keep", "encoder_outputs")


class Call(NamedTuple):
    """One call of `forward`."""

    tokens: Tensors
    masks: Tensors
    """They cover all tokens so far."""
    extras: dict[str, object]
    """The arguments that are no tensors."""
    banned: Tensor | None = None
    """The tokens that may not come next, eight to a byte, with the first in the lowest bit."""

    @classmethod
    def of(cls, arguments: Mapping[str, Any], has_encoder: bool) -> Self:
        ranks = {"decoder_" * has_encoder + key: rank for key, rank in _OF_TOKENS.items()}
        given = {k: v for k, v in sorted(arguments.items()) if v is not None and k not in _IMPLIED}
        tokens, masks, extras = {}, {}, dict[str, object]()
        for key, value in given.items():
            if isinstance(value, bool | int | float | str):
                extras[key] = value
            elif isinstance(value, Tensor) and value.dim() == ranks.get(key):
                tokens[key] = value if value.is_floating_point() else value.long()
            elif isinstance(value, Tensor) and key in _MASKS and value.dim() == 2:
                masks[key] = value != 0
            else:
                raise Error(f"generate on the device does not support this model's `{key}`")
        if not all(x.numel() for x in tokens.values()):
            raise Error("generate needs a prompt of at least one token")
        rows = max(map(len, tokens.values()))
        return cls({key: x.expand(rows, *x.shape[1:]) for key, x in tokens.items()}, masks, extras)

    @property
    def rows(self) -> int:
        return len(next(iter(self.tokens.values())))

    @property
    def length(self) -> int:
        """The tokens of each row."""
        return next(iter(self.tokens.values())).shape[1]

    def banning(self, is_banned: Tensor) -> Self:
        bits = np.packbits(is_banned.numpy(), axis=1, bitorder="little")
        return self._replace(banned=torch.from_numpy(bits))

    def only_first(self) -> Self:
        return self._replace(tokens={key: x[:, :1] for key, x in self.tokens.items()})

    def with_ids(self) -> Self:
        """A later call like this first one. Only a prompt can be given as embeddings."""
        if "inputs_embeds" not in self.tokens:
            return self
        others = {key: x for key, x in self.tokens.items() if key != "inputs_embeds"}
        ids = torch.zeros(self.rows, self.length, dtype=torch.long)
        return self._replace(tokens={"input_ids": ids} | others)


class Source(NamedTuple):
    """What an encoder takes, or else what it has given. A decoder-only model has no tensors."""

    tensors: Tensors
    encodes: bool = True

    @property
    def rows(self) -> int:
        return len(next(iter(self.tensors.values()), ()))

    @property
    def tokens(self) -> int:
        """Its length, if it is text, which can be padded. Otherwise it is 0."""
        return self.tensors["input_ids"].shape[1] if "input_ids" in self.tensors else 0

    def padded(self, length: int) -> Tensors:
        """The tensors for an encoder of so many tokens, or with 0 as they are."""
        if not length:
            return self.tensors
        mask = self.tensors.get("attention_mask", torch.ones_like(self.tensors["input_ids"])) != 0
        tensors = {key: repeating_last(x, length) for key, x in self.tensors.items()}
        return dict(sorted((tensors | {"attention_mask": padded(mask, length, False)}).items()))


def padded(mask: Tensor, length: int, value: bool) -> Tensor:
    return F.pad(mask, (0, length - mask.shape[1]), value=value)


def repeating_last(x: Tensor, length: int) -> Tensor:
    """`x` with this length on axis 1. Copies of a real item are valid as padding of any kind."""
    return x.index_select(1, torch.arange(length).clamp(max=x.shape[1] - 1))
