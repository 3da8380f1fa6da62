"""The models and the settings that `generate` refuses."""

import inspect
from collections.abc import Mapping
from typing import Any

from poptile._errors import Error
from poptile._generation.cache import sliding_layers

# The settings that are refused unless they are left out or have this value, with the reason.
_REFUSED = {
    "output_attentions": (False, "only tokens and logits leave the device"),
    "output_hidden_states": (False, "only tokens and logits leave the device"),
    "guidance_scale": (1, "it needs a second cache"),
    "prompt_lookup_num_tokens": (None, "the decoder reads one token at a time"),
    "assistant_early_exit": (None, "the decoder reads one token at a time"),
}
_REFUSED_ARGUMENTS = {
    "assistant_model": "the decoder reads one token at a time",
    "cache": "the cache stays on the tiles. Pass the whole text as the prompt",
    "past_key_values": "the cache stays on the tiles. Pass the whole text as the prompt",
    "custom_generate": "only the loops of transformers itself are known to suit it",
}


def ensure_model_suits(model: Any) -> None:
    name = type(model).__name__
    if "cache" not in inspect.signature(model.forward).parameters:
        raise Error(
            f"{name}.forward takes no `cache`, so it cannot generate on the device. If the model "
            "has one, upgrade transformers"
        )
    sliding_layers(model.config)
    # Other models may take the last slots for the newest tokens, or count on old slots to drop out.
    if not model._can_compile_fullgraph:
        raise Error(
            f"generate on the device needs a cache of a fixed size, and {name} does not declare "
            'that it works with one. If it gives the right text with cache_implementation="static" '
            "on the host, for long texts too, set its `_can_compile_fullgraph` to True"
        )


def ensure_arguments_suit(arguments: Mapping[str, object]) -> None:
    for name, reason in _REFUSED_ARGUMENTS.items():
        if arguments.get(name) is not None:
            raise _unsupported(name, reason)


def ensure_settings_suit(config: Any) -> None:
    if config.cache_implementation == "quantized":
        raise _unsupported("cache_implementation", "the cache has the dtype of the model")
    for name, (harmless, reason) in _REFUSED.items():
        if getattr(config, name, None) not in (None, harmless):
            raise _unsupported(name, reason)


def ensure_fixed_rotations(config: Any, tokens: int) -> None:
    """Some rotary embeddings change for all tokens, those in the cache too, as a text grows."""
    rope = getattr(config, "rope_parameters", None) or {}
    # There is one set of parameters, or one for each type of layer.
    for kind in rope, *(it for it in rope.values() if isinstance(it, Mapping)):
        most = kind.get("original_max_position_embeddings")
        if kind.get("rope_type") == "longrope" and most is not None and tokens > most:
            raise _unsupported("longrope", f"the text may pass its {most} original positions")
        if kind.get("rope_type") == "dynamic":
            raise _unsupported("dynamic", "this rope_type changes with the length of the text")


def _unsupported(name: str, reason: str) -> Error:
    return Error(f"generate on the device does not support `{name}`: {reason}")
