"""Text from distilgpt2, generated on the device and printed as it comes."""

import sys
from typing import Any

import poptile
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

MODEL = "distilbert/distilgpt2"

tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
prompt = tokenizer("The history of the computer begins with", return_tensors="pt")

executor = poptile.inferenceModel(model)
tokens = executor.generate(**prompt, max_new_tokens=20, streamer=TextStreamer(tokenizer))

speed = executor.report()["generation"]
print(f"first token after {speed['first_token_seconds'] * 1e3:.2f} ms")
print(f"then {speed['tokens_per_second']:,.0f} tokens a second")
if not torch.equal(tokens, model.generate(**prompt, max_new_tokens=20)):
    sys.exit("PyTorch gives other tokens")
