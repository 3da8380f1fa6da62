"""Splits a call into its tensors and its signature, which is all that a compile fixes."""

import abc
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from poptile._errors import Error
from poptile._fingerprint import fingerprint
from poptile._holders import Holder
from poptile._structure import parts_of, with_parts

# For the path of every argument and of every part of one, a description that `str` can print.
Signature = dict[str, object]

_SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes))
_SHOWN_DIFFERENCES = 8
_PACKED_INPUTS = ("data", "sorted_indices", "unsorted_indices")


class ICustomArgParser(abc.ABC):
    """Shows Poptile the tensors in an argument of the user's own class."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[Tensor]:
        """Yields each tensor in `struct`, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[Tensor]) -> Any:
        """A new object like `original_structure`, with its tensors taken from the iterator."""


_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser) -> None:
    """Uses `arg_parser` for arguments of exactly this class."""
    if not isinstance(arg_data_type, type) or not isinstance(arg_parser, ICustomArgParser):
        raise Error(
            "registerCustomArgParser takes a class and an ICustomArgParser, "
            f"but got {arg_data_type!r} and {arg_parser!r}"
        )
    _parsers[arg_data_type] = arg_parser


class Parameters:
    """The parameters of `forward`, which give arguments their names."""

    def __init__(self, forward: Callable[..., object]) -> None:
        try:
            parameters = list(inspect.signature(forward).parameters.values())
        except ValueError:  # A built-in function has no signature.
            parameters = []
        self.positional = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        self.rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.keywords = [p.name for p in named]
        # Passing one of these is the same as leaving it out.
        self.defaults = {p.name: p.default for p in named if type(p.default) in _SCALARS}

    def name(
        self, args: Sequence[object], kwargs: dict[str, object]
    ) -> list[tuple[str, int | str, object]]:
        """Each argument's name, its position or keyword, and its value, in `forward`'s order."""
        count = len(self.positional)
        named: list[tuple[str, int | str, object]] = [
            (self.positional[i] if i < count else f"{self.rest}[{i - count}]", i, value)
            for i, value in enumerate(args)
        ]
        if kwargs:
            if twice := [name for name, _, _ in named if name in kwargs]:
                raise Error(f"`{twice[0]}` is given both by position and by keyword")
            named += [(key, key, kwargs[key]) for key in self.keywords if key in kwargs]
            named += [(key, key, v) for key, v in kwargs.items() if key not in self.keywords]
        return named


