"""Pretrained models, exactly as they come from timm, transformers and torchvision.

The larger ones run if `POPTILE_ALL_MODELS` is set.
"""

import copy
import os

import poptile
import pretrained
import pytest
import torch
import transformers
from torch import nn
from trained_models import step_on_cpu

IMAGE = 1, 3, 224, 224
DECODERS = {"distilgpt2": "distilbert/distilgpt2", "gpt2": "openai-community/gpt2"}
UNTRAINED = ["mobilenet_v3_large", "mobilenet_v3_small", "efficientnet_b0", "convnext_tiny"]
SENTENCES = [
    "The old house by the river was sold last year, and the new owners have planted roses.",
    "Water boils at a lower temperature on a high mountain, so cooking takes longer.",
    "She asked whether the train to Hamburg would leave before nine in the morning.",
    "Most of the children had never seen snow, and they ran outside without their coats.",
]
NAMES = ["resnet18", "minilm"]
if os.environ.get("POPTILE_ALL_MODELS"):
    NAMES += ["resnet50", "bert", "vit", "t5", "whisper", *DECODERS, *UNTRAINED]


def tokens(model, count):
    return torch.randint(model.config.vocab_size, (1, count))


def fitted(name):
    """A torchvision model with random weights, in which every layer has a say in the output."""
    import torchvision

    model = torchvision.models.get_model(name)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            # The statistics become those of the one batch.
            module.momentum = None
        if isinstance(module, torchvision.models.convnext.CNBlock):
            # It starts at 1e-6, which would hide the block.
            nn.init.uniform_(module.layer_scale, 0.5, 1.0)
    with torch.no_grad():
        model.train()(torch.randn(4, *IMAGE[1:]))
    return model.eval()


def load(name):
    """The model, with its positional and keyword arguments."""
    if name in UNTRAINED:
        return fitted(name), (torch.randn(IMAGE),), {}
    if name in DECODERS:
        model = transformers.AutoModelForCausalLM.from_pretrained(DECODERS[name])
        ids = tokens(model, 32)
        return model, (), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if name == "vit":
        model = transformers.ViTForImageClassification.from_pretrained(
            "google/vit-base-patch16-224"
        )
        return model, (), {"pixel_values": torch.randn(IMAGE)}
    if name == "t5":
        model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
        mask = (torch.arange(32) < 27).long().unsqueeze(0)
        encoded = {"input_ids": tokens(model, 32), "attention_mask": mask}
        return model, (), {**encoded, "decoder_input_ids": tokens(model, 16)}
    if name == "whisper":
        model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
        features = torch.randn(1, model.config.num_mel_bins, 3000)
        return model, (), {"input_features": features, "decoder_input_ids": tokens(model, 16)}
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
        caches = [value]
        if isinstance(value, transformers.EncoderDecoderCache):
            caches = [value.self_attention_cache, value.cross_attention_cache]
        for index, layer in enumerate(layer for cache in caches for layer in cache.layers):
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
    worst = 0.0
    for key, tensor in expected.items():
        largest = tensor.abs().max().item()
        assert largest > 1e-2, f"{key} is too near zero to prove anything"
        torch.testing.assert_close(found[key], tensor, rtol=0, atol=1e-4 * largest)
        worst = max(worst, (found[key] - tensor).abs().max().item() / largest)
    print(f"{name}: within {worst:.1e} of the largest output")


@pytest.mark.skipif(not os.environ.get("POPTILE_ALL_MODELS"), reason="it needs a release build")
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_a_language_model_in_f16_is_as_near_to_f32_as_after_half(name):
    tokenizer, is_t5 = transformers.AutoTokenizer.from_pretrained(name), "t5" in name
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = [f"translate English to German: {text}" for text in SENTENCES]
    inputs = {**tokenizer(prompts, return_tensors="pt", padding=True, padding_side="right")}
    if is_t5:
        inputs["decoder_input_ids"] = model.generate(**inputs, max_new_tokens=24)
    inputs["use_cache"] = False
    options = poptile.Options()
    options.Precision.setComputeType(torch.half)
    found = poptile.inferenceModel(model, options)(**inputs).logits
    with torch.no_grad():
        exact = model(**inputs).logits
        halved = model.half()(**inputs).logits.float()
    ours, theirs = ((logits - exact).square().mean().sqrt() for logits in (found, halved))
    print(f"{name}: the logits' RMS error is {ours:.4f}, and {theirs:.4f} after half()")
    # The two round differently, so from one text to the next either may be a fifth nearer.
    assert ours <= 1.2 * theirs


