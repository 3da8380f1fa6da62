"""From the instruction that reads a value, out through the frames that wait for it."""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from poptile._capture.lookahead.expressions import CALLS, Activation, compares_to_bool
from poptile._capture.lookahead.handlers import may_catch
from poptile._capture.lookahead.paths import Raised, UnsureError, outcomes
from poptile._capture.lookahead.values import Result, Tested, Value, is_object

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
# Python itself catches these, in `hasattr` and at the end of a loop.
_SIGNALS = (AttributeError, StopIteration)


class Read(NamedTuple):
    """How Python gets a `bool` from the tiles."""

    frames: Sequence[FrameType]
    """The one that reads, and then its callers within the model."""
    by: str
    """`bool` for a test of truth, a comparison's symbol, or the name of a function."""


def failure(read: Read, answer: bool) -> str | None:
    """The error's text, if this answer is sure to make the model raise and do nothing else."""
    try:
        raised = _follow(read, answer)
    except UnsureError:
        return None
    kind, message = raised[0]
    if not message:
        frame = read.frames[0]
        message = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return ": ".join(filter(None, [kind.__name__ if kind else "an exception", message]))


def _follow(read: Read, answer: bool) -> list[Raised]:
    raised, returned = list[Raised](), list[Value]()
    for depth, frame in enumerate(read.frames):
        here = Activation.of(frame)
        if any(may_catch(here, kind) for kind in {each.kind for each in raised}):
            raise UnsureError
        if depth == 0:
            _answer(here, read.by, answer)
        elif returned:
            _return(here, read.frames[depth - 1], returned[0] if len(returned) == 1 else Value())
        if depth == 0 or returned:
            ends = list(outcomes(here))
            raised += [end for end in ends if isinstance(end, Raised)]
            returned = [end for end in ends if isinstance(end, Value)]
        signals = (*_SIGNALS, IndexError) if frame.f_code.co_name == "__getitem__" else _SIGNALS
        if any(kind and issubclass(kind, signals) for kind, _ in raised):
            raise UnsureError
    if returned or not raised:
        raise UnsureError
    return raised


def _answer(here: Activation, by: str, answer: bool) -> None:
    """Puts the answer in its place. The instruction may also be one whose C code reads the value
    for ends of its own, as `max` and `in` do."""
    step = here.step
    if by == "bool" and (step.opname in ("UNARY_NOT", "TO_BOOL") or "_IF_" in step.opname):
        if is_object(tested := here.pop().known):
            names = [name for name, value in here.variables.items() if value.known is tested]
            here.variables |= {name: Value(Tested(answer)) for name in names}
        here.stack.append(Value(answer))
        return
    if step.opname in CALLS:
        call = here.pop_call()
        # One item settles `all` if it is false, and `any` if it is true.
        is_direct = call.callee.known in (bool, any if answer else all)
        is_direct = is_direct if by == "bool" else call.name == by
    elif step.opname == "COMPARE_OP":
        is_direct = by in (step.argval, _MIRRORED[step.argval]) or (
            by == "bool" and compares_to_bool(step)
        )
        operands = here.pop_many(2)
        # Lists and tuples compare their items with `==`, whatever their own comparison.
        is_direct &= not any(map(_is_sequence, operands))
        is_direct &= by != "==" or any(map(_is_number, operands))
    else:
        is_direct = False
    if not is_direct:
        raise UnsureError
    here.stack.append(Value(answer))
    here.at += 1


def _is_sequence(value: Value) -> bool:
    kind = value.known.callee if type(value.known) is Result else type(value.known)
    return kind is list or kind is tuple


def _is_number(value: Value) -> bool:
    is_known = is_object(value.known) and isinstance(value.known, int | float)
    return is_known or value.text.endswith(".item()")


def _return(here: Activation, callee: FrameType, value: Value) -> None:
    """Goes on after the call, unless other code lies between that and `callee`."""
    if here.step.opname not in CALLS or callee.f_code.co_flags & inspect.CO_GENERATOR:
        raise UnsureError
    called = here.pop_call().callee.known
    is_function = inspect.isfunction(called) or inspect.ismethod(called)
    if not is_function or getattr(called, "__code__", None) is not callee.f_code:
        raise UnsureError
    here.stack.append(value)
    here.at += 1
