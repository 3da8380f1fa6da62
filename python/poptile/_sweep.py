"""Fit and speed over batch sizes, chip counts, precisions and targets.

This makes a review for each point. The native module makes the rows, the table and the plot.
"""

import html
import inspect
import itertools
import json
import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from poptile import _native
from poptile._arguments import Arguments, Parameters
from poptile._errors import Error
from poptile._executor import PoplarExecutor
from poptile._option_group import checked_integer
from poptile._options import Options
from poptile._progress import progress_bar
from poptile._review import Review, sizing_only
from poptile._target import default_target_text
from poptile._tensors import dtype_name

_Value = TypeVar("_Value")


class Sweep:
    """What `sweep` finds. It prints as a table, and a notebook shows that with the plot.

    Attributes:
        rows: A dict for each point, with the keys of `poptile sweep --json`.
        best: Of the rows that fit, the one with the most samples a second, or None.
    """

    def __init__(self, native: _native.Sweep) -> None:
        self._native, found = native, json.loads(native.json())
        self.rows: list[dict[str, Any]] = found["rows"]
        self.best: dict[str, Any] | None = None
        if found["best"] is not None:
            self.best = self.rows[found["best"]]

    def json(self) -> str:
        """What `poptile sweep --json` prints."""
        return self._native.json()

    def svg(self) -> str:
        """The plot of throughput, latency and memory."""
        return self._native.svg()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plot or the JSON, as the path ends in .svg or .json."""
        self._native.save(os.fspath(path))

    def __repr__(self) -> str:
        return self._native.table()

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>\n{self.svg()}"


class _Point(NamedTuple):
    """As the native module takes it."""

    batch_size: int
    ipus: str
    precision: str
    target: str


def sweep(
    model: nn.Module | PoplarExecutor,
    /,
    *args: Any,
    batch_sizes: Iterable[int] | None = None,
    ipus: Iterable[int | Literal["auto"]] | None = None,
    precisions: Iterable[torch.dtype] | None = None,
    targets: Iterable[str | os.PathLike[str]] | None = None,
    options: Options | None = None,
    optimizer: Optimizer | None = None,
    **kwargs: Any,
) -> Sweep:
    """Finds the fit, throughput and latency of `model(*args, **kwargs)` at each combination.

    Nothing runs. What is not listed is as `options` has it, or as an executor's options do. With
    an optimizer, or a training executor, the figures are those of training.

    The batch is axis 0 of the first tensor among the arguments, and of each other one that is as
    long there. A batch size is that of one batch, as `DataLoader` takes it.
    """
    base = _base_executor(model, options, optimizer)
    variants = _variants(base.options, targets, ipus, precisions)
    calls = _calls(base, args, kwargs, batch_sizes)
    points = list(itertools.product(variants, calls.items()))
    rows: list[_native.SweepRow] = []
    shows_bar = base.options.show_compilation_progress_bar
    with progress_bar(f"Sweeping {base._name}", shows_bar) as bar:

        def show(*_: object) -> None:
            if bar is not None:
                bar(f"point {len(rows) + 1} of {len(points)}", len(rows), len(points))

        for variant, (batch_size, call) in points:
            show()
            with sizing_only(show):
                review = partial(_review, base, variant, call)
                rows.append(_row(_point(variant, batch_size), review))
    return Sweep(_native.Sweep(base._name, rows))


def _review(base: PoplarExecutor, options: Options, call: Arguments) -> Review:
    """The review of one point."""
    review = call.pass_to(_executor_like(base, options, base._optimizer).review)
    assert isinstance(review, Review)
    return review


def _row(point: _Point, review: Callable[[], Review]) -> _native.SweepRow:
    try:
        return _native.SweepRow.of(point, review()._native)
    except Error as error:
        contexts = (f"in {context}" for context in error.location.splitlines())
        return _native.SweepRow.refused(point, "\n".join([error.message, *contexts]))
    except Exception as error:
        # `forward` itself may reject a batch size, as batch norm does a single sample.
        return _native.SweepRow.refused(point, f"{type(error).__name__}: {error}")


def _point(options: Options, batch_size: int) -> _Point:
    target = options.target_name or tomllib.loads(default_target_text(options.ipu_version))["name"]
    precision = dtype_name(options.Precision.compute_type)
    return _Point(batch_size, str(options.ipu_count), precision, target)


def _base_executor(
    model: nn.Module | PoplarExecutor, options: Options | None, optimizer: Optimizer | None
) -> PoplarExecutor:
    """An executor that every point differs from only in what is swept. It checks the arguments."""
    # An executor freezes its options, and the caller's are to stay free.
    options = options.clone() if isinstance(options, Options) else options
    if not isinstance(model, PoplarExecutor):
        return PoplarExecutor(model, options, optimizer is not None, optimizer)
    return _executor_like(
        model,
        model.options if options is None else options,
        model._optimizer if optimizer is None else optimizer,
    )


def _executor_like(
    other: PoplarExecutor, options: Options, optimizer: Optimizer | None
) -> PoplarExecutor:
    executor = PoplarExecutor(other.model, options, optimizer is not None, optimizer)
    executor.per_replica_params.update(other.per_replica_params)
    if executor._is_training == other._is_training:
        # A training executor stays in its mode when the module is switched for an evaluation.
        executor._programs.modes.by_id = other._programs.modes.by_id
    return executor


def _variants(
    base: Options,
    targets: Iterable[str | os.PathLike[str]] | None,
    ipus: Iterable[int | Literal["auto"]] | None,
    precisions: Iterable[torch.dtype] | None,
) -> list[Options]:
    """The options of each combination. Their setters refuse wrong values."""

    def set_precision(options: Options, dtype: torch.dtype) -> None:
        # Exemptions are for the other precisions, and would be refused in float32.
        kept = () if dtype is torch.float32 else base.Precision.keep_float32
        is_float8 = isinstance(dtype, torch.dtype) and dtype.itemsize == 1
        options.Precision.setComputeType(dtype, kept, base.Precision.keep_float16 * is_float8)

    axes: list[tuple[str, Iterable[Any] | None, Callable[[Options, Any], object]]] = [
        ("targets", targets, Options.target),
        ("ipus", ipus, Options.ipus),
        ("precisions", precisions, set_precision),
    ]
    variants = [base]
    for name, values, setter in axes:
        if values is not None:
            pairs = itertools.product(variants, _listed(name, values))
            variants = []
            for options, value in pairs:
                variants.append(options.clone())
                setter(variants[-1], value)
    return list({_point(options, 1): options for options in variants}.values())


def _calls(
    base: PoplarExecutor,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    batch_sizes: Iterable[int] | None,
) -> dict[int, Arguments]:
    """The arguments of a call, for each batch size."""
    _ensure_forward_takes(base.model, args, kwargs)
    example, batches = (
        Arguments(Parameters(base.model.forward), args, kwargs),
        base.options._batches,
    )
    length = next((len(tensor) for tensor in example.tensors if tensor.dim()), None)
    if batch_sizes is None:
        if length is not None and length % batches:
            raise Error(
                f"a call has {batches} batches, but axis 0 of the arguments is {length}; "
                "give a multiple of that, or batch_sizes"
            )
        return {1 if length is None else length // batches: example}
    if length is None:
        raise Error("batch_sizes needs an example argument that is a tensor with an axis")

    def resized(tensor: Tensor, size: int) -> Tensor:
        if tensor.shape[:1] != (length,):
            return tensor
        return torch.empty(size * batches, *tensor.shape[1:], dtype=tensor.dtype, device="meta")

    sizes = [checked_integer("a batch size", it) for it in _listed("batch_sizes", batch_sizes)]
    return {
        size: example.with_tensors([resized(x, size) for x in example.tensors]) for size in sizes
    }


def _ensure_forward_takes(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise Error(f"sweep needs example arguments that suit `forward`: {error}") from None
    except ValueError:  # A built-in function has no signature.
        pass


def _listed(name: str, values: Iterable[_Value]) -> list[_Value]:
    if isinstance(values, Tensor):
        raise Error(
            f"{name} takes a list, not a tensor; if it is for `forward`, pass it by position"
        )
    is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping)
    if not (listed := list(values) if is_list else []):
        raise Error(f"{name} must be a list of at least one value, but is {values!r}")
    return listed
