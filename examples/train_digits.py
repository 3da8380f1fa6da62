"""Trains a small CNN on scikit-learn's digits, and tests it on images that it has not seen."""

import poptile as poptorch
import torch
from sklearn.datasets import load_digits  # type: ignore[import-untyped]
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from tqdm import tqdm

EPOCHS = 5
HELD_OUT = 357


class Classifier(nn.Module):
    """With labels, it also returns the loss, which a training model minimises."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(0.1),
            nn.Linear(32 * 4 * 4, 10),
        )

    def forward(self, images: Tensor, labels: Tensor | None = None) -> tuple[Tensor, ...]:
        scores = self.layers(images)
        if labels is None:
            return (scores,)
        return scores, nn.functional.cross_entropy(scores, labels)


def main() -> float:
    options = poptorch.Options().deviceIterations(5).randomSeed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    labels = torch.tensor(digits.target)[order]

    # Each item holds 5 x 32 images, and the chip makes an update from each 32.
    seen = TensorDataset(images[HELD_OUT:], labels[HELD_OUT:])
    loader = poptorch.DataLoader(options, seen, batch_size=32, shuffle=True)
    model = Classifier()
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))
    training = poptorch.trainingModel(model, options, optimizer)

    with tqdm(total=EPOCHS * len(loader), desc="Training") as bar:
        for _ in range(EPOCHS):
            for batch in loader:
                _, loss = training(*batch)
                scheduler.step()
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update()

    (scores,) = poptorch.inferenceModel(model.eval())(images[:HELD_OUT])
    accuracy = float((scores.argmax(1) == labels[:HELD_OUT]).float().mean())
    print(f"{accuracy:.1%} of {HELD_OUT} held-out images are right.")
    return accuracy


if __name__ == "__main__":
    main()
