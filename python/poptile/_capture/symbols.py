"""PyTorch's symbolic numbers, as numbers on the tiles."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, constrain_range

from poptile import _native
from poptile._errors import Error

# The recorder's function for each class of SymPy or PyTorch. One of two arguments is folded.
_FUNCTIONS = {
    "Add": "_operator.add",
    "Mul": "_operator.mul",
    "Pow": "_operator.pow",
    "FloatPow": "_operator.pow",
    "PowByNatural": "_operator.pow",
    "FloorDiv": "_operator.floordiv",
    "CleanDiv": "_operator.floordiv",
    "IntTrueDiv": "_operator.truediv",
    "FloatTrueDiv": "_operator.truediv",
    "Mod": "_operator.mod",
    "PythonMod": "_operator.mod",
    "Abs": "_operator.abs",
    "Max": "torch.sym_max",
    "Min": "torch.sym_min",
    "ToFloat": "torch.sym_float",
    "TruncToInt": "math.trunc",
    "FloorToInt": "math.floor",
    "CeilToInt": "math.ceil",
    "OpaqueUnaryFn_sqrt": "math.sqrt",
    "Equality": "_operator.eq",
    "Unequality": "_operator.ne",
    "StrictLessThan": "_operator.lt",
    "LessThan": "_operator.le",
    "StrictGreaterThan": "_operator.gt",
    "GreaterThan": "_operator.ge",
    "And": "_operator.and_",
    "Or": "_operator.or_",
    "Not": "torch.sym_not",
}


class Symbols(ShapeEnv):
    """It knows only the ranges of its symbols, so every other question comes to `decide`."""

    def __init__(self, decide: Callable[[Any], bool], require: Callable[[Any], None]) -> None:
        super().__init__(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self._decide, self._require = decide, require
        self._numbers: dict[sympy.Symbol, _native.Computed] = {}

    def new(self, number: _native.Computed, capacity: int | None) -> torch.SymInt:
        """With a capacity, it is a size."""
        with self.ignore_fresh_unbacked_symbols():
            symbol: torch.SymInt = self.create_unbacked_symint()
        if capacity is not None:
            # A range of one number would turn the symbol into that.
            constrain_range(symbol, min=0, max=max(capacity, 1))
        self._numbers[symbol.node.expr] = number
        return symbol

    def capacity(self, size: torch.SymInt) -> int:
        return int(self.bound_sympy(size.node.expr).upper)

    def if_positive(self, condition: Any) -> bool | None:
        """A condition's value if none of its sizes is 0, if it asks no more than that."""
        sizes = condition.free_symbols
        if any(self.var_to_range[size].lower != 0 for size in sizes):
            return None
        some = {size: sympy.Dummy(integer=True, nonnegative=True) + 1 for size in sizes}
        value = condition.xreplace(some)
        return None if value.free_symbols else bool(value)

    def encode(self, formula: Any) -> _native.Computed | bool | int | float:
        """A formula of SymPy, as the recorder takes it."""
        if formula in self._numbers:
            return self._numbers[formula]
        if formula in (sympy.true, sympy.false):
            return bool(formula)
        if formula.is_Number:
            return int(formula) if formula.is_Integer else float(formula)
        if (function := _FUNCTIONS.get(type(formula).__name__)) is None:
            raise Error(f"{type(formula).__name__} of a size that depends on data is not supported")
        first, *rest = map(self.encode, formula.args)
        if not rest:
            return _native.Computed(function, [first])
        return reduce(lambda x, y: _native.Computed(function, [x, y]), rest, first)

    def evaluate_sym_node(
        self, sym_node: Any, size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> Any:
        """With a fallback, PyTorch is choosing between two ways that are both right."""
        if (known := self._maybe_evaluate_static(sym_node.expr)) is not None:
            return known
        return self._decide(sym_node) if fallback_value is None else fallback_value

    def guard_or_defer_runtime_assert(  # type: ignore[override]
        self, orig_expr: Any, msg: str, fx_node: Any = None
    ) -> bool:
        if (known := self._maybe_evaluate_static(orig_expr)) is not None:
            return bool(known)
        self._require(orig_expr)
        return True