class TensorType(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size

    def __str__(self) -> str:
        return f"a tensor of shape {list(self.shape)} ({self.dtype})"


class Container(NamedTuple):
    kind: type
    selectors: list[str]

    def __str__(self) -> str:
        return f"a {self.kind.__name__} with {', '.join(self.selectors) or 'nothing in it'}"


class Callee(NamedTuple):
    """What is called in place of the executor's module. Those of one label compute the same."""

    label: str
    function: Callable[..., object]


class Arguments:
    """One call. `tensors` are the program's inputs, and `names` are their paths."""

    def __init__(
        self,
        parameters: Parameters,
        args: Sequence[object],
        kwargs: dict[str, object],
        callee: Callee | None = None,
    ) -> None:
        self.callee = callee
        self.tensors: list[Tensor] = []
        self.names: list[str] = []
        self.signature: Signature = {} if callee is None else {"the callee": callee.label}
        self.containers: list[object] = []
        """Those around the tensors, inner ones first."""
        self.objects: dict[str, object] = {}
        """By path, the other arguments that are more than a number or a string."""
        self._parameters = parameters
        self._args, self._kwargs = args, kwargs
        self._named = parameters.name(args, kwargs)
        for name, _, value in self._named:
            if name in parameters.defaults and value is parameters.defaults[name]:
                continue
            try:
                self._add(name, value)
            except RecursionError:
                raise Error(f"`{name}` contains itself, or is nested too deeply") from None

    def fits(self, signature: Signature) -> bool:
        """Whether a program that was compiled for `signature` takes this call."""
        # The order is that of the inputs, and equality of dicts ignores it.
        return self.signature == signature and list(self.signature) == list(signature)

    def differences(self, signature: Signature) -> list[str]:
        """A line for each way in which this call does not fit."""
        lines = []
        for path in signature | self.signature:
            compiled, given = signature.get(path), self.signature.get(path)
            if compiled is None:
                lines.append(f"{path}: compiled without it, but got {given}")
            elif given is None:
                lines.append(
                    f"{path}: compiled for {compiled}, but it is missing or at its default"
                )
            elif compiled != given:
                change = "a changed one" if str(compiled) == str(given) else given
                lines.append(f"{path}: compiled for {compiled}, but got {change}")
        if len(lines) > _SHOWN_DIFFERENCES:
            lines[_SHOWN_DIFFERENCES:] = [f"and {len(lines) - _SHOWN_DIFFERENCES} more"]
        return lines or [
            f"compiled for the order {', '.join(signature)}, but got {', '.join(self.signature)}"
        ]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Arguments":
        """This call with other tensors, in new containers."""
        remaining = iter(tensors)
        values = {place: _rebuild(name, value, remaining) for name, place, value in self._named}
        args = [values[position] for position in range(len(self._args))]
        kwargs = {key: values[key] for key in self._kwargs}
        return Arguments(self._parameters, args, kwargs, self.callee)

    def without_values(self) -> "Arguments":
        """A call that is captured as this one is, and keeps none of its tensors alive."""
        return self.with_tensors([torch.empty_like(x, device="meta") for x in self.tensors])

    def pass_to(self, module: Callable[..., object]) -> object:
        function = module if self.callee is None else self.callee.function
        return function(*self._args, **self._kwargs)

    def _add(self, path: str, value: object) -> None:
        if path in self.signature:
            raise Error(f"two arguments are both called `{path}`; give them distinct keys")
        kind = type(value)
        if isinstance(value, Tensor):
            if value.is_nested:
                raise Error(f"`{path}` is a nested tensor; pad it to one shape")
            self.signature[path] = TensorType(value.dtype, value.shape)
            self.tensors.append(value)
            self.names.append(path)
        elif kind in _SCALARS:
            # Unlike equality, this tells 1 from 1.0 and True, and 0.0 from -0.0; and NaN fits NaN.
            self.signature[path] = repr(value)
        elif kind in _parsers:
            self._add_parsed(path, value)
            self.containers.append(value)
        elif kind is PackedSequence:
            self._add_packed(path, value)
        elif (parts := parts_of(value)) is not None:
            self.signature[path] = Container(kind, [selector for selector, _ in parts])
            for selector, part in parts:
                self._add(path + selector, part)
            self.containers.append(value)
        elif (holder := Holder.of(value)) is not None:
            self.signature[path] = holder.state
            for selector, part in holder.parts.items():
                self._add(path + selector, part)
            self.containers += holder.containers
        else:
            state, tensors = fingerprint(value)
            if state is None or tensors:
                fault = (
                    "holds tensors that cannot be replaced"
                    if tensors
                    else "cannot be checked for changes"
                )
                raise Error(
                    f"`{path}` is a {kind.__name__}, which {fault}. Pass tuples, lists, dicts or "
                    "dataclasses, or describe the class with registerCustomArgParser"
                )
            self.signature[path], self.objects[path] = state, value

    def _add_packed(self, path: str, value: Any) -> None:
        """Its batch sizes decide shapes, so they are compiled in."""
        self.signature[path] = f"a PackedSequence of the batch sizes {value.batch_sizes.tolist()}"
        for field in _PACKED_INPUTS:
            self._add(f"{path}.{field}", getattr(value, field))

    def _add_parsed(self, path: str, value: object) -> None:
        kind = type(value)
        state, _ = fingerprint(value, takes_handles=True)
        if state is None:
            raise Error(
                f"`{path}` is a {kind.__name__}, which cannot be checked for changes; give the "
                "class a __getstate__ with the values that forward reads"
            )
        self.signature[path] = state
        for index, tensor in enumerate(_parsers[kind].yieldTensors(value)):
            if not isinstance(tensor, Tensor):
                raise Error(f"the parser for {kind.__name__} yielded a {type(tensor).__name__}")
            self._add(f"{path}[{index}]", tensor)


class Entries(Arguments):
    """Several calls, whose programs are to share the chips. It has no tensors of its own."""

    def __init__(self, calls: dict[str, Arguments], about: object) -> None:
        """They are captured in order. `about` is for whoever makes them."""
        super().__init__(Parameters(lambda: None), (), {}, next(iter(calls.values())).callee)
        self.calls, self.about = {name: it.without_values() for name, it in calls.items()}, about
        for name, call in calls.items():
            self.signature |= {f"{name}: {path}": value for path, value in call.signature.items()}


def _rebuild(path: str, value: object, tensors: Iterator[Tensor]) -> object:
    if isinstance(value, Tensor):
        return next(tensors)
    if type(value) is PackedSequence:
        inputs: dict[str, Any] = {
            name: _rebuild(path, getattr(value, name), tensors) for name in _PACKED_INPUTS
        }
        return value._replace(batch_sizes=value.batch_sizes.clone(), **inputs)
    if parser := _parsers.get(type(value)):
        own = [next(tensors) for _ in parser.yieldTensors(value)]
        twin = parser.reconstruct(value, iter(own))
    elif (parts := parts_of(value)) is not None:
        twin = with_parts(value, [_rebuild(path + at, part, tensors) for at, part in parts])
    elif type(value) not in _SCALARS and (holder := Holder.of(value)) is not None:
        if (twin := holder.around(tensors)) is None:
            raise Error(
                f"`{path}` is a {type(value).__name__}, which pickle does not copy faithfully "
                "around other tensors; describe the class with registerCustomArgParser"
            )
        return twin
    else:
        return value
    if type(value) not in (tuple, list, dict):
        _ensure_all_replaced(path, value, twin)
    return twin


def _ensure_all_replaced(path: str, value: object, twin: object) -> None:
    """A tensor that stayed in the rebuilt argument would be compiled in as a constant."""
    originals = {id(tensor) for tensor in fingerprint(value)[1]}
    if any(id(tensor) in originals for tensor in fingerprint(twin)[1]):
        raise Error(
            f"a tensor in `{path}` cannot be made an input, so it would keep its first value. "
            f"A parser for {type(value).__name__} (see registerCustomArgParser) must yield every "
            "tensor, and reconstruct a new object around the iterator's"
        )
