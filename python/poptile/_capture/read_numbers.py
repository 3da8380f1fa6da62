"""What `item` gives for a tensor that Python may not read: a number for checks alone."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from poptile._capture import checks
from poptile._capture.tracer import Tracer, active
from poptile._errors import Error


def read(tracer: Tracer, tensor: Tensor) -> TensorItem:
    """The capture is refused unless the number, or one computed from it, gets to a check."""
    refusal = tracer.error(f"aten.item {checks.READS_VALUE}")
    tracer.unchecked.append(refusal)
    wide = torch.float64 if tensor.is_floating_point() else torch.int64
    return TensorItem(tracer, tensor.detach().reshape(()).to(wide, copy=True), (refusal,))


def _arithmetic(function: Callable[[Any, Any], Tensor], is_reflected: bool = False) -> Any:
    def method(self: TensorItem, other: object) -> TensorItem:
        left, right, reads = self._with(other)
        result = function(right, left) if is_reflected else function(left, right)
        return TensorItem(self._tracer, result, reads)

    return method


def _division(function: Callable[[Any, Any], Tensor]) -> Any:
    def method(self: TensorItem, other: object) -> Any:
        # Python raises if a divisor is 0.
        if type(other) is TensorItem or other == 0:
            self._refuse()
        is_true = function is operator.truediv and isinstance(other, int)
        return _arithmetic(function)(self, float(other) if is_true else other)  # type: ignore[arg-type]

    return method


def _comparison(function: Callable[[Any, Any], Tensor], symbol: str) -> Any:
    def method(self: TensorItem, other: object) -> bool:
        left, right, reads = self._with(other)
        return self._answer(function(left, right), symbol, reads)

    return method


class TensorItem:
    """It is computed on the tiles as Python would compute it, in `f64` or `i64`."""

    def __init__(self, tracer: Tracer, tensor: Tensor, reads: tuple[Error, ...]) -> None:
        """`reads` has the refusal of each `item` that it comes from."""
        self._tracer, self._tensor, self._reads = tracer, tensor, reads

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return float if self._tensor.is_floating_point() else int

    def __bool__(self) -> bool:
        return self._answer(self._with(0)[0], "bool", self._reads)

    def __neg__(self) -> TensorItem:
        return TensorItem(self._tracer, -self._with(0)[0], self._reads)

    def __abs__(self) -> TensorItem:
        return TensorItem(self._tracer, self._with(0)[0].abs(), self._reads)

    def require(self, comparison: Callable[[Any, Any], Any], other: object, message: str) -> None:
        """Records a check, for a caller who knows that the comparison decides nothing else."""
        left, right, reads = self._with(other)
        torch._assert_async(comparison(left, right), message)
        self._note_check(reads)

    def _with(self, other: Any) -> tuple[Tensor, Any, tuple[Error, ...]]:
        """Both operands in one dtype, and their reads."""
        item = other if type(other) is TensorItem else None
        if active() is not self._tracer or not isinstance(other, int | float):
            self._refuse()
        left = self._tensor.double() if isinstance(other, float) else self._tensor
        if item is not None:
            return left, item._tensor, self._reads + item._reads
        return left, int(other) if isinstance(other, bool) else other, self._reads

    def _answer(self, truth: Tensor, way: str, reads: tuple[Error, ...]) -> bool:
        if (found := checks.answer(truth, [way])) is None:
            raise self._tracer.refuse(f"aten.item {checks.NO_CHECK}")
        self._note_check(reads)
        return found

    def _note_check(self, reads: tuple[Error, ...]) -> None:
        self._tracer.unchecked[:] = [it for it in self._tracer.unchecked if it not in reads]

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        self._tracer.failure = self._tracer.failure or self._reads[0]
        raise self._reads[0]

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: Any, kwargs: Any = None) -> Any:
        given = torch.utils._pytree.tree_leaves((args, kwargs))
        next(each for each in given if type(each) is cls)._refuse()

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, is_reflected=True)
    __truediv__, __floordiv__ = _division(operator.truediv), _division(operator.floordiv)
    __mod__ = _division(operator.mod)
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")
    __eq__, __ne__ = _comparison(operator.eq, "=="), _comparison(operator.ne, "!=")
    __float__ = __int__ = __index__ = __complex__ = __round__ = __trunc__ = _refuse
    __repr__ = __format__ = __hash__ = __reduce_ex__ = __array__ = _refuse
    __pow__ = __rpow__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __divmod__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(self.__class__, name):
            self._refuse()
        raise AttributeError(name)
