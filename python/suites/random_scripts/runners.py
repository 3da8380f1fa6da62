"""The two ways to run a script's calls. All else in a script is the same code for both."""

from __future__ import annotations

import abc
import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import poptile
import torch
from torch import Tensor
from torch.optim import Optimizer

from suites.random_scripts.model import WIDTH, Model

Batch = tuple[Tensor, Tensor]
_ROWS = 8

# A large `eps` keeps a gradient that is all rounding error from becoming a whole step.
OPTIMIZERS: list[Callable[..., Optimizer]] = [
    partial(torch.optim.SGD, lr=0.05),
    partial(torch.optim.SGD, lr=0.05, momentum=0.9, dampening=0.3, weight_decay=0.01),
    partial(torch.optim.Adam, lr=0.01, eps=1e-2, amsgrad=True),
    partial(torch.optim.AdamW, lr=0.01, eps=1e-2),
    partial(torch.optim.RMSprop, lr=0.01, eps=1e-2, momentum=0.5),
]


class Runner(abc.ABC):
    """A module with its optimizer, and the generator that chooses what happens to them."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.model = self.seeded(partial(Model, self.random.random() < 0.5))
        self.model.train(self.random.random() < 0.8)
        self.iterations, self.accumulation = self.random.choice([(1, 1), (1, 1), (2, 1), (1, 2)])
        self.make_optimizer = self.random.choice(OPTIMIZERS)
        self.optimizer = self.make_optimizer(self.model.parameters())
        self.scheduler = self.make_scheduler()
        self.checkpoint: Any = None
        self.aliases: list[Any] = []

    def seeded(self, make: Callable[[], Any]) -> Any:
        torch.manual_seed(self.random.getrandbits(32))
        return make()

    def make_scheduler(self) -> torch.optim.lr_scheduler.LRScheduler:
        """It warms up from a rate of 0."""
        return torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: min(step / 2, 1))

    def batch(self, is_training: bool) -> Batch:
        rows = _ROWS * (self.iterations * self.accumulation if is_training else 1)
        x, target = self.seeded(lambda: torch.randn(2, rows, WIDTH))
        return x.clone(), target.clone()

    def state(self) -> dict[str, Any]:
        """All that a script can see."""
        model, states = self.model, self.optimizer.state
        return {
            "weights": model.state_dict(),
            "attributes": [model.memory, model.last],
            "modes": [module.training for module in model.modules()],
            "optimizer": {n: states[p] for n, p in model.named_parameters() if states.get(p)},
            "aliases": self.aliases,
        }

    @abc.abstractmethod
    def call(self, is_training: bool, batch: Batch) -> Tensor:
        """A training step or an evaluation."""

    @abc.abstractmethod
    def call_a_saved_copy(self, is_training: bool, is_trusted: bool, batch: Batch) -> list[Any]:
        """The results of two calls of a copy, and its weights after them."""

    @abc.abstractmethod
    def set_optimizer(self, optimizer: Optimizer) -> None: ...

    @abc.abstractmethod
    def tell(self, is_training: bool, method: str) -> None:
        """Calls a method of an executor that changes no result."""


class OnDevice(Runner):
    def __init__(self, seed: int, folder: Path) -> None:
        super().__init__(seed)
        options = poptile.Options().deviceIterations(self.iterations)
        options.Training.gradientAccumulation(self.accumulation)
        self._path = folder / "saved.ptile"
        self._executors = {
            True: poptile.trainingModel(self.model, options, self.optimizer),
            False: poptile.inferenceModel(self.model),
        }

    def call(self, is_training: bool, batch: Batch) -> Tensor:
        result: Tensor = self._executors[is_training](*batch)
        return result

    def call_a_saved_copy(self, is_training: bool, is_trusted: bool, batch: Batch) -> list[Any]:
        executor = self._executors[is_training]
        if not executor.isCompiled():
            executor.compile(*batch)
        executor.save(self._path)
        loaded = poptile.load(self._path, trusted=is_trusted)
        return [loaded(*batch), loaded(*batch), loaded.state_dict()]

    def set_optimizer(self, optimizer: Optimizer) -> None:
        self._executors[True].setOptimizer(optimizer)
        self.optimizer = optimizer

    def tell(self, is_training: bool, method: str) -> None:
        if (executor := self._executors[is_training]).isAttachedToDevice():
            getattr(executor, method)()


class Eager(Runner):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        # For training and for evaluation: the modes that its last call had.
        self._modes = {kind: self._present_modes() for kind in (True, False)}

    def call(self, is_training: bool, batch: Batch) -> Tensor:
        with self._in_modes_for(is_training):
            return self._call(self.model, self.optimizer, is_training, batch)

    def call_a_saved_copy(self, is_training: bool, is_trusted: bool, batch: Batch) -> list[Any]:
        with self._in_modes_for(is_training):
            model, optimizer = copy.deepcopy((self.model, self.optimizer))
        results = [self._call(model, optimizer, is_training, batch) for _ in range(2)]
        return [*results, model.state_dict()]

    def set_optimizer(self, optimizer: Optimizer) -> None:
        # A new optimizer of the same algorithm takes over the state.
        if _algorithm(optimizer) is _algorithm(self.optimizer):
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                if self.optimizer.state.get(parameter) and not optimizer.state.get(parameter):
                    optimizer.state[parameter] = dict(self.optimizer.state[parameter])
        self.optimizer = optimizer

    def tell(self, is_training: bool, method: str) -> None:
        pass

    def _call(self, model: Model, optimizer: Optimizer, is_training: bool, batch: Batch) -> Tensor:
        if not is_training:
            with torch.no_grad():
                return torch.as_tensor(model(*batch))
        parts = zip(*(x.split(_ROWS) for x in batch), strict=True)
        for _ in range(self.iterations):
            for _ in range(self.accumulation):
                loss: Tensor = model(*next(parts))
                (loss / self.accumulation).backward()
            optimizer.step()
            model.zero_grad()
        return loss.detach()

    def _present_modes(self) -> dict[torch.nn.Module, bool]:
        return {module: module.training for module in self.model.modules()}

    @contextmanager
    def _in_modes_for(self, is_training: bool) -> Iterator[None]:
        """A switch of the whole module to the other kind of call leaves this kind as it was."""
        present, last = self._present_modes(), self._modes[is_training]
        is_switched = last[self.model] == is_training != self.model.training
        modes = {it: last.get(it, is_training) for it in present} if is_switched else present
        self._modes[is_training] = modes
        for module, mode in modes.items():
            module.training = mode
        yield
        for module, mode in present.items():
            module.training = mode


def _algorithm(optimizer: Optimizer) -> type:
    return torch.optim.Adam if isinstance(optimizer, torch.optim.AdamW) else type(optimizer)
