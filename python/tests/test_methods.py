"""Methods of the module that are called through its executor."""

import threading

import poptile
import pytest
import torch
from torch import nn
from torch.testing import assert_close


class Marked(nn.Linear):
    """It adds 1 on the device, so a result shows where it has run."""

    def forward(self, x):
        return super().forward(x) + poptile.isRunningOnIpu()


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Marked(4, 2), Marked(2, 4)
        self.calls = 0

    def forward(self, x):
        return self.decoder(self.encoder(x)).sum()

    def encode(self, rows):
        self.calls += 1
        return self.encoder(torch.tensor(rows)).tolist()

    def score(self, x):
        return self.forward(x) - self(x), self(x)

    def codes(self, batches):
        for x in batches:
            yield self.encoder(x)

    def on_another_thread(self, x):
        found = []
        thread = threading.Thread(target=lambda: found.append(self.encoder(x)))
        thread.start()
        thread.join()
        return found[0]


def test_calls_of_the_module_and_its_parts_run_on_the_device(warnings_logged):
    model, x = Autoencoder(), torch.randn(3, 4)
    executor = poptile.inferenceModel(model)
    for rows in x, x[:2]:
        assert_close(torch.tensor(executor.encode(rows.tolist())), model.encoder(rows) + 1)
    assert model.calls == 2 and executor.report()["layers"][0]["scope"] in ("", "encoder")
    expected = (model.decoder(model.encoder(x) + 1) + 1).sum()
    assert_close(executor.score(x), (torch.zeros(()), expected))
    assert_close((executor(x), executor.forward(x)), (expected, expected))
    assert not warnings_logged()


def test_a_generator_is_followed_but_not_the_code_between_its_items():
    model, x = Autoencoder(), torch.randn(2, 3, 4)
    for batch, code in zip(x, poptile.inferenceModel(model).codes(x), strict=True):
        assert_close(code, model.encoder(batch) + 1)


def test_other_threads_and_later_calls_use_the_host():
    model, x = Autoencoder(), torch.randn(3, 4)
    assert_close(poptile.inferenceModel(model).on_another_thread(x), model.encoder(x))
    assert "__getattribute__" not in vars(nn.Module)


def test_a_method_neither_trains_nor_gives_a_partial_gradient():
    model, x = Autoencoder(), torch.randn(3, 4)
    executor, before = poptile.trainingModel(model), model.encoder.weight.clone()
    _, score = executor.score(x)
    assert model.encoder.weight.equal(before)
    with pytest.raises(poptile.Error, match="gives it no gradient"):
        (score + model.encoder.weight.sum()).backward()


class Embedder(nn.Linear):
    def centred(self, x):
        return self(x - x.mean(0))

    def mapped(self, x):
        return torch.vmap(self)(x)


def test_a_methods_call_is_one_batch_whatever_the_options():
    model, x = Embedder(4, 4), torch.randn(5, 4)
    options = poptile.Options().deviceIterations(2).outputMode(poptile.OutputMode.Final)
    executor = poptile.inferenceModel(model, options)
    assert_close(executor.centred(x), model.centred(x))
    with pytest.raises(poptile.Error, match=r"torch\.vmap"):
        executor.mapped(x)
