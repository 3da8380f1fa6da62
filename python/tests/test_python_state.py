"""What `forward` does beside computing its result is followed or refused."""

import copy
import itertools
import queue
import random
import secrets
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from random import uniform

import numpy as np
import onnxruntime
import poptile
import pytest
import torch
import torch.nn.functional as F
from capturing import Call, check, line_of, refusal
from poptile import Options
from small_models import on_device
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from trained_models import Twins

XS = torch.linspace(-1, 1, 16).view(4, 1, 4)


class Box:
    def __init__(self, item=None):
        self.item = item


def accumulate(self, x):
    self.h = x if self.h is None else self.h + x
    return self.h * 2


def count(self, x):
    self.n += 1
    return x * self.n


def keep_the_last(self, x):
    self.h = x.sum()
    return x + 1


def add_in_place(self, x):
    return self.t.add_(x) * 2


def replace(self, x):
    self.t = self.t * 0.5 + x
    return self.t.sum()


def recur(self, x):
    a, b = self.pair
    self.pair = b + x, a * 2
    return a - b


def shift(self, x):
    self.u, self.t = self.t, self.u + x
    return self.u


def log(self, x):
    self.history.append({"mean": x.mean(), "step": len(self.history)})
    return x * len(self.history)


def in_an_object(self, x):
    self.box.item = x + (0 if self.box.item is None else self.box.item)
    self.h = types.SimpleNamespace(doubled=self.box.item * 2)
    return self.box.item


def grow(self, x):
    self.t = torch.cat([self.t, x])
    return self.t.sum(0)


def cache(self, x):
    if self.h is None:
        self.h = torch.arange(4.0)
    return x * self.h


def come_and_go(self, x):
    if hasattr(self, "extra"):
        x = x + self.extra
        del self.extra
    else:
        self.extra = x * 2
    return x


def past_setattr(self, x):
    vars(self)["n"] += 1
    object.__setattr__(self, "h", x * self.n)
    return self.h + 1


def keep_a_view(self, x):
    if self.h is None:
        self.h = self.t[0, 1:]
    else:
        self.t = self.t + 1
    return x[0, 1:] + self.h


def take_the_next(self, x):
    return x * next(self.counter)


def count_in_an_array(self, x):
    self.array += 1
    return x * torch.tensor(self.array)


FORWARDS = [
    *[accumulate, count, keep_the_last, add_in_place, replace, recur, shift, log, in_an_object],
    *[grow, cache, come_and_go, past_setattr, keep_a_view, take_the_next, count_in_an_array],
]


def stateful(forward):
    t, u = torch.ones(1, 4), torch.zeros(1, 4)
    pair, array = (t * 2, t * 3), np.zeros(4, np.float32)
    attributes = {"box": Box(), "history": [], "counter": itertools.count(1), "array": array}
    return Call(forward, h=None, n=0, t=t, u=u, pair=pair, layer=nn.Linear(4, 4), **attributes)


def state_of(module):
    h = vars(module.h) if isinstance(module.h, types.SimpleNamespace) else module.h
    names = "n", "t", "u", "pair", "history", "array", "extra"
    state = [h, module.box.item, *(getattr(module, name, None) for name in names)]
    return tree_map_only(torch.Tensor, torch.Tensor.detach, state)


@pytest.mark.parametrize("forward", FORWARDS)
def test_state_is_kept_as_in_pytorch(forward):
    module, expected = stateful(forward), stateful(forward)
    model = poptile.inferenceModel(module)
    firsts = module.t, expected.t
    for x in XS:
        assert_close(model(x), expected(x))
        assert_close(state_of(module), state_of(expected))
    assert_close(*firsts)


@pytest.mark.parametrize(
    ("forward", "captures"),
    [(accumulate, 2), (keep_the_last, 1), (add_in_place, 1), (replace, 1), (recur, 1), (cache, 2)],
)
def test_tensors_that_keep_their_type_need_no_more_captures(forward, captures, caplog):
    poptile.setLogLevel("INFO")
    model = poptile.inferenceModel(stateful(forward))
    for x in XS:
        model(x.clone())
    assert caplog.text.count("Capturing") == captures - 1


