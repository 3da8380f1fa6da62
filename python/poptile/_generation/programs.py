"""The two programs of a generation, as functions to capture.

Each takes its tensors by name. All have the rows on axis 0, so that replicas can share them.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from poptile._generation.cache import Types, Write, cache_for, keep, kept
from poptile._generation.inputs import Tensors


@dataclass(frozen=True)
class Form:
    """All that the programs depend on, apart from the model and the types of their tensors."""

    path: str
    """That of the model within the executor's module."""
    context: int
    """The slots of the cache."""
    picks_token: bool
    """Whether a program gives the likeliest token that is not banned, rather than the logits."""
    encodes: bool
    """Whether the prompt's program runs the encoder, rather than being given its results."""


@dataclass
class Functions:
    """`prompt` is captured first, and tells `decode` what it has left on the tiles."""

    model: Any
    form: Form
    _types: Types = field(default_factory=dict)
    _encoded: tuple[type, list[str]] | None = None

    def prompt(self, step: Tensors, source: Tensors, extras: dict[str, object]) -> Tensor:
        """Reads a run of tokens. An encoder-decoder first encodes the `source`."""
        arguments, self._types = {}, {}
        if source:
            encoded = self._encode(source)
            copies = len(step["start"]) // len(encoded[0])
            fields = {key: x.repeat_interleave(copies, 0) for key, x in encoded.items()}
            for key, tensor in fields.items():
                keep(f"cache.encoder.{key}", tensor, self._types)
            self._encoded = type(encoded), list(fields)
            arguments["encoder_outputs"] = type(encoded)(**fields)
        return self._step(step, arguments | extras, is_prompt=True)

    def decode(self, step: Tensors, extras: dict[str, object]) -> Tensor:
        """Reads one token."""
        arguments = {}
        if self._encoded is not None:
            kind, keys = self._encoded
            fields = {key: kept(f"cache.encoder.{key}", self._types) for key in keys}
            arguments["encoder_outputs"] = kind(**fields)
        return self._step(step, arguments | extras, is_prompt=False)

    def _encode(self, source: Tensors) -> Any:
        if not self.form.encodes:
            return BaseModelOutput(**source)  # type: ignore[arg-type]
        masks = {key: x.long() for key, x in source.items() if key == "attention_mask"}
        return self.model.get_encoder()(**source | masks, return_dict=True)

    def _step(self, step: Tensors, arguments: dict[str, object], is_prompt: bool) -> Tensor:
        model, step = self.model, dict(step)
        start, last = step.pop("start")[0], step.pop("last", None)
        banned, order = step.pop("banned", None), step.pop("order", None)
        write = Write(self.form.context, start, is_prompt, order)
        arguments |= {key: x.long() if x.dtype is torch.bool else x for key, x in step.items()}
        if last is not None and "logits_to_keep" in inspect.signature(model.forward).parameters:
            arguments["logits_to_keep"], last = last[:1], None
        if getattr(model.config, "output_router_logits", False):
            # They serve only a loss, which generation has no use for.
            arguments["output_router_logits"] = False
        cache = cache_for(model.config, write, self._types)
        logits: Tensor = model(**arguments, cache=cache, use_cache=True, return_dict=True).logits
        logits = logits[:, -1] if last is None else logits.index_select(1, last[:1])[:, 0]
        if banned is not None:
            bits = banned[:, :, None] & (1 << torch.arange(8, dtype=torch.uint8))
            logits = logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] != 0, -torch.inf)
        return logits.argmax(-1) if self.form.picks_token else logits
