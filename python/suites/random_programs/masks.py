"""Writes chains of steps on tensors with a *counted* axis, whose length depends on data.

Other templates spell sizes out, so such tensors stay out of the draft's pool. A chain starts with a
selection, and its last tensor is either returned, or brought back to a fixed shape.
"""

from __future__ import annotations

import enum
from contextlib import suppress
from dataclasses import dataclass

import torch

from suites.random_programs.draft import Draft
from suites.random_programs.fields import Fields
from suites.random_programs.program import Rounding
from suites.random_programs.rehearsal import Rejected
from suites.random_programs.templates import Family, choose


class Axis(enum.Enum):
    """Where a step leaves the counted axis."""

    SAME = enum.auto()
    FIRST = enum.auto()
    NONE = enum.auto()


@dataclass(frozen=True)
class CountedFamily(Family):
    axis: Axis = Axis.SAME
    fits_mask: bool = True
    """Whether the axis still has an element for each true one of the chain's mask, if it had."""

    is_loss: bool = False


_TESTS = ["{x} {comparison} <{number}|{number}|{alike}>", "{x}.bool()", "{x} <!=|==> {x}"]

# The selections. Each reads the mask that its name says.

_BY_WHOLE_MASK = """
    {x}[{chosen}]
    {x}[{chosen}]
    {x}.masked_select({chosen})
    {x}[<{chosen}.nonzero(as_tuple=True)|torch.where({chosen})>]
    {chosen}.<nonzero|argwhere>()
"""

_BY_LEADING_MASK = "{x}[{chosen}]"

_BY_MASK_OF_AXIS = """
    {x}[{before}{chosen}]
    {x}[{before}{chosen}]
    {x}.index_select({dim}, {chosen}.nonzero()<[:, 0]|.squeeze(1)|.flatten()|.view(-1)>)
    {x}[{before}torch.where({chosen})[0]]
    {x}.repeat_interleave({chosen}.long(), {dim})
"""

_BY_VALUES = """
    {x}.nonzero()
    {x}.masked_select({mask})
    {x}.detach().<unique|unique_consecutive>()
    {x}.detach().<unique|unique_consecutive>(return_counts=True)[1]
    {x}.movedim({dim}, 0).repeat_interleave({times}, 0)
    torch.repeat_interleave({times})
"""

# What follows. There `{dim}` is the counted axis, and `{other_dim}` another, if there is one.

_COPIES = """
    {x}.<clone()|contiguous()|detach()|to({dtype})>
    {x}.flip(<{dim}|{other_dim}>)
    {x}.roll({offset}, <{dim}|{other_dim}>)
    {x}.unsqueeze(-1)
    torch.stack([{x}, {x}.flip({dim})], -1)
    torch.<zeros_like|ones_like>({x})
    {x}.index_select({across}, {index_across})
    torch.cat([{x}, {x}], {across})
    {x}.masked_fill({flags}, {number})
    torch.where({flags}, {x}, <{fixed}|{mate}|{number}>)
"""

_CHOICES = """
    {x} {comparison} <{number}|{fixed}|{mate}>
    {x}.<abs|relu|sign|floor|logical_not>()
    torch.<maximum|minimum>({x}, <{fixed}|{mate}>)
    {x}.sort(dim=<{dim}|{other_dim}>, descending={flag}, stable=True)[<0|1>]
    {x}.gather({dim}, {x}.argsort(dim={dim}, stable=True))
    {x}.<cummax|cummin>({dim})[<0|1>]
    {x}.<amax|amin|argmax>({across}, True)
"""

_ARITHMETIC = """
    {x} <+|-|*> <{fixed}|{mate}|{number}>
    <{fixed}|{mate}> <+|-|*> {x}
    {x}.<neg|square>()
    {x}.<cumsum|cumprod>(<{dim}|{other_dim}>)
    {x} - {x}.sum({dim}, True)
    {x}.sum({across}, True)
    {x} <+|*> {x}.shape[{dim}]
    {x}.clone().<add_|mul_>(<{fixed}|{mate}|{number}>)
"""

# The elements that a mask leaves out, and the padding, may be at a pole of these.
_QUOTIENTS = "torch.<remainder|fmod|floor_divide>(<{fixed}|{mate}>, {x})"

_APPROXIMATIONS = """
    {x}.<tanh|sigmoid|exp|reciprocal|log|sqrt|rsqrt>()
    <{fixed}|{mate}> / {x}
    {x}.<softmax|log_softmax>(<{dim}|{other_dim}>)
    {x} - {x}.mean({dim}, True)
    F.normalize({x}, dim=<{dim}|{other_dim}>)
"""