def test_a_counter_that_the_graph_does_not_use_is_named_and_compiles_once(warnings_logged):
    def forward(self, x):
        self.n += 1
        return x + 1

    module, compiles = stateful(forward), []
    model = poptile.inferenceModel(module)
    with poptile.registerPreCompileHook(lambda: compiles.append(1)):
        assert_close([model(x) for x in XS], list(XS + 1))
    assert (module.n, compiles) == (4, [1])
    assert "`n` keeps changing" in warnings_logged()[0]


@pytest.mark.parametrize("forward", [keep_the_last, add_in_place, replace, recur, shift])
def test_tensors_go_from_one_device_iteration_to_the_next(forward):
    module, expected = stateful(forward), stateful(forward)
    options = Options().deviceIterations(4).outputMode(poptile.OutputMode.Final)
    model = poptile.inferenceModel(module, options)
    for _ in range(2):
        assert_close(model(XS.flatten(0, 1)), [expected(x) for x in XS][-1])
        assert_close(state_of(module), state_of(expected))


@pytest.mark.parametrize(
    ("forward", "name"),
    [(accumulate, "h"), (count, "n"), (log, "history"), (grow, "t"), (take_the_next, "counter")],
)
def test_other_state_is_refused_with_device_iterations(forward, name):
    model = poptile.inferenceModel(stateful(forward), Options().deviceIterations(4))
    with pytest.raises(poptile.Error, match=f"reads and changes `{name}`"):
        model(XS.flatten(0, 1))


def test_a_first_call_may_set_something_up_for_all_iterations(tmp_path):
    def forward(self, x):
        if self.box.item is None:
            self.box.item = 3.0
        return x * self.box.item

    model = poptile.inferenceModel(module := stateful(forward), Options().deviceIterations(4))
    model.compileAndExport(tmp_path / "saved", XS, export_model=False)
    assert module.box.item is None
    assert_close([model(XS), model(XS), poptile.load(tmp_path / "saved")(XS)], [XS * 3] * 3)
    assert module.box.item == 3


def test_state_in_a_loops_body_is_refused():
    def forward(self, x):
        return poptile.for_loop(3, lambda x: count(self, x), [x])

    assert "`n` is changed in a loop" in refusal(stateful(forward), XS[0])


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize(("inner", "name"), [(count, "n"), (replace, "t")])
def test_state_under_a_checkpoint_is_refused(inner, name, is_reentrant):
    def forward(self, x):
        y = checkpoint(inner, self, self.layer(x), use_reentrant=is_reentrant)
        return poptile.identity_loss(y, "sum")

    with pytest.raises(poptile.Error, match=f"`{name}` is changed under torch.utils.checkpoint"):
        poptile.trainingModel(stateful(forward))(XS[0])


def test_a_training_model_keeps_its_loss_and_its_hidden_state():
    def forward(self, x):
        y = self.layer(x + self.t)
        self.t, self.h = y.detach(), F.mse_loss(y, x)
        self.layer.eval()
        return self.h

    twins = Twins(module=stateful(forward))
    for x in XS:
        twins.step([x])
        assert_close(state_of(twins.module), state_of(twins.expected))
    twins.check()
    assert twins.module.training and not twins.module.layer.training


def test_a_parameter_that_forward_freezes_stays_frozen():
    def forward(self, x):
        self.layer.bias.requires_grad_(False)
        return F.mse_loss(self.layer(x), x)

    twins, module = Twins(module=stateful(forward)), stateful(forward)
    for x in XS:
        twins.step([x])
    poptile.inferenceModel(module)(XS[0])
    assert not twins.module.layer.bias.requires_grad and not module.layer.bias.requires_grad


def test_an_export_leaves_out_what_is_only_kept_and_refuses_other_state(tmp_path):
    (model := poptile.inferenceModel(stateful(keep_the_last)))(XS[0])
    model.exportONNX(path := tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(path)
    found = session.run(None, {session.get_inputs()[0].name: XS[0].numpy()})
    assert_close(found, [XS[0].numpy() + 1])
    (model := poptile.inferenceModel(stateful(count)))(XS[0])
    with pytest.raises(poptile.Error, match="reads and changes `n`"):
        model.exportONNX(path)


def test_a_hook_collects_activations():
    module, seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), {}
    module[0].register_forward_hook(lambda _, inputs, y: seen.update(first=y))
    model = poptile.inferenceModel(module)
    for x in XS:
        model(x)
        assert_close(seen["first"], F.linear(x, module[0].weight, module[0].bias))


