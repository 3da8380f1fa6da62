"""How blocks become stages, and how those take turns."""

from collections.abc import Sequence
from typing import Literal, Self

from poptile._errors import Error
from poptile._option_group import checked_integer
from poptile.enums import AutoStage

_LAST_IPU = 255


def checked_ipu(ipu: object) -> int:
    """`ipu` as the number of a chip within one replica."""
    return checked_integer("an IPU's number", ipu, 0, _LAST_IPU)


_Execution = Literal["pipelined", "sharded", "phased"]


class Stage:
    """Blocks that run together on one chip."""

    def __init__(self, *block_ids: str) -> None:
        if not all(isinstance(block, str) for block in block_ids):
            raise Error(f"the ids of blocks are strings, but got {block_ids!r}")
        self._blocks = block_ids
        self._ipu: int | None = None

    @property
    def blocks(self) -> tuple[str, ...]:
        """The ids of its blocks."""
        return self._blocks

    def ipu(self, ipu: int) -> Self:
        """Its chip, in place of any that its blocks name."""
        self._ipu = checked_ipu(ipu)
        return self

    def __repr__(self) -> str:
        blocks = ", ".join(map(repr, self._blocks))
        return f"Stage({blocks})" + ("" if self._ipu is None else f".ipu({self._ipu})")


class PipelinedExecution:
    """All stages run at once, each on another batch.

    Each argument is a stage: a block's id, a list of them, or a `Stage`. Or the one argument is an
    `AutoStage`, which is `SameAsIpu` by default.
    """

    _execution: _Execution = "pipelined"

    def __init__(self, *args: AutoStage | Stage | str | Sequence[str]) -> None:
        self._auto_stage = AutoStage.SameAsIpu
        if len(args) == 1 and isinstance(args[0], AutoStage):
            self._auto_stage, args = args[0], ()
        self._stages = [_as_stage(arg) for arg in args]
        blocks = [block for stage in self._stages for block in stage.blocks]
        if twice := sorted({block for block in blocks if blocks.count(block) > 1}):
            raise Error(f"the block `{twice[0]}` is in two stages")

    def stage(self, block_id: str) -> Stage:
        """The stage that has this block."""
        return self._stages[self._number_of(block_id)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._stages)[1:-1] or self._auto_stage.name})"

    def _off_chip(self) -> tuple[str, ...]:
        """The kinds of tensor that live in streaming memory, unless they are given a location."""
        return ()

    def _place_of(self, stage: int) -> tuple[int, int]:
        """The number that the compiler has for a stage, and its chip if it is given none."""
        return stage, stage

    def _number_of(self, block_id: str) -> int:
        for number, stage in enumerate(self._stages):
            if block_id in stage.blocks:
                return number
        known = ", ".join(block for stage in self._stages for block in stage.blocks) or "none"
        raise Error(f"no stage of the strategy has the block `{block_id}`; it has {known}")


class ShardedExecution(PipelinedExecution):
    """One batch goes through all the chips before the next starts. It takes the same arguments."""

    _execution = "sharded"


def unpipelined(execution: _Execution) -> _Execution:
    """The execution for calls of one batch, which cannot fill a pipeline."""
    return "sharded" if execution == "pipelined" else execution


def _as_stage(given: object) -> Stage:
    if isinstance(given, Stage):
        return given
    if isinstance(given, str):
        return Stage(given)
    if isinstance(given, list | tuple):
        return Stage(*given)
    raise Error(f"a stage is a block's id, a list of them or a Stage, but got {given!r}")


class Placer:
    """Gives each block that begins in one capture its stage and its chip."""

    def __init__(self, strategy: PipelinedExecution | None = None) -> None:
        self._strategy = strategy or PipelinedExecution()
        self._stages: dict[str, int] = {}
        self.next_id = 0
        """That of the next block without one."""
        self.is_used = False

    def place(self, block_id: str | None, ipu: int | None) -> tuple[int, int]:
        """The stage and the chip. The strategy has a chip for a block without one."""
        self.is_used = True
        if block_id is None:
            block_id, self.next_id = str(self.next_id), self.next_id + 1
        if self._strategy._stages:
            stage = self._strategy._number_of(block_id)
            chosen = self._strategy._stages[stage]._ipu
            ipu = ipu if chosen is None else chosen
        elif self._strategy._auto_stage is AutoStage.AutoIncrement:
            # Stage 0 is what comes before the first block.
            stage = self._stages.setdefault(block_id, len(self._stages) + 1)
        elif ipu is None:
            raise Error(f"the block `{block_id}` needs an ipu_id, since its stage is SameAsIpu")
        else:
            stage = ipu
        number, default = self._strategy._place_of(stage)
        return number, default if ipu is None else ipu
