"""Python's branches on sizes that depend on data.

Python gets one answer for all calls. The tiles check it in each, and fail a call if it is wrong.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from poptile._capture import batched_nms, checks
from poptile._capture.tracer import Tracer, active

# How often one line may take an axis to have elements. A loop until it has none would never end.
_MOST_PER_LINE = 64

_READS_COUNT = (
    "a size that depends on data is read into Python, where it would be fixed at compile time. Use "
    "`x.shape[0]` in place of `len(x)`, and pass it to ops; choose with torch.where, and bound it "
    "with torch.sym_min or a slice"
)


class CountBranches:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._assumed: Counter[str] = Counter()

    def decide(self, node: Any) -> bool:
        """The answer that does not raise, or else the one for equal sizes, or for some elements."""
        tracer, formula = self._tracer, node.expr
        if not node.is_bool() or active() is not tracer:
            raise tracer.refuse(_READS_COUNT)
        frame = checks.reading_frames()[0]
        if batched_nms.is_choosing(frame):
            return True
        if (found := checks.answer(self._truth(formula), ["bool"])) is not None:
            return found
        # PyTorch's losses compare the shapes of their operands, of which one may be fixed.
        is_in_loss = frame.f_globals.get("__name__") == "torch.nn.functional"
        is_of_shapes = len(formula.free_symbols) > 1 or is_in_loss
        if (
            getattr(formula, "rel_op", None) in ("==", "!=")
            and is_of_shapes
            and 0 not in formula.args
        ):
            return self._assume(formula, formula.rel_op == "==", "two sizes to be equal")
        line = tracer.places.here().line
        self._assumed[line] += 1
        if (found := tracer.counts.symbols.if_positive(formula)) is None or self._assumed[
            line
        ] > _MOST_PER_LINE:
            raise tracer.refuse(_READS_COUNT)
        return self._assume(formula, found, "a selection to have elements")

    def require(
        self, formula: Any, message: str = "a size that depends on the data fails a check"
    ) -> None:
        if active() is self._tracer:
            self._tracer.call("aten._assert_async", [self._truth(formula), message], {}, [])

    def _assume(self, formula: Any, answer: bool, what: str) -> bool:
        self.require(
            formula if answer else ~formula,
            "Python branches here on a size that depends on the data, and was compiled for "
            f"{what}; use torch.cond, torch.where or torch.sym_max instead",
        )
        return answer

    def _truth(self, formula: Any) -> torch.Tensor:
        number = self._tracer.counts.symbols.encode(formula)
        return self._tracer.as_tensor(number, torch.bool)
