"""The state of a capture: which value of the graph each fake tensor is."""

from __future__ import annotations

import threading
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from poptile import _native
from poptile._capture.arrays import SharedArrays
from poptile._capture.counts import SYMBOLIC, Counts
from poptile._capture.fakes import NOT_FIXED, Fakes, memory_of, on_host, share_memory, type_of
from poptile._capture.gradient_flow import GradientFlow
from poptile._capture.held import Held, HeldTensors
from poptile._capture.layouts import not_at_start
from poptile._capture.nests import tensors_in
from poptile._capture.overlap import Overlaps
from poptile._capture.places import Places
from poptile._capture.watch import Watch
from poptile._errors import Error
from poptile._guards import is_equal
from poptile._strategies import Placer
from poptile._tensors import DTYPES, dtype_name, to_native

_T = TypeVar("_T")
_Encoded = list[tuple[str | None, "_native._Argument"]]

# A tensor that `forward` makes from more numbers is a weight, which is not copied into the graph.
_LARGEST_CONSTANT = 16

_AT_TENSOR = "`x[i]` or `narrow` at a tensor `i`"
_FALSE_VIEW = "is a copy here, so unlike PyTorch's view it"


class Spread(NamedTuple):
    """What a capture must know of the chips."""

    placer: Placer
    norm_replicas: int | None
    """How many replicas share the statistics of a `SyncBatchNorm`. None for several processes."""
    has_io_tiles: bool
    grouped: Collection[int]
    """The `id` of each parameter of whose first axis a replica has only one item."""


class _Current(threading.local):
    tracer: Tracer | None = None


_current = _Current()


def active() -> Tracer | None:
    """The tracer that is recording this thread's ops."""
    return _current.tracer


