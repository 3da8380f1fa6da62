"""The benchmarks' models. As a program, it saves one as `.pt2` and `.onnx`, with its inputs."""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pretrained
import torch
from torch import Tensor, nn

NAMES = ["resnet18", "resnet50", "mobilenetv3", "vit", "minilm", "bert", "gpt2", "lstm"]
IMAGE = 1, 3, pretrained.IMAGE_SIZE, pretrained.IMAGE_SIZE


class First(nn.Module):
    """A model's first output alone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.model(x)[0]
        return output


def load(name: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """The model in eval mode, with seeded inputs. MobileNetV3 and the LSTM have random weights."""
    torch.manual_seed(0)
    if name == "lstm":
        lstm = nn.LSTM(256, 512, num_layers=2, batch_first=True)
        return First(lstm).eval(), (torch.randn(1, pretrained.TOKENS, 256),)
    if name == "mobilenetv3":
        import torchvision  # type: ignore[import-untyped]

        model = torchvision.models.mobilenet_v3_large()
        # Without statistics, the signal would die away to subnormal numbers, which are slow.
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = None
        with torch.no_grad():
            model(torch.randn(4, *IMAGE[1:]))
        return model.eval(), (torch.randn(IMAGE),)
    if name == "vit":
        from transformers import AutoModelForImageClassification

        vit = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
        return First(vit).eval(), (torch.randn(IMAGE),)
    if name == "gpt2":
        from transformers import AutoModelForCausalLM

        gpt2 = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", use_cache=False)
        return First(gpt2).eval(), (torch.randint(gpt2.config.vocab_size, (1, pretrained.TOKENS)),)
    return pretrained.load(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--out", type=Path, required=True, help="gets a folder for the model")
    arguments = parser.parse_args()
    model, inputs = load(arguments.name)
    (folder := arguments.out / arguments.name).mkdir(parents=True, exist_ok=True)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.export.export(model, inputs)
        torch.export.save(program, folder / "model.pt2")
        torch.onnx.export(program, inputs, folder / "model.onnx", verbose=False)
        outputs = model(*inputs)
    for index, tensor in enumerate(inputs):
        np.save(folder / f"input{index}.npy", tensor.numpy())
    np.save(folder / "expected.npy", outputs[0] if isinstance(outputs, tuple) else outputs)


if __name__ == "__main__":
    main()
