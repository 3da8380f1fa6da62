"""The model that the loop of `transformers` gets in place of the user's."""

import functools
import inspect
from collections import OrderedDict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin
from transformers.generation import logits_process
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from poptile._capture import shadows
from poptile._generation import support
from poptile._generation.inputs import Call, Source
from poptile._generation.text import Settings, Text
from poptile._runner import Runner

# These only rule tokens out or force them, whatever their scores are.
# So they can run before the model does.
_BANS = (
    logits_process.EncoderNoRepeatNGramLogitsProcessor,
    logits_process.ForcedBOSTokenLogitsProcessor,
    logits_process.ForcedEOSTokenLogitsProcessor,
    logits_process.MinLengthLogitsProcessor,
    logits_process.MinNewTokensLengthLogitsProcessor,
    logits_process.NoBadWordsLogitsProcessor,
    logits_process.NoRepeatNGramLogitsProcessor,
    logits_process.PrefixConstrainedLogitsProcessor,
    logits_process.SuppressTokensAtBeginLogitsProcessor,
    logits_process.SuppressTokensLogitsProcessor,
)


def generating(model: Any, path: str, runner: Runner) -> Any:
    """A shallow copy of `model`, whose `generate` runs on the device."""
    cls: type = type(model)
    stand_in: Any = object.__new__(_class_for(cls))
    vars(stand_in).update(vars(model))
    # The model's own hooks are captured with it.
    vars(stand_in).update(_forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    vars(stand_in).pop("_compiled_call_impl", None)
    loop = _Loop(model, path, runner)
    with shadows.redirected(None):
        forward = functools.wraps(model.forward)(functools.partial(loop.forward))
    vars(stand_in).update(_loop=loop, forward=forward)
    return stand_in


@functools.cache
def _class_for(cls: type) -> type:
    """`_OnDevice` comes just before `GenerationMixin`, so a model's own `generate` wraps it."""
    members = {
        "__module__": cls.__module__,
        "device": torch.device("cpu"),
        "get_encoder": lambda self, *args, **kwargs: self._loop.encoder(*args, **kwargs),
    }
    return type(cls.__name__, (cls, _OnDevice), members)


class _OnDevice(GenerationMixin):
    _loop: "_Loop"

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(super().generate).bind(*args, **kwargs).arguments
        support.ensure_arguments_suit(given | kwargs)
        with self._loop.begin(kwargs.get("max_length")):
            result = super().generate(*args, **kwargs)
        if isinstance(result, Tensor):
            return result
        return type(result)(**{key: value for key, value in result.items() if key != "cache"})

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        model_kwargs["cache"] = _Handle(self._loop)

    def _get_logits_processor(self, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        """The loop calls this last before it starts, when all its settings are known."""
        support.ensure_settings_suit(generation_config)
        processors = super()._get_logits_processor(generation_config, *args, **kwargs)  # type: ignore[misc]
        self._loop.configure(generation_config, processors, kwargs["input_ids_seq_length"])
        return processors


class _Handle(Cache):
    """What the loop takes for the cache."""

    def __init__(self, loop: "_Loop") -> None:
        super().__init__(layers=[])
        self._loop = loop

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0 if self._loop.text is None else self._loop.text.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        assert self._loop.text is not None
        self._loop.text.order = beam_idx.long()


class _Loop:
    """Follows the loop from its settings to its last token."""

    def __init__(self, model: Any, path: str, runner: Runner) -> None:
        self._model, self._path, self._runner = model, path, runner
        self.text: Text | None = None
        self._stack: ExitStack | None = None
        self._source = Source({})
        self._max_length: int | None = None
        self._bans_tokens = False
        # A call of `forward` that waits for the processors.
        self._waiting: Call | None = None

    def begin(self, max_length: int | None) -> ExitStack:
        """A context for one run of the loop. A model's own `generate` may make several."""
        with shadows.redirected(None):
            support.ensure_model_suits(self._model)
        self._stack, self._max_length, self._source = ExitStack(), max_length, Source({})
        self._stack.callback(vars(self).update, _stack=None, text=None)
        return self._stack

    def configure(self, config: Any, processors: list[Any], prompt_length: int) -> None:
        """If the device can pick the token, it runs as the last of the `processors`."""
        assert self._stack is not None
        wants_scores = config.return_dict_in_generate and (
            config.output_scores or config.output_logits
        )
        is_greedy = not config.do_sample and config.num_beams == 1 and not wants_scores
        picks_token = is_greedy and all(type(it) in _BANS for it in processors)
        self._bans_tokens = picks_token and bool(processors)
        is_total = config.max_new_tokens is None and self._max_length is not None
        settings = Settings(
            path=self._path,
            new_tokens=config.max_length - prompt_length,
            context=config.max_cache_len or (self._max_length if is_total else None),
            chunk=config.prefill_chunk_size,
            beams=config.num_beams,
            picks_token=picks_token,
        )
        self.text = Text(self._model, self._runner, settings, self._stack)
        # Neither changes a token, and the programs see to both.
        config.use_cache, config.prefill_chunk_size = True, None
        if picks_token:
            processors.append(self._pick)

    def encoder(self, *args: Any, **kwargs: Any) -> Any:
        """Within the loop it only notes its inputs, since the prompt's program has the encoder."""
        encoder = self._model.get_encoder(*args, **kwargs)
        if self._stack is None or not self._model.config.is_encoder_decoder:
            return encoder

        def note(**arguments: Any) -> BaseModelOutput:
            tensors = {key: x for key, x in arguments.items() if isinstance(x, Tensor)}
            self._source = Source(dict(sorted(tensors.items())))
            return BaseModelOutput(torch.zeros(self._source.rows, 1, 1))

        note.forward = encoder.forward  # type: ignore[attr-defined]
        return note

    def forward(self, *args: Any, **arguments: Any) -> Any:
        if self.text is None or not isinstance(arguments.get("cache"), _Handle):
            return self._model(*args, **arguments)
        if (encoded := arguments.get("encoder_outputs")) is not None and not self._source.tensors:
            self._source = Source({"last_hidden_state": encoded[0]}, encodes=False)
        call = Call.of(arguments, self._model.config.is_encoder_decoder)
        if self.text.settings.picks_token:
            self._waiting, logits = call, torch.ones(call.rows, self._vocabulary())
        else:
            logits = self._advance(call)
        return CausalLMOutput(logits=logits[:, None])

    def _pick(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """`scores` were ones before the bans. Gives some whose greatest is the device's token."""
        call = self._waiting
        assert call is not None
        tokens = self._advance(call.banning(scores == -torch.inf) if self._bans_tokens else call)
        picked = torch.zeros_like(scores).scatter_(1, tokens[:, None], 1.0)
        # A processor that forces tokens has put its own scores in place of the model's.
        return torch.where(scores.amax(1, keepdim=True) == 1, picked, scores)

    def _advance(self, call: Call) -> Tensor:
        assert self.text is not None
        with shadows.redirected(None):
            return self.text.advance(call, self._source)

    def _vocabulary(self) -> int:
        head = self._model.get_output_embeddings()
        size = getattr(head, "out_features", None)
        return int(size or self._model.config.get_text_config(decoder=True).vocab_size)
