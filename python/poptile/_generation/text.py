"""One generation on the device. It turns each call that the loop makes into runs of programs."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptile._arguments import Arguments, Callee, Entries, Parameters
from poptile._errors import Error, error_context
from poptile._generation.inputs import Call, Source, Tensors, padded, repeating_last
from poptile._generation.programs import Form, Functions
from poptile._generation.support import ensure_fixed_rotations
from poptile._runner import RunEntry, Runner

# The slots of the cache, and the tokens of an encoder, are rounded up to multiples of these, so
# that prompts of most lengths share a program. Each pair is tried if the one before does not fit.
_STEPS = ((512, 256), (128, 64), (16, 16))
# The prompt's program reads so many tokens of all rows together, but at least so many of each.
_CHUNK_TOKENS, _LEAST_CHUNK = 64, 8
_HALVES = "decoder", "encoder"


@dataclass(frozen=True)
class Settings:
    """What the loop has been asked for."""

    path: str
    new_tokens: int
    context: int | None
    """The slots of the cache, if the user has said."""
    chunk: int | None
    beams: int
    picks_token: bool


class _Sizes(NamedTuple):
    """What the programs are compiled for."""

    context: int
    source: int
    """The tokens of the encoder, or 0 if it takes none."""
    chunk: int
    """Those of each row that the prompt's program reads."""