def state(name: str, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A buffer of the program that is being captured. Entries share those of one name."""
    assert _current.tracer is not None
    return _current.tracer.held.state(name, dtype, shape)


@contextmanager
def activated(tracer: Tracer | None) -> Iterator[None]:
    """With `None`, ops on fake tensors have their types inferred but are not recorded."""
    outer, _current.tracer = _current.tracer, tracer
    try:
        yield
    finally:
        _current.tracer = outer


class Tracer:
    """Records calls on fake tensors.

    A fake tensor keeps its first value for good: the compiler follows writes and aliases itself.
    """

    def __init__(self, module: nn.Module, is_training: bool, spread: Spread, watch: Watch) -> None:
        self.watch, watch.on_update = watch, self._refuse_in_checkpoint
        self.recorder = _native.Recorder()
        self.fakes = Fakes()
        self.counts = Counts(self.fakes)
        self.held = HeldTensors(module, self.fakes, watch, spread.grouped)
        self._arrays = SharedArrays(watch, self.refuse)
        self.places, self.placer = Places(module), spread.placer
        self.norm_replicas = spread.norm_replicas
        self.overlaps = Overlaps(spread.has_io_tiles, lambda: self.places.here().line)
        self.flow = GradientFlow(self.held, self.places, self.refuse) if is_training else None
        self.host_functions: dict[str, _native._HostFunction] = {}
        # Whether some fake tensor is contiguous where PyTorch's own might not be.
        self.has_made_up_strides = False
        # Checks for when `forward` has returned. Each takes the number of batches in a call.
        self.at_end: list[Callable[[int], None]] = []
        self.reads_requires_grad = is_training
        # An op that addresses memory, and the memory that such ops address from its start.
        self.addressing_op: str | None = None
        self.addressed: set[int] = set()
        # The names of the ops whose decompositions are running, outermost first.
        self.decomposing: list[str] = []
        # The same for the ops that the user has registered.
        self.expanding: list[str] = []
        # Kept so that it is raised even if the model, or PyTorch, catches it.
        self.failure: Exception | None = None
        # The refusal of each number that Python has read, until a check has used it.
        self.unchecked: list[Error] = []
        # By `id`, with one map for each open region.
        self._values: ChainMap[int, _native.Value] = ChainMap()
        self._weights: dict[str, _native.Value] = {}
        # Every fake tensor with a value, so that none gives up its `id` or its memory's.
        self._seen: dict[int, Tensor] = {}
        # For each block of `listing_reads`, the tensors from before it, and those that it has read.
        self._read_lists: list[tuple[set[int], dict[int, Tensor]]] = []
        self._written: set[int] = set()
        # For the memory of each copy that PyTorch would have made a view, that of its base, and
        # what the copy is.
        self._false_views: dict[int, tuple[int, str]] = {}
        self._stale: dict[int, str] = {}

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[int], strided: bool) -> Tensor:
        """Adds a data input."""
        self.has_made_up_strides |= strided
        ty = dtype_name(dtype), shape
        fake = self.fakes.new(dtype, shape)
        self.bind(fake, self.recorder.input(self.held.unique(name), "data", ty, strided))
        return fake

    def call(
        self,
        name: str,
        arguments: Sequence[object],
        keywords: Mapping[str, object],
        results: Sequence[Tensor],
    ) -> None:
        """Records the op `name`, whose results have these fake tensors."""
        values = self._record(name, self._encode_all(name, arguments, keywords), results)
        for result, value in zip(results, values, strict=True):
            if id(result) not in self._seen:
                self._bind_result(name, arguments, keywords, result, value)

    def call_untyped(
        self,
        name: str,
        arguments: Sequence[object],
        keywords: Mapping[str, object],
        viewed: Tensor | None = None,
    ) -> list[Tensor]:
        """Records the op `name`, and makes fake tensors of the types that its rule gives.

        Those that have the dtype of `viewed` count as views of it.
        """
        fakes = []
        results = self._record_untyped(name, self._encode_all(name, arguments, keywords))
        for value, dtype, room, formulas in results:
            shape = [
                size if formula is None else self.counts.size(formula, size)
                for size, formula in zip(room, formulas, strict=True)
            ]
            fakes.append(self.fakes.new(DTYPES[dtype], shape))
            if viewed is not None and viewed.dtype is fakes[-1].dtype:
                share_memory(fakes[-1], viewed)
            self._bind_result(name, arguments, keywords, fakes[-1], value)
        return fakes

    def as_tensor(self, number: Any, dtype: torch.dtype | None = None) -> Tensor:
        """What `torch.tensor` makes of a number that follows from sizes that depend on data."""
        own = {torch.SymInt: torch.int64, torch.SymBool: torch.bool}.get(type(number))
        keywords = {"dtype": dtype or own or torch.get_default_dtype()}
        return self.call_untyped("aten.scalar_tensor", [number], keywords)[0]

    def define(
        self, values: Sequence[_native.Value], like: Sequence[Tensor], requires_grad: bool
    ) -> list[Tensor]:
        """New fake tensors for `values`, which have the types of `like`."""
        fakes = [self.fakes.new(tensor.dtype, tensor.shape) for tensor in like]
        for fake, value in zip(fakes, values, strict=True):
            self.bind(fake, value)
            if self.flow is not None:
                self.flow.start(fake, requires_grad)
        return fakes

    def region(
        self, inputs: Sequence[Tensor], body: Callable[[list[Tensor]], tuple[list[Tensor], _T]]
    ) -> tuple[_native.Region, list[Tensor], _T]:
        """Records `body` on new fake tensors. It gives the region's outputs, and anything else."""
        if self.counts.are_in(inputs):
            raise self.refuse(NOT_FIXED)
        parameters = self.recorder.begin_region([type_of(tensor) for tensor in inputs])
        self._values, assigned = self._values.new_child(), self._assigned()
        try:
            # What a loop carries may come to require a gradient in any round.
            outputs, extra = body(self.define(parameters, inputs, torch.is_grad_enabled()))
            if self.counts.are_in(outputs):
                raise self.refuse(NOT_FIXED)
            values = [self.operand(output) for output in outputs]
            for label, value in self._assigned().items():
                if label not in assigned or not _is_same(assigned[label], value):
                    raise self.refuse(
                        f"`{label}` is changed in a loop, a branch or a backward, whose Python "
                        "code runs only once; return the value instead"
                    )
        except Exception as error:
            # The recorder is left within the region, so the capture cannot go on.
            self.failure = self.failure or error
            raise
        finally:
            self._values = self._values.parents
        return self.recorder.end_region(values), outputs, extra

    @property
    def is_in_region(self) -> bool:
        return len(self._values.maps) > 1

    def passes_gradient(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the model trains, and an op on `tensors` would now pass a gradient to any."""
        return self.flow is not None and self.flow.reaches(tensors)

    def operand(self, tensor: Tensor) -> _native.Value:
        """The value for an op to read: a detached one, where PyTorch would pass no gradient."""
        value, fake = self.value(tensor), self.held.fake(tensor)
        for earlier, read in self._read_lists:
            if id(fake) in earlier or self.held.get(fake) is not None:
                read[id(fake)] = fake
        if self.flow is None or not self.flow.read(tensor):
            return value
        return self._unary("aten.detach", value, tensor)

    @contextmanager
    def listing_reads(self) -> Iterator[dict[int, Tensor]]:
        """Collects, by `id`, the tensors from before the block that ops within it read."""
        self._read_lists.append((set(self._seen), {}))
        try:
            yield self._read_lists[-1][1]
        finally:
            self._read_lists.pop()

    def detach_in_place(self, tensor: Tensor) -> None:
        """Later ops pass `tensor` no gradient. Views that were taken earlier still do."""
        assert self.flow is not None
        if self.flow.is_leaf(tensor):
            self.flow.set_requires_grad(tensor, False)
        else:
            self.bind(tensor, self._unary("aten.detach", self.value(tensor), tensor))
            self.flow.start(tensor, requires_grad=False)

    def value(self, tensor: Tensor) -> _native.Value:
        """The value of a fake tensor or of a real tensor."""
        fake = self.held.fake(tensor)
        if self._stale and (what := self._stale.get(memory_of(fake))):
            raise self.refuse(
                f"{what} {_FALSE_VIEW} shows no later write to `x`; index again, or clone"
            )
        self._arrays.check_read(fake)
        if (value := self._values.get(id(fake))) is not None:
            return value
        if (held := self.held.get(fake)) is not None:
            value = self._hold(held)
            self.bind(fake, value)
            return value
        if id(fake) in self._seen:
            raise self.refuse(
                "a tensor that was made in the body of a loop or a cond is used outside it; "
                "return it from the body instead"
            )
        raise self.refuse(
            "a tensor was computed outside this capture: on another thread, or in an earlier "
            "capture and kept in a cache outside the module. Clear that cache, or use a buffer"
        )

    def note_write(self, tensor: Tensor) -> None:
        memory = memory_of(self.held.fake(tensor))
        if memory in self._false_views:
            what = self._false_views[memory][1]
            way_out = "use `x[i] = x[i] + y`" if what == _AT_TENSOR else "clone it first"
            raise self.refuse(f"{what} {_FALSE_VIEW} passes no write to `x`; {way_out}")
        self._arrays.check_write(memory)
        self._written.add(memory)
        views = self._false_views.items()
        self._stale |= {copy: what for copy, (base, what) in views if base == memory}

    def note_addressing(self, op: str, tensor: Tensor, is_from_start: bool) -> None:
        self.addressing_op = op
        if is_from_start:
            self.addressed.add(memory_of(tensor))
            held = self.held.owner(tensor)
            if held is not None and held.tensor.storage_offset():
                raise self.refuse(not_at_start(op, held.name))

    def note_false_view(self, copy: Tensor, base: Tensor, what: str = _AT_TENSOR) -> None:
        """In PyTorch, `copy` would be a view. A write that would show this is refused."""
        memory = memory_of(self.held.fake(base))
        self._false_views[memory_of(copy)] = self._false_views.get(memory, (memory,))[0], what

    def is_written(self, tensor: Tensor) -> bool:
        """Whether an op so far may have changed its elements."""
        return memory_of(self.held.fake(tensor)) in self._written

    def constant(self, tensor: Tensor) -> Tensor | None:
        """The real tensor, if Python may read `tensor`. The program then depends on its values."""
        held = self.held.get(self.held.fake(tensor))
        if held is None or held.is_weight or held.tensor.is_meta or self.is_written(tensor):
            return None
        if held.kind == "closed over" and not held.is_read:
            binding = self.watch.bind(held.name, held.tensor)
            with on_host():
                self.watch.probe(binding.label, lambda: bytes(to_native(binding.tensor)[2]))
        held.is_read = True
        return held.tensor

    def refuse(self, message: str) -> Error:
        """An error at the user's line, which will end the capture."""
        error = self.error(message)
        if active() is self:
            self.failure = self.failure or error
        return error

    def error(self, message: str) -> Error:
        scope, line, _ = self.places.here()
        if self._users_op is not None:
            message = f"{self._users_op}: in its decomposition, {message}"
        return Error(message, location="\n".join(filter(None, [scope, line])))

    def bind(self, fake: Tensor, value: _native.Value) -> None:
        """The binding lasts until the current region ends."""
        self._values[id(fake)] = value
        self._seen[id(fake)] = fake

    def _refuse_in_checkpoint(self, path: str) -> None:
        if self.flow is not None and self.flow.is_checkpointed:
            raise self.refuse(
                f"`{path}` is changed under torch.utils.checkpoint, whose backward would change it "
                "again; call the function directly, and use poptile.recomputationCheckpoint"
            )

    def _assigned(self) -> dict[str, object]:
        return {change.label: change.new for change in self.watch.changes() if not change.is_append}

    @property
    def _users_op(self) -> str | None:
        return self.decomposing[0] if self.decomposing else None

    def _bind_result(
        self,
        op: str,
        arguments: Sequence[object],
        keywords: Mapping[str, object],
        result: Tensor,
        value: _native.Value,
    ) -> None:
        self.bind(result, value)
        if self.flow is not None:
            self.flow.note_result(op, list(tensors_in([*arguments, *keywords.values()])), result)

    def _unary(self, op: str, value: _native.Value, like: Tensor) -> _native.Value:
        if self.counts.are_in(like):
            return self._record(op, [(None, value)], [like])[0]
        return self.recorder.call(op, [(None, value)], [type_of(like)], self.places.here())[0]

    def _record(self, op: str, encoded: _Encoded, results: Sequence[Tensor]) -> list[_native.Value]:
        if self.counts.are_in(results):
            return [value for value, *_ in self._record_untyped(op, encoded)]
        try:
            types = [type_of(result) for result in results]
        except Error as error:
            raise self.refuse(f"{op}: {error.message}") from None
        return self.recorder.call(op, encoded, types, self.places.here(), self._users_op)

    def _record_untyped(self, op: str, encoded: _Encoded) -> list[_native._Typed]:
        try:
            return self.recorder.call_untyped(op, encoded, self.places.here(), self._users_op)
        except Error as error:
            self.failure = self.failure or error
            raise

    def _hold(self, held: Held) -> _native.Value:
        """The value of a real tensor, from its first use in the current region."""
        held.is_used = True
        try:
            with on_host():
                value = self._constant_or_weight(held)
        except Error as error:
            raise self.refuse(f"`{held.name}`: {error.message}") from None
        if held.kind != "made in forward":
            return value
        # Writes go to a copy, so that each call starts afresh.
        return self._unary("aten.clone", value, held.fake)

    def _constant_or_weight(self, held: Held) -> _native.Value:
        tensor = held.tensor
        if tensor.layout is not torch.strided:
            raise Error("sparse tensors are not supported")
        is_strided = not tensor.is_contiguous()
        self._arrays.add(held)
        is_small = tensor.numel() <= _LARGEST_CONSTANT and not is_strided
        if held.kind == "made in forward" and is_small:
            return self.recorder.constant(to_native(tensor))
        if held.name not in self._weights:
            self.held.use(held)
            self._weights[held.name] = self.recorder.input(
                held.name,
                "parameter" if held.kind == "parameter" else "buffer",
                (dtype_name(tensor.dtype), self.held.shape_of(tensor)),
                is_strided,
            )
        return self._weights[held.name]

    def _encode_all(
        self, op: str, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> _Encoded:
        pairs = [*((None, argument) for argument in arguments), *keywords.items()]
        return [
            (key, self._complex(x, arguments) if isinstance(x, complex) else self._encode(op, x))
            for key, x in pairs
        ]

    def _complex(self, number: complex, others: Sequence[object]) -> _native.Value:
        """A rank-0 constant, as wide as the op's tensors so that it promotes as the number does."""
        is_wide = any(x.dtype in (torch.float64, torch.complex128) for x in tensors_in(others))
        with on_host():
            tensor = torch.tensor(number, dtype=torch.complex128 if is_wide else torch.complex64)
            return self.recorder.constant(to_native(tensor))

    def _encode(self, op: str, argument: object) -> _native._Argument:
        if isinstance(argument, Tensor):
            return self.operand(argument)
        if isinstance(argument, int) and not -(2**63) <= argument < 2**63:
            raise self.refuse(f"{op}: the number {argument} does not fit in 64 signed bits")
        if argument is None or isinstance(argument, int | float | str | _native.Computed):
            return argument
        if isinstance(argument, SYMBOLIC):
            try:
                return self.counts.symbols.encode(argument.node.expr)
            except Error as error:
                raise self.refuse(f"{op}: {error.message}") from None
        if isinstance(argument, list | tuple):
            return [self._encode(op, item) for item in argument]
        if isinstance(argument, torch.dtype):
            return _native.DType(dtype_name(argument))
        if isinstance(argument, torch.device):
            return argument.type
        if isinstance(argument, torch.memory_format):
            return str(argument).removeprefix("torch.")
        if argument is torch.strided:
            return None
        raise self.refuse(f"{op}: the argument {argument!r} is not supported")


def _is_same(old: object, new: object) -> bool:
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(is_equal, old, new))
    return is_equal(old, new)