def test_a_hook_appends_to_a_list_without_more_captures(monkeypatch):
    module, seen, notes = nn.Tanh(), [], []
    module.register_forward_hook(lambda _, inputs, y: notes.append("called"))
    poptile.inferenceModel(module, Options().deviceIterations(4))(XS)
    assert notes == ["called"] * 4
    module.register_forward_hook(lambda _, inputs, y: seen.append(y * 2))
    with pytest.raises(poptile.Error, match="appends tensors to `seen`"):
        poptile.inferenceModel(module, Options().deviceIterations(4))(XS)
    (model := poptile.inferenceModel(module)).compile(XS[0])
    monkeypatch.setattr("poptile._programs.captured", lambda *_: pytest.fail("it captures"))
    assert_close([model(x) * 2 for x in XS], seen)


CALLS = 0


def test_globals_and_closures_are_changed():
    total, running = 0, torch.zeros(1, 4)

    def forward(x):
        global CALLS
        nonlocal total
        CALLS, total = CALLS + 1, total + x
        return running.add_(x) * CALLS

    model, first = on_device(forward), CALLS
    results = [model(x) for x in XS]
    assert_close([CALLS - first, total, running], [4, XS.sum(0), XS.sum(0)])
    assert_close(results, [sums * (first + n) for n, sums in enumerate(XS.cumsum(0), 1)])


def test_the_callers_containers_are_changed():
    def forward(state, seen):
        state["h"] = state["h"] * 2 + state.pop("bias", 0)
        seen[0] = state["h"].sum()
        return state["h"] + 1

    model = on_device(forward)
    ours = {"h": XS[0], "bias": XS[1]}, [None]
    theirs = copy.deepcopy(ours)
    for _ in range(3):
        assert_close((model(*ours), ours), (forward(*theirs), theirs))


def test_an_object_among_the_arguments_is_changed():
    def forward(x, box):
        box.item += 1
        return x * box.item

    model = on_device(forward)
    for box in Box(1), Box(1):
        assert_close((model(XS[0], box), box.item), (XS[0] * 2, 2))


def write_then_block(self, x):
    self.t.add_(1)
    return poptile.CPU(lambda x: x * self.t, "block")(x)


def assign_then_block(self, x):
    self.n = 3
    return poptile.CPU(lambda x: x * self.n, "block")(x)


def block_then_write(self, x):
    return poptile.CPU(lambda x: x * self.t, "block")(x) + self.t.add_(1)


def block_writes(self, x):
    return poptile.CPU(lambda x: x * self.t.add_(1), "block")(x) + self.t


@pytest.mark.parametrize(
    ("forward", "iterations", "words"),
    [
        (write_then_block, 1, "reads `t`, which the device changes"),
        (assign_then_block, 1, "reads `n`, which the device changes"),
        (block_then_write, 2, "reads `t`, which the device changes"),
        (block_writes, 1, "writes to `t`, which the device uses too"),
    ],
)
def test_a_cpu_block_and_the_device_cannot_see_each_others_changes(forward, iterations, words):
    model = poptile.inferenceModel(stateful(forward), Options().deviceIterations(iterations))
    with pytest.raises(poptile.Error, match=words):
        model(XS[:iterations, 0])


def test_a_cpu_block_sees_the_changes_of_earlier_calls():
    model, expected = poptile.inferenceModel(stateful(block_then_write)), stateful(block_then_write)
    assert_close([model(x) for x in XS], [expected(x) for x in XS])


def test_a_clock_is_read_in_each_call():
    model = on_device(lambda x: x + time.perf_counter())
    for _ in range(2):
        before = time.perf_counter()
        assert before <= model(torch.zeros((), dtype=torch.float64)) <= time.perf_counter()


