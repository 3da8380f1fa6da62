"""One process of test_distributed.py. It takes a folder for its results, and what befalls it."""

import os
import sys
import time
from pathlib import Path

import poptile
import torch
from spread_models import LanguageModel, batches, options, sgd, with_blocks

folder, fate = Path(sys.argv[1]), sys.argv[2]
made = options(5).replicationFactor(2)
rank = made.Distributed.processId
made.Distributed.setTimeout(60 if fate == "none" else 8)
sharded = poptile.TensorLocationSettings().useReplicatedTensorSharding()
made.TensorLocations.setOptimizerLocation(sharded.minElementsForReplicatedTensorSharding(30))

# Each process starts from other weights, and must take those of the first.
torch.manual_seed(rank)
model = with_blocks(LanguageModel())
executor = poptile.trainingModel(model, made, sgd(model.parameters()))
dataset = torch.utils.data.TensorDataset(*batches(5, 20).transpose(0, 1).flatten(1, 2))
try:
    for step, (ids, labels) in enumerate(poptile.DataLoader(made, dataset)):
        if (rank, step, fate) == (1, 1, "dies"):
            os._exit(0)
        if (rank, step, fate) == (1, 1, "hangs"):
            time.sleep(600)
        executor(ids, labels)
except poptile.Error as error:
    (folder / f"{rank}.error").write_text(str(error))
torch.save(model.state_dict(), folder / f"{rank}.pt")
