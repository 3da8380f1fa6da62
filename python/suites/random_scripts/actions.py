"""What a script may do next. Each action gives what it has computed, if anything."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch import nn

from suites.random_scripts.model import WIDTH
from suites.random_scripts.runners import OPTIMIZERS, Runner

Action = Callable[[Runner], object]


def train(run: Runner) -> object:
    return run.call(True, run.batch(True))


def evaluate(run: Runner) -> object:
    return run.call(False, run.batch(False))


def save_and_load(run: Runner) -> object:
    is_training, is_trusted = run.random.random() < 0.7, run.random.random() < 0.5
    return run.call_a_saved_copy(is_training, is_trusted, run.batch(is_training))


def train_on_the_host(run: Runner) -> None:
    run.model(*run.batch(False)).backward()
    run.optimizer.step()
    run.model.zero_grad()


def step_the_scheduler(run: Runner) -> None:
    run.scheduler.step()


def change_a_setting(run: Runner) -> None:
    group = run.random.choice(run.optimizer.param_groups)
    key = run.random.choice([key for key in ("lr", "weight_decay", "momentum") if key in group])
    # PyTorch's RMSprop cannot take a momentum that it started without.
    values = [0.0, 0.02, 0.05] if key != "momentum" or "alpha" not in group else [0.3, 0.6]
    group[key] = run.random.choice(values)


def edit_a_weight(run: Runner) -> None:
    weight = run.random.choice([*run.model.parameters(), run.model.norm.running_var])
    assert weight is not None
    match run.random.randrange(4):
        case 0:
            weight.data.clamp_(-0.3, 0.3)
        case 1:
            weight.data = weight.data * 0.5
        case 2:
            weight.detach().numpy().flat[-1] = 0.25
        case _:
            with torch.no_grad():
                weight.mul_(0.9)


def edit_the_optimizers_state(run: Runner) -> None:
    states = [run.optimizer.state[p] for p in run.model.parameters() if p in run.optimizer.state]
    if run.random.random() < 0.4:
        run.optimizer.state.clear()
    for state in states[:2]:
        for value in (value for key, value in state.items() if key != "step"):
            value.mul_(0.5)


def keep_a_checkpoint(run: Runner) -> None:
    run.checkpoint = copy.deepcopy((run.model.state_dict(), run.optimizer.state_dict()))


def load_the_checkpoint(run: Runner) -> None:
    if run.checkpoint is not None:
        weights, state = copy.deepcopy(run.checkpoint)
        run.model.load_state_dict(weights)
        run.optimizer.load_state_dict(state)


def assign_new_tensors(run: Runner) -> None:
    run.model.load_state_dict(copy.deepcopy(run.model.state_dict()), assign=True)
    replace_the_optimizer(run)


def convert_and_back(run: Runner) -> None:
    run.model.double().float()


def freeze_or_thaw(run: Runner) -> None:
    # The norm's weight always trains, so that there is a gradient.
    part = run.random.choice([run.model.a, run.model.b, run.model.norm.bias])
    part.requires_grad_(run.random.random() < 0.4)


def swap_a_layer(run: Runner) -> None:
    layer = run.seeded(lambda: nn.Linear(WIDTH, WIDTH, bias=run.random.random() < 0.7))
    setattr(run.model, run.random.choice("ab"), layer)
    run.checkpoint = None
    if run.random.random() < 0.5:
        replace_the_optimizer(run)
    elif run.random.random() < 0.7:
        run.optimizer.add_param_group({"params": list(layer.parameters())})
        run.scheduler = run.make_scheduler()


def replace_the_optimizer(run: Runner) -> None:
    # One of the same algorithm takes over the state, so it must need the same kinds of it.
    others = [each for each in OPTIMIZERS if each not in OPTIMIZERS[2:4]]
    run.make_optimizer = run.random.choice([run.make_optimizer, *others])
    run.set_optimizer(run.make_optimizer(run.model.parameters()))
    run.scheduler, run.checkpoint = run.make_scheduler(), None
    run.scheduler.step()


def set_an_attribute(run: Runner) -> None:
    model, value = run.model, run.random.choice([0.5, 1.0, 1.5])
    match run.random.randrange(6):
        case 0:
            model.scale = value
        case 1:
            model.settings.shift = value
        case 2:
            model.settings.unread += 1
        case 3:
            model.mask = torch.full((WIDTH,), value)
        case 4:
            model.mask[0] = value
        case _:
            model.memory = torch.zeros(WIDTH)


def switch_a_mode(run: Runner) -> None:
    model = run.model
    run.random.choice([model, model, model.norm, model.halve]).train(run.random.random() < 0.5)


def take_aliases(run: Runner) -> None:
    run.aliases = [run.model.state_dict(), run.model.memory, run.optimizer.state_dict()["state"]]


def tell_an_executor(run: Runner) -> None:
    methods = ["detachFromDevice", "destroy", "copyWeightsToHost", "copyWeightsToDevice"]
    run.tell(run.random.random() < 0.6, run.random.choice(methods))


CALLS: list[Action] = [train, train, train, evaluate, evaluate, save_and_load]
CHANGES: list[Action] = [
    *[step_the_scheduler, edit_a_weight, set_an_attribute, switch_a_mode, tell_an_executor] * 2,
    train_on_the_host,
    change_a_setting,
    edit_the_optimizers_state,
    keep_a_checkpoint,
    load_the_checkpoint,
    assign_new_tensors,
    convert_and_back,
    freeze_or_thaw,
    swap_a_layer,
    replace_the_optimizer,
    take_aliases,
]
