import contextlib
import os
import pickle
import signal
import threading
import time

import poptile
import pytest
import torch
from poptile.testing import injectFault
from small_models import RunningTotal, on_device
from torch import nn
from torch.testing import assert_close


def test_each_error_has_a_context_stack_of_its_own(tmp_path):
    chip = tmp_path / "chip.toml"
    chip.write_text("tiles = 1\nbytes_per_tile = 1024\n")
    errors = []
    for name in "first", "second":
        options = poptile.Options().modelName(name).target(chip)
        with pytest.raises(poptile.Error) as caught:
            poptile.inferenceModel(nn.Linear(64, 64), options)(torch.ones(64))
        errors.append(caught.value)
    first, second = errors
    assert first.type == "poptorch_cpp_error"
    assert first.location.splitlines()[-1] == "the compile of first"
    assert second.location == first.location.replace("of first", "of second")
    assert "the compile of" not in first.message
    assert all(part in str(first) for part in (first.type, first.message, "the compile of first"))


def test_an_error_at_run_time_leaves_the_model_usable():
    module = nn.Embedding(4, 2)
    model = poptile.inferenceModel(module)
    with pytest.raises(poptile.Error) as caught:
        model(torch.tensor([4]))
    assert caught.value.type == "poplar_application_runtime_error"
    assert_close(model(torch.tensor([3])), module(torch.tensor([3])))


@pytest.mark.parametrize(
    ("fault", "kind", "type_name", "action"),
    [
        ("parity", poptile.RecoverableError, "poplar_recoverable_runtime_error", "IPU_RESET"),
        ("link", poptile.RecoverableError, "poplar_link_error", "LINK_RESET"),
        ("dead_tile", poptile.UnrecoverableError, "poplar_unrecoverable_runtime_error", None),
    ],
)
def test_the_model_runs_again_after_a_fault(fault, kind, type_name, action):
    model, expected, x = poptile.inferenceModel(RunningTotal()), RunningTotal(), torch.ones(2)
    for _ in range(2):
        assert_close(model(x), expected(x))
    injectFault(model, fault, step=1)
    for _ in range(2):
        with pytest.raises(kind) as caught:
            model(x)
    error = caught.value
    assert (error.type, getattr(error, "recovery_action", None)) == (type_name, action)
    twin = pickle.loads(pickle.dumps(error))
    assert (type(twin), vars(twin), str(twin)) == (kind, vars(error), str(error))
    with pytest.raises(poptile.Error, match="has had a fault"):
        model.copyWeightsToDevice()

    model.detachFromDevice()
    assert_close(model(x), expected(x))


def test_wrong_faults():
    model = on_device(lambda x: x + 1)
    with pytest.raises(poptile.Error, match="attached"):
        injectFault(model, "parity")
    model.compile(torch.ones(1))
    for arguments, message in [(("fire",), "parity, link"), (("link", 10**6), "step")]:
        with pytest.raises(poptile.Error, match=message):
            injectFault(model, *arguments)


@contextlib.contextmanager
def stopped_by_ctrl_c():
    """Gives a function that sends Ctrl-C a little later. The block must then end promptly."""
    sent = []

    def send():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    timer = threading.Timer(0.2, send)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield timer.start
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - sent[0] < 2


def test_ctrl_c_stops_a_compile(tmp_path):
    def forward(x):
        for _ in range(1500):
            x = nn.functional.scaled_dot_product_attention(x, x, x)
        press_soon()
        return x

    chip = tmp_path / "chip.toml"
    chip.write_text("tiles = 65536")
    model = on_device(forward, poptile.Options().target(chip).finestSplit())
    with stopped_by_ctrl_c() as press_soon:
        model.compile(torch.ones(2, 4, 60, 60))
    assert not model.isCompiled()


def test_ctrl_c_stops_a_loop_that_never_ends():
    model = on_device(lambda x: torch.while_loop(lambda h: h != 0, lambda h: (h - 1,), (x,))[0])
    model.compile(torch.tensor(0.5))
    with stopped_by_ctrl_c() as press_soon:
        press_soon()
        model(torch.tensor(0.5))
    assert model(torch.tensor(3.0)) == 0


def test_ctrl_c_stops_a_run():
    def forward(x, is_long):
        def long(x):
            return poptile.for_loop(20_000_000, lambda y: [y.tanh()], [x])[0]

        return poptile.cond(is_long, long, [x], lambda x: x + 1, [x])[0]

    model, x = on_device(forward), torch.ones(64)
    model.compile(x, torch.tensor(True))
    with stopped_by_ctrl_c() as press_soon:
        press_soon()
        model(x, torch.tensor(True))
    assert_close(model(x, torch.tensor(False)), x + 1)
