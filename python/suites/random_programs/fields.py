"""Fills in a template, with arguments that fit the tensor that it is applied to."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from suites.random_programs.draft import Draft
from suites.random_programs.rehearsal import Rejected, memory_of


class Fields:
    """Each public method but `fill` is a field, and is called at most once for a template."""

    def __init__(self, draft: Draft, subject: str, is_write: bool) -> None:
        self._draft, self._random, self._is_write = draft, draft.random, is_write
        self._x = draft[subject]
        self._shape = list(self._x.shape)
        self._rank = len(self._shape)
        self._values: dict[str, Any] = {"x": subject}
        if is_write:
            _check_apart(self._x)

    def fill(self, template: str) -> str:
        chosen = re.sub("<(.*?)>", lambda m: self._random.choice(m[1].split("|")), template)
        return chosen.format_map(self)

    def __getitem__(self, field: str) -> Any:
        if field not in self._values:
            self._values[field] = getattr(self, field)()
        return self._values[field]

    # Numbers

    def number(self) -> bool | int | float:
        numbers: list[bool | int | float] = [True, False, 0, 1, 2, 3, -1, -2, 0.0, 1.0, 0.5, -1.5]
        return self._random.choice(numbers)

    def fraction(self) -> float:
        return self._random.choice([0.1, -0.7, 1.3])

    def count(self) -> int:
        return self._random.randint(1, 3)

    def offset(self) -> int:
        return self._random.randint(-3, 3)

    def flag(self) -> bool:
        return self._random.random() < 0.5

    def dtype(self) -> torch.dtype:
        return self._draft.dtype()

    def comparison(self) -> str:
        return self._random.choice(["<", "<=", "==", "!=", ">=", ">"])

    # Axes, and places along `dim`

    def dim(self) -> int:
        return self._axis(max(self._rank, 1))

    def other_dim(self) -> int:
        rank = max(self._rank, 1)
        return int(self["dim"] + self._random.randint(1, max(rank - 1, 1))) % rank

    def new_dim(self) -> int:
        return self._axis(self._rank + 1)

    def dims(self) -> list[int]:
        return self.permutation()[: self._random.randint(1, max(self._rank, 1))]

    def permutation(self) -> list[int]:
        return self._random.sample(range(self._rank), self._rank)

    def size(self) -> int:
        return int(self._shape[self["dim"]]) if self._shape else 1

    def position(self) -> int:
        return self._axis(max(self["size"], 1))

    def start(self) -> int:
        return self._random.randint(0, self["size"] // 2)

    def length(self) -> int:
        most = self["size"] - self["start"]
        return self._random.randint(min(most, int(self._random.random() < 0.9)), most)

    def before(self) -> str:
        return ":, " * int(self["dim"] % max(self._rank, 1))

    def slices(self) -> str:
        random = self._random
        items = [self._slice(size) for size in self._shape]
        cut = random.randint(0, max(self._rank - 1, 0))
        items = random.choice([items, items[: cut + 1], ["...", *items[cut:]]])
        if not items or random.random() < 0.15:
            items.insert(random.randint(0, len(items)), "None")
        return ", ".join(items)

    # Shapes

    def reshaped(self) -> list[int]:
        shape = self._factors(self._x.numel(), self._random.randint(1, 4))
        if self._x.numel() and self.flag():
            shape[self._random.randrange(len(shape))] = -1
        return [] if self._x.numel() == 1 and self.flag() else shape

    def factors(self) -> list[int]:
        return self._factors(self["size"], 2)

    def expanded(self) -> list[int]:
        shape = [1] * self._random.randint(0, 1) + self._shape
        return [self._draft.size() if size == 1 else size for size in shape]

    def repeats(self) -> list[int]:
        return self._random.choices([1, 1, 1, 1, 2, 2, 3, 0], k=self._rank + self.flag())

    def padding(self) -> list[int]:
        return self._random.choices([-1, 0, 1, 1, 2], k=self._random.choice([2, 4]))

    def margins(self) -> list[int]:
        """Circular padding that also crops may leave elements of PyTorch's result unwritten."""
        return [abs(side) for side in self.padding()]

    # Indices along `dim`

    def _index_count(self) -> int:
        return min(self._draft.size(), self["size"] * 2, 13)

    def index(self) -> str:
        return self._indices([self["_index_count"]], 0, self["size"])

    def index_list(self) -> list[int]:
        return [self.position() for _ in range(self.count())]

    def indices(self) -> str:
        """Two that broadcast, for axes from `dim` on, with or without an axis between them."""
        sizes = self._shape[self["dim"] :][: self._random.randint(2, 3)]
        if len(sizes) < 2:
            return self._indices([self.count(), self.count()], -self["size"], self["size"])
        first = self._indices([self.count(), 1], -sizes[0], sizes[0])
        last = self._indices([self.count()], -sizes[-1], sizes[-1])
        return ", ".join([first, *(":" for _ in sizes[2:]), last])

    def distinct(self) -> str:
        self._values["_index_count"] = count = min(self["_index_count"], self["size"])
        chosen = self._random.sample(range(self["size"]), count)
        return self._draft.new_indices(torch.tensor(chosen, dtype=torch.int64))

    def index_grid(self) -> str:
        return self._indices(self._grid(), 0, self["size"])

    def distinct_grid(self) -> str:
        grid = self._grid()
        keys = torch.tensor([self._random.random() for _ in range(math.prod(grid))])
        return self._draft.new_indices(keys.view(grid).argsort(self["dim"]))

    # Other operands

    def y(self) -> str:
        return self._tensor(self._part_of(self["expanded"]))

    def z(self) -> str:
        return self.y()

    def divisor(self) -> str:
        y = self.y()
        return f"({y} * {y} + 1){self._random.choice(['', '.neg()'])}"

    def mask(self) -> str:
        return self._tensor(self._part_of(self["expanded"]), torch.bool)

    def inner_mask(self) -> str:
        return self._tensor(self._shape if self.flag() else self._part_of(self._shape), torch.bool)

    def leading_mask(self) -> str:
        return self._tensor(self._shape[: self.count()], torch.bool)

    def scalar(self) -> str:
        return self._tensor([])

    def source(self) -> str:
        return self._tensor(self._part_of(self._shape))

    def sliced(self) -> str:
        return self._tensor(self._part_of(eval(f"x[{self['slices']}].shape", {"x": self._x})))

    def alike(self) -> str:
        return self._tensor(self._shape)

    def twin(self) -> str:
        return self._tensor(self._shape, self._x.dtype)

    def longer(self) -> str:
        return self._tensor(self._along(self._draft.size()))

    def rows(self) -> str:
        return self._tensor(self._along(self["_index_count"]), self._x.dtype)

    def selected(self) -> str:
        # `select_scatter` writes to a copy that has the subject's strides.
        _check_apart(self._x)
        return self._tensor(self._along(), self._x.dtype)

    def right(self) -> str:
        inner, batch = self._shape[-1:], self._part_of([self._draft.size(), *self._shape[:-2]])
        shape = [*batch, *inner, self._draft.size()] if self._random.random() < 0.8 else inner
        return self._tensor(shape, self._x.dtype)

    def _features(self) -> int:
        return self._draft.size()

    def weight(self) -> str:
        return self._tensor([self["_features"], *self._shape[-1:]], self._x.dtype)

    def bias(self) -> str:
        return self._tensor([self["_features"]], self._x.dtype)

    def _axis(self, count: int) -> int:
        return self._random.randrange(-count, count)

    def _slice(self, size: int) -> str:
        random = self._random
        if size and random.random() < 0.2:
            return str(self._axis(size))
        start = random.choice(["", "", random.randint(0, size // 2), -random.randint(1, size + 1)])
        stop = random.choice(["", "", "", random.randint(size // 2, size + 1), -1])
        return f"{start}:{stop}{random.choice(['', '', ':2', ':3'])}"

    def _factors(self, product: int, count: int) -> list[int]:
        factors = []
        for _ in range(count - 1):
            divisors = [d for d in range(1, (product or 3) + 1) if product % d == 0]
            factors.append(self._random.choice(divisors))
            product //= factors[-1]
        return self._random.sample([*factors, product], count)

    def _along(self, *sizes: int) -> list[int]:
        """The subject's shape, with these in the place of `dim`."""
        at = self["dim"] % max(self._rank, 1)
        return [*self._shape[:at], *sizes, *self._shape[at + 1 :]] if self._shape else []

    def _grid(self) -> list[int]:
        return [min(size, self._random.randint(1, 5)) for size in self._shape]

    def _indices(self, shape: list[int], low: int, high: int) -> str:
        if low >= high and 0 not in shape:
            raise Rejected("there is nothing to index")
        values = [self._random.randrange(low, high) for _ in range(math.prod(shape))]
        dtype = torch.int32 if self._random.random() < 0.1 else torch.int64
        return self._draft.new_indices(torch.tensor(values, dtype=dtype).view(shape))

    def _part_of(self, shape: Sequence[int]) -> list[int]:
        """A shape that broadcasts to this one."""
        dropped = self._random.choice([0, self._random.randint(0, len(shape))])
        return [1 if self._random.random() < 0.2 else size for size in shape[dropped:]]

    def _tensor(self, shape: list[int], dtype: torch.dtype | None = None) -> str:
        """Code for a tensor of this type: one that there is, a part of one, or a new leaf."""
        draft, random, count = self._draft, self._random, math.prod(shape)
        dtype = dtype or random.choice([self._x.dtype, None, None])
        typed = [name for name in draft.pool if dtype in (None, draft[name].dtype)]
        fitting = [name for name in typed if list(draft[name].shape) == shape]
        larger = [name for name in typed if draft[name].numel() >= count]
        if fitting and random.random() < 0.8:
            name = code = random.choice(fitting)
        elif larger and random.random() < 0.5:
            name = random.choice(larger)
            start = random.randint(0, draft[name].numel() - count)
            code = f"{name}.flatten()[{start}:{start + count}].view({shape})"
        else:
            return draft.new_leaf(shape, dtype or draft.dtype())
        # What a write reads from the elements that it changes depends on the order of its loop.
        return code + ".clone()" * (self._is_write and _overlap(draft[name], self._x))


def _positions(tensor: Tensor) -> set[int]:
    """Where its elements are in its storage."""
    if not tensor.numel():
        return set()
    storage = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())
    own = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return set(own.flatten().tolist())


def _check_apart(tensor: Tensor) -> None:
    if len(_positions(tensor)) < tensor.numel():
        raise Rejected("a write to elements that share memory has no one result")


def _overlap(a: Tensor, b: Tensor) -> bool:
    return memory_of(a) == memory_of(b) and not _positions(a).isdisjoint(_positions(b))
