"""Signals and other threads, in the middle of a call or a compile."""

import copy
import queue
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import poptile
import pytest
import torch
from capturing import Call
from poptile import Options
from torch import nn
from torch.testing import assert_close
from trained_models import Regression, Twins, adam, batch, step_on_cpu

X = torch.linspace(-1, 1, 8).view(2, 4)


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(number, previous)


WAITS = queue.SimpleQueue()


class Waiting(Regression):
    """A call lasts until the next function in `WAITS` has returned."""

    def forward(self, x, target):
        return super().forward(poptile.CPU(self.pause, "pause")(x), target)

    def pause(self, x):
        if not WAITS.empty():
            WAITS.get()()
        return x.clone()


def test_a_signal_handler_checkpoints_during_a_call(tmp_path):
    twins, path, has_saved, seen = (
        Twins(adam, module=Waiting()),
        tmp_path / "t",
        threading.Event(),
        [],
    )
    twins.check(1)
    before = copy.deepcopy((twins.expected, twins.reference))

    def checkpoint():
        try:
            seen.append(copy.deepcopy(twins.module.state_dict()))
            twins.model.save(path)
            assert twins.model.report()["cycles"] and twins.model.rng_state
            with pytest.raises(poptile.Error, match="in the middle of a call"):
                twins.model(*batch())
        finally:
            has_saved.set()

    def wait():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        assert has_saved.wait(60)

    WAITS.put(wait)
    with handling(signal.SIGTERM, checkpoint):
        twins.check(1)
    assert_close(seen, [before[0].state_dict()])
    loaded, data = poptile.load(path, trusted=True), batch()
    assert_close(loaded(*data), step_on_cpu(*before, data))
    assert_close(loaded.state_dict(), before[0].state_dict())


def test_a_signal_handler_checkpoints_during_a_capture(tmp_path):
    def forward(self, x):
        self.total = self.total + self.layer(x).sum()
        signal.raise_signal(signal.SIGTERM)
        return self.total

    module = Call(forward, {"total": torch.zeros(())}, layer=nn.Linear(4, 4))
    expected = copy.deepcopy(module.state_dict())
    with handling(signal.SIGTERM, lambda: torch.save(module.state_dict(), tmp_path / "saved")):
        assert_close(poptile.inferenceModel(module)(X), module.layer(X).sum())
    assert_close(torch.load(tmp_path / "saved"), expected)


def test_ctrl_c_at_any_moment_leaves_whole_steps():
    def interrupt():
        if is_armed:
            raise KeyboardInterrupt

    def state(module, optimizer):
        return module.state_dict(), optimizer.state_dict()["state"]

    twins, data, choose = (
        Twins(adam, module=Regression(nn.BatchNorm1d(6))),
        batch(),
        random.Random(0),
    )
    # An unbroken run on the device has the very bits that the broken one must have.
    steady = poptile.trainingModel(twins.expected, optimizer=twins.reference)
    twins.model(*data), steady(*data)
    interrupted = 0
    with handling(signal.SIGALRM, interrupt):
        for _ in range(300):
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, choose.uniform(1e-5, 2e-3))
                while True:
                    twins.model(*data), twins.module.state_dict()
            except KeyboardInterrupt:
                is_armed = False
                interrupted += 1
            while (
                twins.expected.middle.num_batches_tracked < twins.module.middle.num_batches_tracked
            ):
                steady(*data)
            ours, theirs = state(twins.module, twins.optimizer), state(steady, twins.reference)
            assert_close(ours, theirs, rtol=0, atol=0)
    assert interrupted == 300


def test_threads_compile_executors_of_one_module_while_another_reads_it():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LSTM(4, 4)).eval()
    expected, result, is_done = copy.deepcopy(module.state_dict()), module(X), threading.Event()

    def read():
        while not is_done.wait(0.001):
            assert_close(module.state_dict(), expected)
            assert_close(module(X), result)

    with ThreadPoolExecutor(4) as pool:
        reader = pool.submit(read)
        try:
            found = list(pool.map(lambda _: poptile.inferenceModel(module)(X), range(6)))
        finally:
            is_done.set()
        reader.result()
    assert_close(found, [result] * 6)


def test_another_thread_neither_sees_nor_loses_anything_during_a_capture():
    has_begun, has_looked = threading.Lock(), threading.Lock()

    def forward(self, x):
        self.total, self.last = self.total + x.sum(), x * self.scale
        if has_begun.locked():
            has_begun.release(), has_looked.acquire()
        return self.last

    def look():
        with has_begun:
            pass
        results.append((module.total.item(), module.last))
        module.scale, module.epoch = 3.0, 1
        has_looked.release()

    module, results = Call(forward, {"total": torch.zeros(())}, last=None, scale=2.0), []
    has_begun.acquire(), has_looked.acquire()
    (thread := threading.Thread(target=look)).start()
    (model := poptile.inferenceModel(module)).compile(X)
    thread.join()
    assert results == [(0, None)] and module.epoch == 1
    assert_close(model(X), X * 3)


def test_an_interrupted_call_keeps_its_whole_batches():
    def forward(self, table, index):
        self.count, self.total = self.count + 1, self.total + table[index].sum()
        return self.total

    module = Call(forward, {"count": torch.zeros(())}, total=torch.zeros(()))
    model = poptile.inferenceModel(module, Options().deviceIterations(3))
    with pytest.raises(poptile.Error, match="range"):
        model(torch.ones(3), torch.tensor([0, 0, 5]))
    assert (module.count, module.total) == (2, 2)