_JOINS = """
    torch.cat([<{x}, {longer}|{longer}, {x}|{x}, {x}|{x}, {longer}, {x}>], {dim})
    {x}[{before}<1:|:-1|:2|::2|-2:|1:4>]
    {x}.repeat_interleave({count}, {dim})
    {x}.index_select({dim}, {along}.nonzero()[:, 0])
    {x}[{before}{along}]
"""

_MOVED = """
    {x}.movedim({dim}, 0)
    {x}.transpose({dim}, 0)
    {x}.movedim({dim}, 0)[:, <0|-1|None>]
    {table}[{x}.movedim({dim}, 0).long().clamp(-2, 2)]
    F.embedding({x}.movedim({dim}, 0).long().abs() % 3, {table})
    torch.arange({x}.shape[{dim}])
"""

_PRODUCTS = """
    {x}.movedim({dim}, 0) @ {matrix}
    F.linear({x}.movedim({dim}, 0), {matrix}.mT)
"""

_FLATTENED = """
    {x}.<flatten()|reshape(-1)|nonzero()|detach().unique()>
    {x}[{x} {comparison} {number}]
    {x}.masked_select({flags})
"""

# The ways back to a fixed shape.

_PICKED = """
    {x}.select({dim}, <0|-1|{position}>)
    {x}.index_select({dim}, {index})
    {x}.new_full([2], {x}.shape[{dim}])
    {blank}.index_put(({chosen},), {line})
    {blank}.masked_scatter({chosen}, {line})
"""

_EXTREMES = """
    {x}.<amax|amin|argmax|argmin|any|all>({dim})
    {x}.<max|min>({dim})[<0|1>]
    {x}.<max|min|median|argmax|any|all|count_nonzero>()
    {x}.detach().topk({count}, {dim})[0]
"""

_TOTALS = """
    {x}.sum(<|{dim}|{dim}>)
    ({x} * {mate}).sum(<|{dim}>)
    {x}.prod({dim})
    {x}.movedim({dim}, -1) @ {mate}.flatten().to({x}.dtype)
    torch.tensordot({x}, {x}, ([{dim}], [{dim}]))
    {x}.new_zeros({bins}).index_add({dim}, {labels}, {x})
"""

_MEANS = """
    {x}.<mean|logsumexp|var>({dim})
    {x}.<mean|norm>()
    {x}.sum() / {x}.<numel()|shape[{dim}]>
"""

_LOSSES = """
    F.<mse_loss|smooth_l1_loss>({x}, {mate}.expand_as({x}).to({x}.dtype)<|, reduction="sum">)
    F.cross_entropy({x}.movedim({dim}, 0), {labels}<|, reduction="sum"|, ignore_index=1>)
    F.cross_entropy(torch.stack([{line}, -{line}], 1), {labels}<|, reduction="sum">)
"""

_ONWARD = [
    CountedFamily(4, Rounding.MOVES, _COPIES),
    CountedFamily(4, Rounding.CHOOSES, _CHOICES),
    CountedFamily(6, Rounding.ADDS, _ARITHMETIC),
    CountedFamily(1, Rounding.TRUNCATES, _QUOTIENTS),
    CountedFamily(4, Rounding.APPROXIMATES, _APPROXIMATIONS),
    CountedFamily(4, Rounding.CHOOSES, _JOINS, fits_mask=False),
    CountedFamily(3, Rounding.CHOOSES, _MOVED, axis=Axis.FIRST),
    CountedFamily(3, Rounding.ADDS, _PRODUCTS, axis=Axis.FIRST),
    CountedFamily(2, Rounding.CHOOSES, _FLATTENED, axis=Axis.FIRST, fits_mask=False),
]
_BACK = [
    CountedFamily(3, Rounding.MOVES, _PICKED, axis=Axis.NONE),
    CountedFamily(2, Rounding.CHOOSES, _EXTREMES, axis=Axis.NONE),
    CountedFamily(4, Rounding.ADDS, _TOTALS, axis=Axis.NONE),
    CountedFamily(2, Rounding.APPROXIMATES, _MEANS, axis=Axis.NONE),
    CountedFamily(3, Rounding.APPROXIMATES, _LOSSES, axis=Axis.NONE, is_loss=True),
]


@dataclass(frozen=True)
class _Counted:
    name: str
    axis: int
    mask: str | None
    """One with a true element for each place of the axis."""


