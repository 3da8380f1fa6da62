"""Keeps the automatic loss scale in the optimizer's state, which outlives chips and programs."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from poptile import _native
from poptile._errors import Error
from poptile._tensors import from_native, to_native
from poptile._training_plan import TrainingPlan

_WEIGHT = "poptile.loss_scale"
# Its value is Python's floats, which `load_state_dict` does not round to the parameter's dtype.
_KEY = "loss_scale"


@contextmanager
def kept_in(plan: TrainingPlan | None, session: _native.Session) -> Iterator[None]:
    """Gives the device the optimizer's scale before a call, and takes the new one after it."""
    if plan is None:
        yield
        return
    states = plan.optimizer.state
    holders = [state for state in states.values() if _KEY in state]
    if holders and (saved := holders[0][_KEY]) != _read(session):
        value = torch.tensor(saved, dtype=torch.float64, device="cpu")
        if value.shape != (2,) or not (value.isfinite().all() and value[0] > 0):
            raise Error(f"`{_KEY}` must be a positive scale and a count of steps, but is {saved!r}")
        session.set_weights({_WEIGHT: to_native(value)})
    yield
    for state in holders:
        del state[_KEY]
    states[next(iter(plan.parameters.values()))][_KEY] = _read(session)


def values_in(optimizer: Optimizer, weights: Collection[str]) -> dict[str, Tensor]:
    """The optimizer's scale as a weight, if it has one and that is among `weights`."""
    scales = [state[_KEY] for state in optimizer.state.values() if _KEY in state]
    if not scales or _WEIGHT not in weights:
        return {}
    return {_WEIGHT: torch.tensor(scales[0], dtype=torch.float64, device="cpu")}


def _read(session: _native.Session) -> list[float]:
    return from_native(session.weight(_WEIGHT)).tolist()