class FromAudio(nn.Module):
    """Whisper behind its log-mel spectrogram, whose range is cut to eight decades."""

    def __init__(self, model, extractor):
        super().__init__()
        self.model, self.length, self.hop = model, extractor.n_fft, extractor.hop_length
        self.register_buffer("bands", torch.from_numpy(extractor.mel_filters).float().T)

    def forward(self, audio, ids):
        window = torch.hann_window(self.length)
        spectra = torch.stft(audio, self.length, self.hop, window=window, return_complex=True)
        decades = (self.bands @ spectra[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        features = (decades.maximum(decades.amax((1, 2), keepdim=True) - 8) + 4) / 4
        return features, self.model(features, decoder_input_ids=ids, use_cache=False).logits


@pytest.mark.skipif(not os.environ.get("POPTILE_ALL_MODELS"), reason="it needs a release build")
def test_whisper_from_raw_audio():
    model, _, inputs = load("whisper")
    extractor = transformers.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    # Thirty seconds of a voice-like sound: harmonics of a wavering pitch, in bursts, over noise.
    time = torch.arange(extractor.n_samples, dtype=torch.double) / extractor.sampling_rate
    phase = 2 * torch.pi * (140 * time + 8 * (3 * time).sin())
    voice = sum((k * phase).sin() / k for k in range(1, 20)) * (9 * time).sin().relu()
    audio, ids = 0.1 * voice.float() + 0.003 * torch.randn(len(time)), inputs["decoder_input_ids"]

    found = poptile.inferenceModel(FromAudio(model, extractor).eval())(audio[None], ids)
    features = extractor(audio.numpy(), sampling_rate=extractor.sampling_rate, return_tensors="pt")
    with torch.no_grad():
        expected = features.input_features, model(**features, decoder_input_ids=ids).logits
    for name, ours, theirs in zip(["features", "logits"], found, expected, strict=True):
        largest = theirs.abs().max().item()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * largest)
        print(f"{name}: within {(ours - theirs).abs().max().item() / largest:.1e} of the largest")


def test_check_finds_an_overflow_planted_in_minilm():
    model, _, inputs = load("minilm")
    model, inputs = model.half(), {name: tensor[:, :16] for name, tensor in inputs.items()}
    sound = poptile.inferenceModel(model).check(**inputs)
    assert sound.passed and sound.first_jump is None
    assert not any(op["overflows"] for op in sound.ops)

    layer = "encoder.layer.3.intermediate.dense"
    weight = model.get_submodule(layer).weight.data
    weight *= 30000 / weight.abs().max()
    found = poptile.inferenceModel(model).check(**inputs)
    assert not found.passed
    assert found.first_jump is next(op for op in found.ops if op["overflows"])
    assert (found.first_jump["op"], found.first_jump["scope"]) == ("Linear", layer)


class FineTuned(nn.Module):
    """A pretrained model with a loss: on its own classes, or on a new head over its pooled text."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        is_text = isinstance(model, pretrained.Encoder)
        self.head = nn.Linear(model.model.config.hidden_size, 4) if is_text else None

    def forward(self, labels, *inputs):
        output = self.model(*inputs)
        return nn.functional.cross_entropy(self.head(output[1]) if self.head else output, labels)


@pytest.mark.skipif(not os.environ.get("POPTILE_ALL_MODELS"), reason="it needs a release build")
@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_fine_tuning_follows_pytorch(name):
    model, inputs = pretrained.load(name)
    if name in pretrained.IMAGE_MODELS:
        module, data = FineTuned(model).train(), (torch.arange(4), torch.randn(4, *IMAGE[1:]))
        kind, settings = torch.optim.SGD, {"lr": 1e-3, "momentum": 0.9}
    else:
        # In eval mode, dropout is off.
        module, data = FineTuned(model).eval(), (torch.tensor([1]), *inputs)
        kind, settings = torch.optim.AdamW, {"lr": 2e-5}
    reference = copy.deepcopy(module).double()
    wide = [x.double() if x.is_floating_point() else x for x in data]
    optimizer = kind(reference.parameters(), **settings)
    options = poptile.Options().target("mk2")
    training = poptile.trainingModel(module, options, kind(module.parameters(), **settings))
    # A ReLU that flips sets two runs apart: after five steps of ResNet-18, PyTorch's losses in f32
    # and f64 differ by up to 2e-2. So each step of the reference starts from the chip's weights.
    losses = [(training(*data), reference(*wide).detach())]
    for _ in range(5):
        step_on_cpu(reference, optimizer, wide)
        expected = reference(*wide).detach()
        reference.load_state_dict(module.state_dict())
        losses.append((training(*data), expected))
    found, expected = (torch.stack(column).float() for column in zip(*losses, strict=True))
    assert expected[0] - expected[-1] > 0.02, "the loss falls too little to prove anything"
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)
    print(f"{name}: the losses are within {(found - expected).abs().max():.1e}")
