"""The instructions that only compute, on a stack of partly known values."""

from __future__ import annotations

import builtins
import copy
import dis
import operator
import sys
from collections.abc import Callable, Sequence
from types import BuiltinMethodType, FrameType
from typing import Any, NamedTuple

from torch import Tensor

from poptile._capture.lookahead.bytecode import bytecode_of
from poptile._capture.lookahead.values import (
    UNKNOWN,
    Function,
    Result,
    Value,
    attribute,
    computed,
    is_object,
    is_plain,
    shown,
    truth,
)

CALLS = ("CALL", "CALL_KW")
COMPARISONS = {
    **{"<": operator.lt, "<=": operator.le, "==": operator.eq},
    **{">": operator.gt, ">=": operator.ge, "!=": operator.ne},
}

_NULL = Value(text="")
_ARITHMETIC: dict[str, Callable[[Any, Any], object]] = {
    "+": operator.add,
    "-": operator.sub,
    "/": operator.truediv,
    "[]": operator.getitem,
}
_CONVERSIONS: Sequence[Callable[[Any], str]] = (str, str, repr, ascii)
_COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)
_PURE_BUILTINS = (abs, bool, float, int, len, list, max, min, round, sorted, sum, tuple)
_TYPE_METHODS = ("size", "dim", "numel")
# Each of these takes operands from the stack, and leaves one value.
_OPAQUE = frozenset(
    {"BINARY_SLICE", "BUILD_SLICE", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_SET", "GET_ITER"}
    | {"UNARY_NEGATIVE", "UNARY_POSITIVE", "UNARY_INVERT", "CONTAINS_OP", "LIST_EXTEND"}
)


class Call(NamedTuple):
    callee: Value
    arguments: list[Value]
    keywords: dict[str, Value]

    @property
    def name(self) -> str:
        return self.callee.text.rpartition(".")[2]

    @property
    def text(self) -> str:
        return f"{self.callee.text}({', '.join(each.text for each in self.arguments)})"


class Activation:
    """One way through a function, at the instruction `at`."""

    def __init__(self, function: Function, at: int = 0) -> None:
        self.function, self.at = function, at
        self.bytecode = bytecode_of(function.code)
        self.variables = dict(function.variables)
        self.stack: list[Value] = []
        self._keywords: Sequence[str] = ()

    @staticmethod
    def of(frame: FrameType) -> Activation:
        """A running frame, about to do the instruction that it is in."""
        variables = {name: Value(known, name) for name, known in frame.f_locals.items()}
        start = Activation(Function(frame.f_code, frame.f_globals, variables))
        return start.before(start.bytecode.running(frame.f_lasti))

    @property
    def step(self) -> dis.Instruction:
        return self.bytecode.steps[self.at]

    def fork(self, at: int) -> Activation:
        twin = copy.copy(self)
        twin.at, twin.variables, twin.stack = at, dict(self.variables), list(self.stack)
        return twin

    def join(self, other: Activation) -> None:
        """Forgets what is different on another way to the same instruction."""
        if other is not self:
            # What lies below the shorter stack was never known.
            pairs = zip(reversed(self.stack), reversed(other.stack), strict=False)
            self.stack = [_either(*pair) for pair in pairs][::-1]
            self.variables = {
                name: _either(value, other.variables.get(name, Value()))
                for name, value in self.variables.items()
            }

    def before(self, end: int) -> Activation:
        """At another instruction. Python hides its stack, so the code before it is done again."""
        start, code = end, self.bytecode
        while start and start not in code.joins and not _ends_expression(code.steps[start - 1]):
            start -= 1
        twin = self.fork(start)
        twin.stack = []
        for twin.at in range(start, end):
            if twin.step.opname in CALLS:
                twin.stack.append(result_of(twin.pop_call()))
            elif not twin.compute():
                twin.stack = []
        twin.at = end
        return twin

    def pop(self) -> Value:
        return self.stack.pop() if self.stack else Value()

    def pop_many(self, count: int) -> list[Value]:
        return [self.pop() for _ in range(count)][::-1]

    def pop_call(self) -> Call:
        names = self.pop().known if self.step.opname == "CALL_KW" else self._keywords
        self._keywords = ()
        # Two places hold the callee, and either nothing or its first argument.
        callee, *rest = (it for it in self.pop_many(self.step.argval + 2) if it is not _NULL)
        count = len(rest) - len(names)
        return Call(callee, rest[:count], dict(zip(names, rest[count:], strict=True)))

    def compute(self) -> bool:
        """Does the instruction, if it neither jumps, calls, nor changes more than a local."""
        return self._move() or self._operate() or self._format()

    def _move(self) -> bool:
        name, argument, push = self.step.opname, self.step.argval, self.stack.append
        number = self.step.arg or 0
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            push(Value(argument, repr(argument)))
        elif name.startswith(("LOAD_FAST", "STORE_FAST")) or name in ("LOAD_DEREF", "LOAD_CLOSURE"):
            # One instruction may stand for two, as `STORE_FAST_LOAD_FAST` does.
            verbs = (word for word in name.split("_") if word in ("LOAD", "STORE"))
            names = argument if isinstance(argument, tuple) else [argument]
            for verb, variable in zip(verbs, names, strict=True):
                if verb == "STORE":
                    self.variables[variable] = self.pop()
                else:
                    push(Value(self.variables.get(variable, Value()).known, variable))
        elif name == "LOAD_GLOBAL":
            known = self.function.globals.get(argument, vars(builtins).get(argument, UNKNOWN))
            self.stack += [_NULL] * (number & 1) + [Value(known, argument)]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            found = attribute(self.pop(), argument)
            self.stack += [_NULL] * dis.stack_effect(self.step.opcode, number) + [found]
        elif name in ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT"):
            push(Value(_COMMON_CONSTANTS[number]) if number < len(_COMMON_CONSTANTS) else Value())
        elif name == "PUSH_NULL":
            push(_NULL)
        elif name == "KW_NAMES":
            self._keywords = self.function.code.co_consts[number]
        elif name == "POP_TOP":
            self.pop()
        elif name in ("COPY", "SWAP"):
            top = self.pop_many(number)
            self.stack += [*top, top[0]] if name == "COPY" else [top[-1], *top[1:-1], top[0]]
        else:
            return False
        return True

    def _operate(self) -> bool:
        step, push = self.step, self.stack.append
        name = step.opname
        if name in ("UNARY_NOT", "TO_BOOL"):
            tested = truth(self.pop())
            push(computed(operator.not_, [tested], "...") if name == "UNARY_NOT" else tested)
        elif name == "COMPARE_OP":
            push(computed(COMPARISONS[step.argval], self.pop_many(2), "..."))
        elif name == "IS_OP":
            left, right = (each.known for each in self.pop_many(2))
            is_known = is_object(left) and is_object(right)
            push(Value((left is right) != bool(step.arg)) if is_known else Value())
        elif name in ("BINARY_OP", "BINARY_SUBSCR"):
            symbol, operands = step.argrepr or "[]", self.pop_many(2)
            is_immutable = type(operands[0].known) in (str, int, float)
            if symbol.endswith("=") and not is_immutable and not is_scratch(operands[0]):
                return False
            push(_binary(symbol.rstrip("="), *operands))
        elif name in ("BUILD_TUPLE", "BUILD_LIST"):
            items, kind = self.pop_many(step.argval), tuple if name == "BUILD_TUPLE" else list
            value = computed(lambda *known: kind(known), items, "...")
            push(Value(Result(kind, items)) if value.known is UNKNOWN else value)
        elif name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            made = self._pop_operands()[-1].known
            if name == "MAKE_FUNCTION":
                made = Function(made, self.function.globals, self.variables)
            push(Value(made))
        elif name in _OPAQUE:
            self._pop_operands()
            push(Value())
        else:
            return False
        return True

    def _format(self) -> bool:
        name, number = self.step.opname, self.step.arg or 0
        if name == "BUILD_STRING":
            text = "".join(map(shown, self.pop_many(number)))
        elif name in ("FORMAT_VALUE", "CONVERT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC"):
            value, *spec = self._pop_operands()
            text = shown(value, _CONVERSIONS[number & 3])
            if spec and not number & 3:
                formatted = computed(format, [value, *spec], "").known
                text = text if formatted is UNKNOWN else formatted
        else:
            return False
        self.stack.append(Value(text))
        return True

    def _pop_operands(self) -> list[Value]:
        """Those of an instruction that has one result."""
        return self.pop_many(1 - dis.stack_effect(self.step.opcode, self.step.arg))


def is_scratch(value: Value) -> bool:
    """pytest rewrites an `assert` to gather its message in variables that no program can name."""
    return value.text.startswith("@")


def _either(one: Value, other: Value) -> Value:
    return one if one.known is other.known else Value()


def compares_to_bool(step: dis.Instruction) -> bool:
    """Whether it is a comparison that also takes the truth of its result."""
    return sys.version_info >= (3, 13) and step.opname == "COMPARE_OP" and "bool" in step.argrepr


def result_of(call: Call) -> Value:
    """What can be said of a call's result without following it."""
    callee, arguments = call.callee.known, call.arguments
    owner = callee.__self__ if isinstance(callee, BuiltinMethodType) else None
    first = arguments[0].known if arguments else UNKNOWN
    if (callee is str or callee is repr) and len(arguments) == 1:
        return Value(shown(arguments[0], callee), call.text)
    if callee is type and is_object(first):
        return Value(Tensor if issubclass(type(first), Tensor) else type(first), call.text)
    if type(owner) is str and call.name == "format":
        texts = {key: _Shown(value) for key, value in call.keywords.items()}
        return computed(lambda: callee(*map(_Shown, arguments), **texts), [], call.text)
    is_pure = type(owner) is str or any(callee is each for each in _PURE_BUILTINS)
    if (
        is_pure or (isinstance(owner, Tensor) and call.name in _TYPE_METHODS)
    ) and not call.keywords:
        return computed(callee, arguments, call.text)
    return Value(Result(callee, arguments), call.text)


class _Shown:
    """Takes a value's place in `str.format` and `%`."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def __format__(self, spec: str) -> str:
        known = self._value.known
        return format(known, spec) if is_plain(known) else shown(self._value)

    def __str__(self) -> str:
        return shown(self._value)

    def __repr__(self) -> str:
        return shown(self._value, repr)


def _binary(symbol: str, left: Value, right: Value) -> Value:
    text = f"{left.text}[{right.text}]" if symbol == "[]" else f"{left.text} {symbol} {right.text}"
    if symbol == "%" and type(left.known) is str:
        is_tuple = type(right.known) is Result and right.known.callee is tuple
        items = right.known.arguments if is_tuple else [right]
        given = tuple(it.known if is_plain(it.known) else _Shown(it) for it in items)
        given = right.known if type(right.known) is tuple and is_plain(right.known) else given
        filled = computed(lambda: left.known % given, [], text)
        # `%d` and `%f` take only numbers. The template itself is then the best text.
        return left if filled.known is UNKNOWN else filled
    if symbol == "+" and str in (type(left.known), type(right.known)):
        return Value(shown(left) + shown(right), text)
    if symbol in _ARITHMETIC:
        return computed(_ARITHMETIC[symbol], [left, right], text)
    return Value(text=text)


def _ends_expression(step: dis.Instruction) -> bool:
    return step.opcode in dis.hasjrel or step.opname.startswith(("STORE", "POP_TOP", "DELETE"))
