"""The architectures from transformers, with two narrow layers each."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from corpus.architecture import VOCABULARY, Architecture, Port

_Ports = tuple[tuple[Port, ...], Mapping[str, tuple[int, int, int]]]

_TOKENS = (
    Port("input_ids", ("batch", "length"), "tokens"),
    Port("attention_mask", ("batch", "length"), "mask"),
)
_DECODED = Port("decoder_input_ids", ("batch", "decoded"), "tokens")
_LENGTHS = {"length": (12, 19, 7)}

_TEXT: _Ports = _TOKENS, _LENGTHS
_TWO_TEXTS: _Ports = (*_TOKENS, _DECODED), {**_LENGTHS, "decoded": (6, 9, 4)}
_SPEECH: _Ports = (Port("input_features", ("batch", 16, 40)), _DECODED), {"decoded": (6, 9, 4)}
_WAVE: _Ports = (Port("input_values", ("batch", "samples")),), {"samples": (800, 1130, 500)}
_SPECTROGRAM: _Ports = (Port("input_values", ("batch", 56, 36)),), {}
_IMAGE: _Ports = (
    (Port("pixel_values", ("batch", 3, "height", "width")),),
    {"height": (64, 96, 48), "width": (64, 80, 96)},
)
_VIDEO: _Ports = (Port("pixel_values", ("batch", 4, 3, 32, 32)),), {}
_CAPTIONED: _Ports = (*_TOKENS, Port("pixel_values", ("batch", 3, 32, 32))), _LENGTHS


def _build(class_name: str, **settings: Any) -> nn.Module:
    import transformers

    kind = getattr(transformers, class_name)
    config = kind.config_class(**settings)
    config.use_cache = False
    model: nn.Module = kind(config)
    return model


def _model(name: str, class_name: str, ports: _Ports, **settings: Any) -> Architecture:
    return Architecture(name, partial(_build, class_name, **settings), *ports, takes_keywords=True)


_WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_BLOCKS = {**_LAYERS, "intermediate_size": 64}
_ENCODER = {**_BLOCKS, **_WORDS}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "head_dim": 8}
_BOTH_HALVES = {
    **_WORDS,
    "d_model": 32,
    "decoder_start_token_id": 1,
    **{f"{half}_layers": 1 for half in ("encoder", "decoder")},
    **{f"{half}_attention_heads": 4 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 64 for half in ("encoder", "decoder")},
}

ARCHITECTURES = [
    _model("bert", "BertModel", _TEXT, **_ENCODER),
    _model("roberta", "RobertaForSequenceClassification", _TEXT, num_labels=24, **_ENCODER),
    _model("distilbert", "DistilBertForMaskedLM", _TEXT, hidden_dim=64, **_LAYERS, **_WORDS),
    _model(
        "deberta_v2",
        "DebertaV2Model",
        _TEXT,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        **_ENCODER,
    ),
    _model("modernbert", "ModernBertModel", _TEXT, local_attention=8, **_ENCODER),
    _model("gpt2", "GPT2LMHeadModel", _TEXT, **_LAYERS, **_WORDS),
    _model("llama", "LlamaForCausalLM", _TEXT, **_DECODER),
    _model("gemma2", "Gemma2ForCausalLM", _TEXT, sliding_window=8, **_DECODER),
    _model("opt", "OPTForCausalLM", _TEXT, ffn_dim=64, **_LAYERS, **_WORDS),
    _model("bloom", "BloomForCausalLM", _TEXT, **_LAYERS, **_WORDS),
    _model("gpt_neox", "GPTNeoXForCausalLM", _TEXT, **_ENCODER),
    _model(
        "t5",
        "T5ForConditionalGeneration",
        _TWO_TEXTS,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=1,
        num_heads=4,
        **_WORDS,
    ),
    _model("bart", "BartForConditionalGeneration", _TWO_TEXTS, **_BOTH_HALVES),
    _model(
        "whisper",
        "WhisperForConditionalGeneration",
        _SPEECH,
        num_mel_bins=16,
        max_source_positions=20,
        **_BOTH_HALVES,
    ),
    _model(
        "wav2vec2",
        "Wav2Vec2ForCTC",
        _WAVE,
        conv_dim=(16, 16, 16),
        conv_stride=(5, 2, 2),
        conv_kernel=(10, 3, 3),
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
        **_ENCODER,
    ),
    _model("ast", "ASTModel", _SPECTROGRAM, max_length=56, num_mel_bins=36, **_BLOCKS),
    _model("dinov2", "Dinov2Model", _IMAGE, image_size=48, patch_size=16, **_LAYERS),
    _model(
        "segformer",
        "SegformerForSemanticSegmentation",
        _IMAGE,
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[4, 2],
        hidden_sizes=[16, 32],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=32,
        num_labels=8,
    ),
    _model("videomae", "VideoMAEModel", _VIDEO, image_size=32, num_frames=4, **_BLOCKS),
    _model(
        "clip",
        "CLIPModel",
        _CAPTIONED,
        projection_dim=16,
        text_config=_ENCODER | {"num_hidden_layers": 1},
        vision_config=_BLOCKS | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8},
    ),
]