class _CountedFields(Fields):
    """No operand that it gives spells out the length of the counted axis, which is `dim`."""

    def __init__(self, draft: Draft, subject: _Counted) -> None:
        super().__init__(draft, subject.name, is_write=False)
        self._values["dim"] = self._at = subject.axis
        self._mask = subject.mask

    def chosen(self) -> str:
        if self._mask is None:
            raise Rejected("no mask has the length of the axis")
        return self._mask

    def times(self) -> str:
        return self._indices([self["size"]], 0, self._random.choice([1, 2, 3, 3]))

    def across(self) -> int:
        if self._rank < 2:
            raise Rejected("there is no other axis")
        return int(self["other_dim"])

    def index_across(self) -> str:
        return self._indices([self.count()], 0, self._shape[self["across"]])

    def fixed(self) -> str:
        return self._tensor(self._part_of(self._along(1)))

    def mate(self) -> str:
        """Another tensor, selected by the same mask."""
        return f"{self._selected(None)}[:{', None' * (self._rank - 1 - self._at)}]"

    def along(self) -> str:
        return self._selected(torch.bool)

    def flags(self) -> str:
        if self._mask is None or self.flag():
            return self._tensor(self._part_of(self._along(1)), torch.bool)
        return f"{self.along()}[:{', None' * (self._rank - 1 - self._at)}]"

    def labels(self) -> str:
        """Those that the mask leaves out are out of range."""
        mask = self._draft[self.chosen()]
        labels = [self._random.randrange(2) if x else 99 for x in mask.flatten().tolist()]
        code = self._draft.new_indices(torch.tensor(labels, dtype=torch.int64).view(mask.shape))
        return f"{code}[{self._mask}]"

    def bins(self) -> list[int]:
        return self._along(3)

    def line(self) -> str:
        """A vector along the counted axis."""
        return f"{self['x']}[{', '.join(':' if i == self._at else '0' for i in range(self._rank))}]"

    def blank(self) -> str:
        return self._tensor(list(self._draft[self.chosen()].shape), self._x.dtype)

    def table(self) -> str:
        return self._tensor([3, self._draft.size()])

    def matrix(self) -> str:
        if self._rank < 2:
            raise Rejected("the product would sum over the counted axis")
        return self._tensor([self._along()[-1], self._draft.size()], self._x.dtype)

    def _selected(self, dtype: torch.dtype | None) -> str:
        return f"{self._tensor(list(self._draft[self.chosen()].shape), dtype)}[{self._mask}]"


def add_chain(draft: Draft) -> None:
    random, subject = draft.random, _select(draft)
    # Small tensors would otherwise make a third of the selections empty.
    if draft[subject.name].numel() == 0 and random.random() < 0.5:
        return
    for _ in range(random.randint(0, 5)):
        with suppress(Rejected, IndexError):
            subject = _follow(draft, subject, _ONWARD)
    # Only what has a fixed shape reaches the loss.
    for _ in range(3 * (random.random() < (0.9 if draft.is_training else 0.5))):
        with suppress(Rejected, IndexError):
            _follow(draft, subject, _BACK)
            return


def _select(draft: Draft) -> _Counted:
    random, x = draft.random, draft.recent()
    rank = draft[x].dim()
    if rank == 0:
        raise Rejected("there is no axis to select from")
    dim, axis = random.randrange(rank), 0
    text = random.choice([_BY_WHOLE_MASK, _BY_LEADING_MASK, _BY_MASK_OF_AXIS, _BY_VALUES])
    mask = None
    if text is _BY_MASK_OF_AXIS:
        mask, axis = _mask(draft, x, [dim]), dim
    elif text is not _BY_VALUES:
        mask = _mask(draft, x, list(range(rank if text is _BY_WHOLE_MASK else dim + 1)))
    family = Family(1, Rounding.CHOOSES if mask is None else Rounding.MOVES, text)
    code = _CountedFields(draft, _Counted(x, dim, mask)).fill(random.choice(family.templates))
    draft.add(step := draft.definition(code, family.rounding), to=draft.counted)
    return _Counted(step.target, axis, mask)


def _mask(draft: Draft, x: str, axes: list[int]) -> str:
    """The name of a mask for these axes of `x`. Some are all true, and some all false."""
    random, shape = draft.random, draft[x].shape
    if len(axes) < len(shape) or random.random() < 0.5:
        x = draft.new_leaf([shape[axis] for axis in axes], draft.dtype())
    if draft[x].dtype is torch.bool:
        return x
    code = Fields(draft, x, is_write=False).fill(random.choices(_TESTS, [6, 1, 1])[0])
    draft.add(step := draft.definition(code, Rounding.CHOOSES))
    return step.target


def _follow(draft: Draft, subject: _Counted, families: list[CountedFamily]) -> _Counted:
    family, template = choose(draft.random, families)
    step = draft.definition(_CountedFields(draft, subject).fill(template), family.rounding)
    fixed = draft.losses if family.is_loss else draft.pool
    draft.add(step, to=fixed if family.axis is Axis.NONE else draft.counted)
    axis = subject.axis if family.axis is Axis.SAME else 0
    return _Counted(step.target, axis, subject.mask if family.fits_mask else None)
