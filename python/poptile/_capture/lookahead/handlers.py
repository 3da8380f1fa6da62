"""Whether a function's `try` and `with` statements let an exception through."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from types import FunctionType
from typing import Any

from poptile._capture.functions import Origin, origin_of_file, origin_of_module
from poptile._capture.lookahead.bytecode import bytecode_of
from poptile._capture.lookahead.expressions import Activation
from poptile._capture.lookahead.values import UNKNOWN, Function, Result, Value, is_object

_EXITS = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
_RAISES = ("RERAISE", "RAISE_VARARGS")
_GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
# All functions that `contextmanager` makes have this code.
_GENERATOR_MANAGER = contextlib.contextmanager(iter).__code__


def may_catch(activation: Activation, kind: type | None) -> bool:
    """For an exception of this class, or of an unknown one, in the present instruction."""
    code = activation.bytecode
    # PyTorch's and Poptile's handlers around a model's code only clean up.
    if origin_of_file(activation.function.code.co_filename) is Origin.FRAMEWORK:
        return False
    pending, seen = [code.handler(activation.at)], set[int]()
    while pending:
        if (at := pending.pop()) is None or at in seen:
            continue
        seen.add(at)
        name = code.steps[at].opname
        if name in _EXITS or (name == "PUSH_EXC_INFO" and code.steps[at + 1].opname == "POP_TOP"):
            return True
        if name in _RAISES:
            pending.append(code.handler(at))
        elif name == "CHECK_EXC_MATCH":
            if _may_match(activation.before(at).pop(), kind):
                return True
            pending.append(code.target(at + 1))
        elif name == "WITH_EXCEPT_START":
            if _may_suppress(_manager(activation, at - 1), kind):
                return True
            pending.append(next(i for i in itertools.count(at) if code.steps[i].opname in _RAISES))
        else:
            pending += [code.target(at)] if code.is_jump(at) else []
            pending += [] if name in _GOTOS else [at + 1]
    return False


def _may_match(clause: Value, kind: type | None) -> bool:
    known = clause.known
    if type(known) is Result and known.callee is tuple:
        return any(_may_match(each, kind) for each in known.arguments)
    return kind is None or not isinstance(known, type | tuple) or issubclass(kind, known)


def _manager(activation: Activation, handler: int) -> Any:
    """That of the `with` statement which has this handler."""
    code = activation.bytecode
    for at in reversed(range(code.first_handled_by(handler))):
        step = code.steps[at]
        if step.opname == "BEFORE_WITH" or (step.opname, step.argrepr) == (
            "LOAD_SPECIAL",
            "__exit__",
        ):
            return activation.before(at).pop().known
    return UNKNOWN


def _may_suppress(manager: Any, kind: type | None) -> bool:
    if type(manager) is not Result and not is_object(manager):
        return True
    maker = manager.callee if type(manager) is Result else type(manager)
    maker = maker.__func__ if inspect.ismethod(maker) else maker
    if not isinstance(maker, type | FunctionType):
        return True
    if origin_of_module(maker.__module__) is Origin.FRAMEWORK:
        return False
    if isinstance(maker, type):
        leave = getattr(maker, "__exit__", None)
        return not isinstance(leave, FunctionType) or not _returns_nothing(leave)
    if maker.__code__ is not _GENERATOR_MANAGER:
        return True
    generator = vars(maker)["__wrapped__"]
    body = Activation(Function(generator.__code__, generator.__globals__, {}))
    pauses = (at for at, step in enumerate(body.bytecode.steps) if step.opname == "YIELD_VALUE")
    return any(may_catch(body.fork(at), kind) for at in pauses)


def _returns_nothing(function: FunctionType) -> bool:
    """Whether each `return` gives a constant that is false."""
    code = bytecode_of(function.__code__)
    for at, step in enumerate(code.steps):
        if step.opname == "RETURN_VALUE":
            step = code.steps[at - 1]
            if at in code.joins or step.opname != "LOAD_CONST" or step.argval:
                return False
        elif step.opname == "RETURN_CONST" and step.argval:
            return False
    return True
