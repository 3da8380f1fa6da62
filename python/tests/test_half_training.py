"""Training in float16 reaches the accuracy of float32."""

import runpy
from pathlib import Path

import poptile
import torch
from sklearn.datasets import load_digits

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_digits.py"
EPOCHS, STEPS, BATCH = 4, 30, 32


def accuracy(dtype):
    options = poptile.Options().randomSeed(0)
    options.Precision.setComputeType(dtype)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
    labels, seen = torch.tensor(digits.target)[order], STEPS * BATCH

    model = runpy.run_path(str(EXAMPLE))["Classifier"]()
    optimizer = poptile.optim.AdamW(model.parameters(), lr=0.01, loss_scaling=1024.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    training = poptile.trainingModel(model, options.clone().deviceIterations(STEPS), optimizer)
    for _ in range(EPOCHS):
        training(images[:seen], labels[:seen])
        scheduler.step()
        training.setOptimizer(optimizer)
    (scores,) = poptile.inferenceModel(model.eval(), options)(images[seen:])
    return float((scores.argmax(1) == labels[seen:]).float().mean())


def test_the_digits_cnn_trains_in_f16_to_within_a_point_of_f32():
    single, half = accuracy(torch.float32), accuracy(torch.float16)
    print(f"{single:.1%} in f32, {half:.1%} in f16")
    assert single > 0.95
    assert abs(half - single) <= 0.01
