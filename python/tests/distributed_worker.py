"""One process of test_distributed.py. It takes a folder for its results, and what befalls it."""

import os
import sys
import time
from pathlib import Path

import poptile
import torch
import torch.distributed as dist
from spread_models import LanguageModel, batches, options, sgd, with_blocks

folder, fate = Path(sys.argv[1]), sys.argv[2]
made = options(5).replicationFactor(2)
rank = made.Distributed.processId
made.Distributed.setTimeout(8 if fate in ("dies", "hangs") else 60)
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
        if (step, fate) in [(2, "regroups"), (4, "regroups")]:
            dist.destroy_process_group()
            store = dist.FileStore(str(folder / f"store{step}"), 2)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        executor(ids, labels)
except poptile.Error as error:
    (folder / f"{rank}.error").write_text(str(error))
torch.save(model.state_dict(), folder / f"{rank}.pt")
