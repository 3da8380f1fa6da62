"""A function's instructions, by their index."""

from __future__ import annotations

import bisect
import dis
from functools import lru_cache
from types import CodeType

_NO_OPS = frozenset({"NOP", "NOT_TAKEN", "RESUME", "PRECALL", "EXTENDED_ARG"})
_PROLOGUE = frozenset({"COPY_FREE_VARS", "MAKE_CELL"})


class Bytecode:
    """It leaves out the instructions that do nothing to values."""

    def __init__(self, code: CodeType) -> None:
        whole = dis.Bytecode(code)
        every = list(whole)
        self._all_offsets = [step.offset for step in every]
        self.steps = [step for step in every if step.opname not in _NO_OPS | _PROLOGUE]
        self._offsets = [step.offset for step in self.steps]
        self._handlers = whole.exception_entries  # type: ignore[attr-defined]
        self.joins = {self.target(at) for at in range(len(self.steps)) if self.is_jump(at)}
        """The instructions that can be reached other than from the one before."""
        self.joins |= {self._at(entry.target) for entry in self._handlers}

    def running(self, last_offset: int) -> int:
        """The instruction that a frame with this `f_lasti` is in."""
        return self._at(self._all_offsets[bisect.bisect_right(self._all_offsets, last_offset) - 1])

    def is_jump(self, at: int) -> bool:
        return self.steps[at].opcode in dis.hasjrel

    def target(self, at: int) -> int:
        return self._at(self.steps[at].argval)

    def handler(self, at: int) -> int | None:
        """Where an exception in this instruction goes."""
        offset = self.steps[at].offset
        covering = (entry for entry in self._handlers if entry.start <= offset < entry.end)
        return next((self._at(entry.target) for entry in covering), None)

    def first_handled_by(self, handler: int) -> int:
        return min(self._at(it.start) for it in self._handlers if self._at(it.target) == handler)

    def _at(self, offset: int) -> int:
        return bisect.bisect_left(self._offsets, offset)


@lru_cache(maxsize=1024)
def bytecode_of(code: CodeType) -> Bytecode:
    return Bytecode(code)
