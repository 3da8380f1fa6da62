"""Pretrained models, exactly as they come from timm and transformers.

The larger ones run if `POPTILE_ALL_MODELS` is set.
"""

import os

import poptile
import pretrained
import pytest
import torch

DECODER = "distilbert/distilgpt2"
NAMES = ["resnet18", "minilm"]
if os.environ.get("POPTILE_ALL_MODELS"):
    NAMES += ["resnet50", "bert", "distilgpt2"]


def load(name):
    """The model, with its positional and keyword arguments."""
    if name == "distilgpt2":
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(DECODER)
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(model.config.vocab_size, (1, 32), generator=generator)
        return model, (), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    model, inputs = pretrained.load(name)
    if name in pretrained.IMAGE_MODELS:
        return model, inputs, {}
    keywords = ["input_ids", "attention_mask", "token_type_ids"]
    return model.model, (), dict(zip(keywords, inputs, strict=True))


def tensors(output):
    """By name, those within a key-value cache included."""
    if isinstance(output, torch.Tensor):
        return {"output": output}
    found = {}
    for name, value in output.items():
        if isinstance(value, torch.Tensor):
            found[name] = value
            continue
        for index, layer in enumerate(value.layers):
            found |= {f"keys {index}": layer.keys, f"values {index}": layer.values}
    return found


@pytest.mark.parametrize("name", NAMES)
def test_a_model_matches_pytorch(name):
    model, args, kwargs = load(name)
    output = poptile.inferenceModel(model)(*args, **kwargs)
    with torch.no_grad():
        reference = model(*args, **kwargs)
    assert type(output) is type(reference)
    found, expected = tensors(output), tensors(reference)
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        tolerance = 1e-4 * tensor.abs().max().item()
        torch.testing.assert_close(found[key], tensor, rtol=0, atol=tolerance)
