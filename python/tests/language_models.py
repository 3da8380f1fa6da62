"""Small models of `transformers` with random weights, large enough to tell tokens apart."""

import torch
import transformers

WORDS = 101
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
_HALVES = {
    f"{half}_{key}": size
    for half in ("encoder", "decoder")
    for key, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
_KINDS = {
    "llama": _LLAMA,
    "gemma": _LLAMA,
    "gemma2": _LLAMA | {"sliding_window": 6},
    "mistral": _LLAMA | {"sliding_window": 6},
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "mamba": {},
    "t5": {"d_ff": 48, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    "bart": _HALVES | {"init_std": 0.3},
    "whisper": _HALVES
    | {"init_std": 0.3, "num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 32}
    | {"decoder_start_token_id": 1, "suppress_tokens": [5, 6], "begin_suppress_tokens": [7]},
}


def language_model(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _KINDS[kind] | changes)
    if kind == "whisper":
        return transformers.AutoModelForSpeechSeq2Seq.from_config(config).eval()
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompt(rows, length, padding=0, side="left"):
    """The first row has so many tokens of padding."""
    ids = torch.randint(3, WORDS, (rows, length))
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    mask = mask if side == "left" else mask.flip(1)
    return {"input_ids": ids * mask, "attention_mask": mask}
