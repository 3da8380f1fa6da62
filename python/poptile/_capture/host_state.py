"""Notices when `forward` uses state of the host that no attribute holds.

That is random generators, other threads, clocks and the environment. A capture would see one
outcome of each, and the program would repeat it for ever. So their functions are wrapped while a
capture runs.
"""

from __future__ import annotations

import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from types import FrameType
from typing import Any

import numpy.random
import torch

from poptile._capture.functions import Origin, origin_of_file
from poptile._capture.shadows import replace
from poptile._capture.tracer import Tracer, active
from poptile._errors import Error

_DRAWS = (
    "draws a random number on the host, which the compiled program would repeat in every call; "
    "draw with PyTorch, as in torch.rand(()), or pass the draw as an argument"
)
_SEEDS = (
    "sets PyTorch's generator, but the device draws from its own, which a call cannot restart; "
    "seed before the call, or keep the numbers in a buffer"
)
_THREADS = (
    "works with another thread, whose ops cannot be captured; do that work on the thread that "
    "runs forward, or in a poptile.CPU block"
)
# These use such state for their own ends, which changes nothing that the model computes.
_UNRELATED = ("importlib", "logging", "tempfile", "warnings", "tqdm")
_START = threading.Thread.start.__code__
_CLOCKS = ("time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns")
_SEEDERS = ("manual_seed", "seed", "set_rng_state")

# It gets the tracer, the function's name, and the arguments of the call.
_Notice = Callable[[Tracer, str, tuple[Any, ...]], None]


@contextmanager
def noticed(tracer: Tracer) -> Iterator[None]:
    """Within it, the calls that would go wrong are refused."""
    with ExitStack() as cleanup:
        for owner, name, notice in _functions():
            call = partial(_call, tracer, f"{owner.__name__}.{name}", notice, getattr(owner, name))
            # A `partial` is not bound as a method, and `partialmethod` binds it.
            replace(owner, name, partialmethod(call) if isinstance(owner, type) else call, cleanup)
        yield
    if tracer.fakes.mode.has_other_threads:
        raise Error(f"forward {_THREADS}")
    if label := tracer.watch.drawn_generator():
        raise Error(f"with `{label}`, forward {_DRAWS}")
    # A variable may hold one of the functions itself, as after `from time import time`.
    held = tracer.watch.builtins
    if any(id(getattr(torch, name)) in held for name in _SEEDERS):
        raise Error(f"forward {_SEEDS}")
    if any(id(getattr(time, name)) in held for name in _CLOCKS):
        tracer.watch.reads_clock = True


def _functions() -> Iterator[tuple[Any, str, _Notice]]:
    for module in random, numpy.random:
        generator = getattr(module.random, "__self__", None)
        for name, value in list(vars(module).items()):
            if generator is not None and getattr(value, "__self__", None) is generator:
                yield module, name, partial(_refuse, _DRAWS)
    yield os, "urandom", partial(_refuse, _DRAWS)
    # A generator without a seed gets one from here, in NumPy too.
    yield random, "_urandom", partial(_refuse, _DRAWS)
    yield random.Random, "seed", _refuse_no_seed
    for name in _SEEDERS:
        yield torch, name, partial(_refuse, _SEEDS)
        yield torch.random, name, partial(_refuse, _SEEDS)
    yield threading.Thread, "start", _refuse_worker
    yield threading.Thread, "join", partial(_refuse, _THREADS)
    yield threading.Condition, "wait", partial(_refuse, _THREADS)
    yield ThreadPoolExecutor, "submit", partial(_refuse, _THREADS)
    yield type(os.environ), "__getitem__", _note_variable
    for name in _CLOCKS:
        yield time, name, _note_clock


def _call(
    tracer: Tracer, name: str, notice: _Notice, original: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if active() is tracer and _is_for_the_model(sys._getframe(1)):
        notice(tracer, name, (*args, *kwargs.values()))
    return original(*args, **kwargs)


def _is_for_the_model(frame: FrameType | None) -> bool:
    """Whether the model's code has made this call, directly or through the standard library."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        # Starting a thread waits only until that is alive.
        if module.partition(".")[0] in _UNRELATED or frame.f_code is _START:
            return False
        if (origin := origin_of_file(frame.f_code.co_filename)) is not Origin.PYTHON:
            # `fork_rng` puts the generator back on the model's behalf.
            return origin is not Origin.FRAMEWORK or frame.f_code.co_name == "fork_rng"
        frame = frame.f_back
    return False


def _refuse(why: str, tracer: Tracer, name: str, arguments: tuple[Any, ...]) -> None:
    raise tracer.refuse(f"{name} {why}")


def _refuse_no_seed(tracer: Tracer, name: str, arguments: tuple[Any, ...]) -> None:
    if [*arguments[1:], None][0] is None:
        raise tracer.refuse(f"a random.Random without a seed {_DRAWS}")


def _refuse_worker(tracer: Tracer, name: str, arguments: tuple[Any, ...]) -> None:
    # A daemon may be a library's monitor. Waiting for one is refused, and so are its ops.
    if not arguments[0].daemon:
        raise tracer.refuse(f"{name} {_THREADS}")


def _note_clock(tracer: Tracer, name: str, arguments: tuple[Any, ...]) -> None:
    tracer.watch.reads_clock = True


def _note_variable(tracer: Tracer, name: str, arguments: tuple[Any, ...]) -> None:
    variables, key = arguments
    tracer.watch.probe(f"os.environ[{key!r}]", partial(variables.get, key))
