"""Greedy decoding from distilgpt2, with a key-value cache that stays on the device.

The cache is a set of buffers of a fixed size. Each call writes one position of them in place, so
one compiled program serves every step, and only a token crosses to and from the host.
"""

import sys
from typing import Any

import poptile
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
PROMPT = "The history of the computer begins with"
NEW_TOKENS = 20
CACHE_LENGTH = 64


class CachedBlock(nn.Module):
    """One of GPT-2's blocks, on one token."""

    keys: Tensor
    values: Tensor

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block
        shape = block.attn.num_heads, CACHE_LENGTH, block.attn.head_dim
        self.register_buffer("keys", torch.zeros(shape))
        self.register_buffer("values", torch.zeros(shape))

    def forward(self, x: Tensor, position: Tensor, is_visible: Tensor) -> Tensor:
        block, attention = self.block, self.block.attn
        query, key, value = attention.c_attn(block.ln_1(x)).view(3, attention.num_heads, 1, -1)
        self.keys.index_copy_(1, position, key)
        self.values.index_copy_(1, position, value)
        heads = F.scaled_dot_product_attention(query, self.keys, self.values, is_visible)
        x = x + attention.c_proj(heads.reshape(1, -1))
        result: Tensor = x + block.mlp(block.ln_2(x))
        return result


class Decoder(nn.Module):
    """Takes the next token of a text, and gives the likeliest one to follow it."""

    position: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        body = model.transformer
        self.tokens, self.positions = body.wte, body.wpe
        self.blocks = nn.ModuleList(CachedBlock(block) for block in body.h)
        self.norm, self.head = body.ln_f, model.lm_head
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))

    def forward(self, token: Tensor) -> Tensor:
        x = self.tokens(token) + self.positions(self.position)
        is_visible = (torch.arange(CACHE_LENGTH) <= self.position).unsqueeze(0)
        for block in self.blocks:
            x = block(x, self.position, is_visible)
        self.position += 1
        logits: Tensor = self.head(self.norm(x))
        return logits.argmax(-1)


def main() -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
    prompt = tokenizer(PROMPT, return_tensors="pt")

    decoder = poptile.inferenceModel(Decoder(model).eval())
    for token in prompt.input_ids.T:
        tokens = [decoder(token)]
    while len(tokens) < NEW_TOKENS:
        tokens.append(decoder(tokens[-1]))
    found = torch.cat(tokens)
    print(PROMPT + tokenizer.decode(found))

    expected = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, -NEW_TOKENS:]
    if not torch.equal(found, expected):
        sys.exit(f"PyTorch goes on otherwise: {tokenizer.decode(expected)}")
    print(f"All {NEW_TOKENS} tokens are PyTorch's. Each takes {decoder.cycleCount():,} cycles.")


if __name__ == "__main__":
    main()