DRAWS = [
    lambda x: x * random.random(),
    lambda x: x * random.Random().random(),
    lambda x: x * secrets.randbelow(5),
    lambda x: x * np.random.rand(),
    lambda x: x[:, np.random.permutation(4)],
    lambda x: x * np.random.default_rng().normal(),
]


@pytest.mark.parametrize("forward", DRAWS)
def test_a_draw_on_the_host_is_refused(forward):
    text = refusal(forward, XS[0])
    assert "draws a random number on the host" in text and line_of(forward) in text


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (lambda self, x: x * uniform(0, 1), "uniform"),
        (lambda self, x: x * self.python.random(), "python"),
        (lambda self, x: x * self.numpy.normal(), "numpy"),
        (lambda self, x: x * self.box.item.rand(), "box.item"),
    ],
)
def test_a_draw_from_a_generator_that_the_model_holds_is_refused(forward, name):
    generators = {"python": random.Random(0), "numpy": np.random.default_rng(0)}
    module = Call(forward, box=Box(np.random.RandomState(0)), **generators)
    assert f"with `{name}`, forward draws a random number" in refusal(module, XS[0])


def test_a_generator_that_forward_seeds_gives_a_constant():
    check(lambda x: x * random.Random(1).random() * np.random.default_rng(1).normal(), XS[0])


def test_draws_on_other_threads_are_not_the_models():
    has_begun, has_drawn = threading.Lock(), threading.Lock()

    def draw():
        with has_begun:
            random.random(), np.random.rand()
            has_drawn.release()

    def forward(x):
        has_begun.release(), has_drawn.acquire()
        return x + 1

    has_begun.acquire(), has_drawn.acquire()
    threading.Thread(target=draw).start()
    assert_close(on_device(forward)(XS[0]), XS[0] + 1)


def test_seeding_within_forward_is_refused():
    def forward(x):
        torch.manual_seed(0)
        return x + torch.rand(4)

    text = refusal(forward, XS[0])
    assert "seed before the call" in text and line_of(forward, 1) in text


def on_a_thread(self, x, daemon=False):
    y = x + 1
    thread = threading.Thread(target=lambda: (y.mul_(10), self.t.add_(1)), daemon=daemon)
    thread.start()
    thread.join()
    return y


def in_a_pool(self, x):
    with ThreadPoolExecutor(1) as pool:
        return x + pool.submit(lambda: self.t * 2).result()


def by_a_waiting_worker(self, x):
    self.jobs.put(y := x + 1)
    self.done.get()
    return y


@pytest.mark.parametrize(
    "forward", [on_a_thread, lambda m, x: on_a_thread(m, x, True), in_a_pool, by_a_waiting_worker]
)
def test_work_on_another_thread_is_refused(forward):
    jobs, done = queue.SimpleQueue(), queue.SimpleQueue()
    worker = threading.Thread(target=lambda: done.put(jobs.get().mul_(10)))
    worker.start()
    module = Call(forward, t=torch.ones(4), jobs=jobs, done=done)
    assert "another thread" in refusal(module, XS[0])
    jobs.put(torch.ones(1))
    worker.join()


@pytest.mark.parametrize("size", [4, 40])
def test_an_array_that_is_refilled_within_forward_is_refused(size):
    def forward(x):
        array = np.zeros(size, np.float32)
        tensor = torch.from_numpy(array)
        array[:] = 1
        return x + tensor

    text = refusal(forward, torch.ones(size))
    assert "has been written to" in text and line_of(forward, 4) in text


def test_a_write_that_an_array_would_show_is_refused():
    def forward(x):
        array = np.zeros(4, np.float32)
        torch.from_numpy(array).add_(1)
        return x * float(array[0])

    assert "shares memory with a NumPy array" in refusal(forward, XS[0])
    check(lambda x: torch.from_numpy(np.ones((1, 4), np.float32)).add_(x), *XS[:2])


def test_an_array_that_is_refilled_between_calls_is_followed():
    array = np.zeros(4, np.float32)
    module = Call(lambda m, x: x * m.t + torch.from_numpy(array), t=torch.from_numpy(array))
    model = poptile.inferenceModel(module)
    for value in 1, 2:
        array[:] = value
        assert_close(model(XS[0]), module(XS[0]))