class Text:
    """The rows that are being generated, and how far the cache has come."""

    def __init__(self, model: Any, runner: Runner, settings: Settings, stack: ExitStack) -> None:
        """The device is held from the first call until `stack` closes."""
        self._model, self._runner, self.settings, self._stack = model, runner, settings, stack
        self._has_encoder = bool(model.config.is_encoder_decoder)
        self._keywords = Parameters(model.forward).keywords
        self._replicas = runner.options.replication_factor
        self._held: tuple[_Sizes, RunEntry] | None = None
        self.length = 0
        self.order: Tensor | None = None
        """The row that each row goes on from in the next step, if they have been reordered."""

    def advance(self, call: Call, source: Source) -> Tensor:
        """Reads the tokens of one call of `forward`. Gives what follows the last of them."""
        is_first = self._held is None
        if self._held is None:
            self._held = self._hold(call, source)
        (sizes, run), done = self._held, 0
        while done < call.length:
            # An encoder runs once, with the decoder's first token.
            is_prompt = is_first and not (self._has_encoder and done)
            width = sizes.chunk if is_prompt else 1
            # A last chunk that would pass the end of the cache starts early instead.
            back = max(0, self.length + width - sizes.context)
            first, start = done - back, self.length - back
            tokens = {key: x[:, first : first + width] for key, x in call.tokens.items()}
            step = self._step(call._replace(tokens=tokens), source, sizes, start, is_prompt)
            given = source.padded(sizes.source) if is_prompt else {}
            (result,) = run("prompt" if is_prompt else "decode", [*step.values(), *given.values()])
            done = min(first + width, call.length)
            self.length, self.order = start + done - first, None
        return result

    def _step(
        self, call: Call, source: Source, sizes: _Sizes, start: int, is_prompt: bool
    ) -> Tensors:
        """The tensors of one run, whose first token goes to the slot `start`."""
        rows, masks, width = call.rows, dict(call.masks), sizes.chunk if is_prompt else 1
        step = {key: repeating_last(x, width) for key, x in call.tokens.items()}
        # The loop leaves out a mask that hides nothing, but one program is to serve both cases.
        own = "decoder_" * self._has_encoder + "attention_mask"
        for key in (own, "attention_mask") if sizes.source else (own,):
            if key in self._keywords:
                masks.setdefault(
                    key, torch.ones(rows, source.tokens * (key != own), dtype=torch.bool)
                )
        for key, mask in sorted(masks.items()):
            length = sizes.context if key == own else sizes.source or mask.shape[1]
            # Causality hides the slots that are yet to be written.
            step[key] = padded(mask, length, key == own)
        step["start"] = torch.full((rows,), start)
        if width > 1:
            step["last"] = torch.full((rows,), call.length - 1)
        if not is_prompt and self.settings.beams > 1:
            order = torch.arange(rows) if self.order is None else self.order
            step["order"] = order % (rows // self._replicas)
        return step if call.banned is None else step | {"banned": call.banned}

    def _hold(self, call: Call, source: Source) -> tuple[_Sizes, RunEntry]:
        """Takes the device, with programs that suit the first call."""
        if (batch := source.rows or call.rows // self.settings.beams) % self._replicas:
            raise Error(f"{self._replicas} replicas cannot share a batch of {batch}")
        # The last token is never read.
        needed, given = call.length + max(self.settings.new_tokens - 1, 0), self.settings.context
        decoder, encoder = (self._model.config.get_text_config(**{half: True}) for half in _HALVES)
        most, longest = _positions(decoder, "max_target_positions"), _positions(encoder)
        ensure_fixed_rotations(decoder, needed)
        # A hook sees each chunk apart, with its padding. It expects the prompt as it is.
        has_hooks = any(it._forward_hooks or it._forward_pre_hooks for it in self._model.modules())

        def sizes(context: int, tokens: int) -> _Sizes:
            usual = max(_CHUNK_TOKENS * self._replicas // call.rows, _LEAST_CHUNK)
            context = context if given is None else max(given, needed)
            chunk = call.length if has_hooks else min(self.settings.chunk or usual, context)
            tokens = source.tokens if has_hooks else tokens
            return _Sizes(context, tokens, 1 if self._has_encoder else chunk)

        new = [
            sizes(_rounded(needed, a, most), _rounded(source.tokens, b, longest)) for a, b in _STEPS
        ]
        old = [sizes(it.context, it.source) for it in self._runner.compiled(_Sizes)]
        old = [it for it in old if it.context >= needed and it.source >= source.tokens]
        choices = [self._entries(call, source, it) for it in dict.fromkeys(new)]
        spare = [
            self._entries(call, source, it) for it in sorted(old) if source.tokens or not it.source
        ]

        def figures(report: Mapping[str, Any], about: Any) -> dict[str, Any]:
            return {"generation": self._figures(report, about, call)}

        with error_context(
            f"generate, for {needed} tokens of prompt and max_new_tokens. Their number so far is a "
            "value on the chip, and prefill_chunk_size sets how many are read at once"
        ):
            return self._stack.enter_context(self._runner.entries(choices, spare, figures))

    def _entries(self, call: Call, source: Source, sizes: _Sizes) -> Entries:
        form = Form(self.settings.path, sizes.context, self.settings.picks_token, source.encodes)
        functions, first = Functions(self._model, form), call.only_first()
        prompt = self._step(first, source, sizes, 0, is_prompt=True)
        decode = self._step(first.with_ids(), source, sizes, 0, is_prompt=False)
        calls: dict[str, Any] = {
            "prompt": (functions.prompt, (prompt, source.padded(sizes.source), call.extras)),
            "decode": (functions.decode, (decode, call.extras)),
        }
        arguments = {
            name: Arguments(Parameters(function), args, {}, Callee(repr(form), function))
            for name, (function, args) in calls.items()
        }
        return Entries(arguments, sizes)

    def _figures(self, report: Mapping[str, Any], sizes: _Sizes, call: Call) -> dict[str, Any]:
        cycle = report["device_seconds"] / report["cycles"]["total"]
        prompt, decode = (report["programs"][key]["total"] * cycle for key in ("prompt", "decode"))
        chunks, steps = (
            (1, call.length - 1) if self._has_encoder else (-(-call.length // sizes.chunk), 0)
        )
        return {
            "first_token_seconds": chunks * prompt + steps * decode,
            "tokens_per_second": call.rows // self.settings.beams / decode,
            "step_seconds": decode,
            "prompt_tokens": call.length,
            "new_tokens": self.settings.new_tokens,
            "context": sizes.context,
        }


def _positions(config: Any, *keys: str) -> int | None:
    """How many positions a model has, if it says."""
    sizes = (getattr(config, key, None) for key in (*keys, "max_position_embeddings"))
    return next(filter(None, sizes), None)


def _rounded(needed: int, step: int, most: int | None) -> int:
    """`needed` up to a multiple of `step`, but not past the `most` that the model takes."""
    rounded = -(-needed // step) * step
    return most if most is not None and needed <= most < rounded else rounded
