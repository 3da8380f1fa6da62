"""Follows every way through a function, up to its `raise` or `return`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import NamedTuple

import torch
from torch import nn

from poptile._capture.functions import Origin, origin_of_file
from poptile._capture.lookahead.expressions import CALLS, Activation, Call, is_scratch, result_of
from poptile._capture.lookahead.handlers import may_catch
from poptile._capture.lookahead.values import (
    UNKNOWN,
    Function,
    Result,
    Value,
    computed,
    is_object,
    shown,
    truth,
)

_MOST_NESTED_CALLS = 4
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# Functions and methods that have both a result and an effect.
_EFFECTS = frozenset(
    {"print", "input", "open", "next", "exec", "eval", "setattr", "delattr", "write", "save"}
    | {"pop", "popitem", "popleft", "setdefault", "append", "extend", "update", "send"}
)


class Raised(NamedTuple):
    kind: type | None
    message: str


class UnsureError(Exception):
    """The code may do something other than raise."""


class _EffectError(UnsureError):
    """The code changes something."""


def outcomes(start: Activation, depth: int = 0) -> Iterator[Raised | Value]:
    """What leaves the function on each way from `start`. A loop is not followed."""
    # Jumps go only forward, so all the ways to an instruction are known when it is the first.
    waiting = {start.at: start}
    while waiting:
        here, pending = waiting.pop(min(waiting)), list[Activation]()
        step, ends = here.step, list[Raised | Value]()
        if step.opname.startswith("RETURN_") and step.opname != "RETURN_GENERATOR":
            yield Value(step.argval) if step.opname == "RETURN_CONST" else here.pop()
        elif step.opname == "RAISE_VARARGS" and step.argval:
            ends = [_raised(here.pop_many(step.argval)[0])]
        elif step.opname in CALLS:
            ends = _call(here, depth)
        elif here.bytecode.is_jump(here.at):
            pending += _jump(here)
        elif here.compute():
            here.at += 1
            pending.append(here)
        else:
            is_write = step.opname.startswith(("STORE", "DELETE", "BINARY_OP"))
            raise _EffectError if is_write else UnsureError
        for end in ends:
            if isinstance(end, Raised):
                if may_catch(here, end.kind):
                    raise UnsureError
                yield end
            else:
                pending.append(after := here.fork(here.at + 1))
                after.stack.append(end)
        for way in pending:
            waiting.setdefault(way.at, way).join(way)


def _jump(here: Activation) -> list[Activation]:
    name, target = here.step.opname, here.bytecode.target(here.at)
    if target <= here.at or not (name == "JUMP_FORWARD" or "_IF_" in name):
        raise UnsureError
    if name == "JUMP_FORWARD":
        return [here.fork(target)]
    tested = here.pop()
    if name.endswith("NONE"):
        is_known = is_object(tested.known) or type(tested.known) is Function
        is_taken = (tested.known is None) != ("NOT_NONE" in name) if is_known else UNKNOWN
    else:
        is_taken = computed(lambda it: it == ("TRUE" in name), [truth(tested)], "").known
    jumped = here.fork(target)
    jumped.stack += [tested] if name.endswith("OR_POP") else []
    ways = {True: jumped, False: here.fork(here.at + 1)}
    return list(ways.values()) if is_taken is UNKNOWN else [ways[is_taken]]


def _call(here: Activation, depth: int) -> list[Raised | Value]:
    call = here.pop_call()
    callee = call.callee.known
    if callee is torch._check_with or callee is torch._assert:
        return _check(call, depth)
    is_statement = here.bytecode.steps[here.at + 1].opname == "POP_TOP"
    if depth < _MOST_NESTED_CALLS and (function := _entered(call)) is not None:
        is_own = origin_of_file(function.code.co_filename) is Origin.OWN
        try:
            if is_own or is_statement:
                return list(outcomes(Activation(function), depth + 1))
        except _EffectError:
            raise
        except UnsureError:
            pass
    if not is_scratch(call.callee):
        is_in_place = call.name.endswith("_") and not call.name.endswith("__")
        if is_statement or is_in_place or call.name in _EFFECTS or isinstance(callee, nn.Module):
            raise _EffectError
    return [result_of(call)]


def _entered(call: Call) -> Function | None:
    """The callee with its parameters set, if it is written in Python."""
    callee, arguments = call.callee.known, call.arguments
    if type(callee) is Function:
        return (
            callee if not arguments and not call.keywords and not callee.code.co_argcount else None
        )
    if isinstance(callee, MethodType):
        arguments = [Value(callee.__self__, "self"), *arguments]
        callee = callee.__func__
    if type(callee) is not FunctionType or callee.__code__.co_flags & _SUSPENDS:
        return None
    try:
        given = inspect.signature(callee, follow_wrapped=False).bind(*arguments, **call.keywords)
        cells = zip(callee.__code__.co_freevars, callee.__closure__ or (), strict=True)
        variables = {name: Value(cell.cell_contents) for name, cell in cells}
    except (TypeError, ValueError):
        return None
    for name, parameter in given.signature.parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            variables[name] = given.arguments.get(name, Value(parameter.default))
    return Function(callee.__code__, callee.__globals__, variables)


def _check(call: Call, depth: int) -> list[Raised | Value]:
    """`torch._assert`, or the function behind `torch._check` and its kin."""
    if (function := _entered(call)) is None:
        raise UnsureError
    given = function.variables
    holds = given["cond" if "cond" in given else "condition"].known
    if holds is not False:
        return [Value(None)]
    message = given["message"]
    if (lazy := _entered(Call(message, [], {}))) is not None:
        try:
            texts = [it for it in outcomes(Activation(lazy), depth + 1) if isinstance(it, Value)]
        except _EffectError:
            raise
        except UnsureError:
            texts = []
        message = texts[0] if texts else Value()
    kind = given.get("error_type", Value(AssertionError)).known
    return [_raised(Value(Result(kind, [] if message.known is None else [message])))]


def _raised(exception: Value) -> Raised:
    known = exception.known
    kind, arguments = (known.callee, known.arguments) if type(known) is Result else (known, [])
    if isinstance(known, BaseException):
        kind, arguments = type(known), [Value(each) for each in known.args]
    if not isinstance(kind, type):
        return Raised(None, "")
    has_text = any(type(each.known) is str for each in arguments)
    return Raised(kind, ", ".join(map(shown, arguments)) if has_text else "")
