"""A PopTorch inference program. Porting it took one change: the import."""

import poptile as poptorch
import torch
from torch import nn


def main() -> None:
    options = poptorch.Options().deviceIterations(4).randomSeed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(8 * 13 * 13, 10),
    ).eval()
    dataset = torch.utils.data.TensorDataset(torch.randn(64, 1, 28, 28))

    # Each item holds 4 x 8 images, and the chip loops over them 8 at a time.
    loader = poptorch.DataLoader(options, dataset, batch_size=8)
    on_chip = poptorch.inferenceModel(model, options)
    for (images,) in loader:
        torch.testing.assert_close(on_chip(images), model(images))

    report = on_chip.report()
    print(f"{len(dataset)} images match PyTorch on the CPU.")
    print(f"A call takes {report['cycles']['total']:,} cycles on {report['tiles_used']} tiles.")


if __name__ == "__main__":
    main()
