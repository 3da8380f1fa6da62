"""Saves pretrained models as `.pt` and `.pt2` files, with inputs and PyTorch's outputs.

Each model gets a folder with `model.pt`, `model.pt2`, `input0.npy`, ... and `expected0.npy`, ...
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

IMAGE_MODELS = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
TEXT_MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
}
NAMES = [*IMAGE_MODELS, *TEXT_MODELS]

IMAGE_SIZE = 224
TOKENS = 128
PADDING = 19


class Encoder(nn.Module):
    """A text encoder with positional inputs and a tuple of outputs, as `torch.jit.trace` needs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        output = self.model(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids
        )
        return output.last_hidden_state, output.pooler_output


def load(name: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """The model in eval mode and f32, with seeded inputs of batch size 1."""
    generator = torch.Generator().manual_seed(0)
    # Each library takes seconds to import, so only the one in use is.
    if name in IMAGE_MODELS:
        import timm

        model = timm.create_model(f"hf-hub:{IMAGE_MODELS[name]}", pretrained=True)
        return model.eval(), (torch.randn(1, 3, IMAGE_SIZE, IMAGE_SIZE, generator=generator),)

    from transformers import AutoModel

    encoder = AutoModel.from_pretrained(TEXT_MODELS[name], dtype=torch.float32)
    position = torch.arange(TOKENS).unsqueeze(0)
    mask = (position < TOKENS - PADDING).long()
    ids = torch.randint(1000, encoder.config.vocab_size, (1, TOKENS), generator=generator) * mask
    token_types = (position >= TOKENS // 2).long() * mask
    return Encoder(encoder).eval(), (ids, mask, token_types)


def save(name: str, folder: Path) -> None:
    """Writes the files of one model."""
    model, inputs = load(name)
    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad(), warnings.catch_warnings():
        # The tracer warns of every size that it freezes, and these shapes are meant to be static.
        warnings.simplefilter("ignore")
        outputs = model(*inputs)
        torch.jit.trace(model, inputs, check_trace=False).save(folder / "model.pt")
        torch.export.save(torch.export.export(model, inputs), folder / "model.pt2")
    for index, tensor in enumerate(inputs):
        np.save(folder / f"input{index}.npy", tensor.numpy())
    for index, tensor in enumerate(outputs if isinstance(outputs, tuple) else [outputs]):
        np.save(folder / f"expected{index}.npy", tensor.numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=NAMES, metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--out", type=Path, required=True, help="gets one folder per model")
    arguments = parser.parse_args()
    for name in arguments.names:
        save(name, arguments.out / name)
        print(f"wrote {arguments.out / name}")


if __name__ == "__main__":
    main()
