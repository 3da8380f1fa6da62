"""Executors in processes that `multiprocessing` forks."""

import multiprocessing

import poptile
import torch
from torch import nn


def test_a_forked_child_compiles_and_runs_and_can_use_its_parents_executor():
    # Large enough for the simulator to use its threads.
    model, x = nn.Linear(512, 512), torch.randn(64, 512)
    inherited = poptile.inferenceModel(model)
    expected = inherited(x)
    torch.testing.assert_close(expected, model(x))

    def child():
        # PyTorch's own threads do not survive a fork, so it must not compare the results.
        for executor in (inherited, poptile.inferenceModel(model)):
            assert executor(x).tolist() == expected.tolist()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(timeout=120)
    process.kill()
    assert process.exitcode == 0
