"""The statements that programs are made of. Each `{field}` is a method of `Fields`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import TypeVar

from suites.random_programs.program import Rounding


@dataclass(frozen=True)
class Family:
    """`text` has a template on each line, in which `<a|b>` is one of `a` and `b`."""

    weight: int
    rounding: Rounding
    text: str
    is_write: bool = False

    @property
    def templates(self) -> list[str]:
        return [line.strip() for line in self.text.strip().splitlines()]


_F = TypeVar("_F", bound=Family)


def choose(random: Random, families: Sequence[_F]) -> tuple[_F, str]:
    """One of the families, by their weights, and one of its templates."""
    (family,) = random.choices(families, [family.weight for family in families])
    return family, random.choice(family.templates)


_VIEWS = """
    {x}[{slices}]
    {x}[{slices}]
    {x}[{slices}]
    {x}.select({dim}, {position})
    {x}.narrow({dim}, {start}, {length})
    {x}.transpose({dim}, {other_dim})
    {x}.permute({permutation})
    {x}.movedim({dim}, {other_dim})
    {x}.<t()|mT|squeeze()|flatten()|ravel()|contiguous()|detach()>
    {x}.<view|reshape>({reshaped})
    {x}.<view|reshape>({reshaped})
    {x}.flatten({dim})
    {x}.unflatten({dim}, {factors})
    {x}.expand({expanded})
    {x}.unsqueeze({new_dim})
    {x}.squeeze({dim})
    {x}.diagonal({offset}, {dim}, {other_dim})
    {x}.unfold({dim}, {length}, {count})
    {x}.<split|chunk|tensor_split>({count}, {dim})[<0|1|-1>]
    {x}.split([{start}, {size} - {start}], {dim})[<0|1>]
    {x}.unbind({dim})[{position}]
    {x}.<view_as|reshape_as|expand_as>({alike})
    {x}.contiguous(memory_format=torch.channels_last)
    torch.broadcast_tensors({x}, {y})[<0|1>]
"""

_COPIES = """
    {x}.clone(<|memory_format=torch.contiguous_format>)
    {x}.to({dtype})
    {x}.to({dtype})
    {x}.type_as({y})
    {x}.flip({dims})
    {x}.roll({offset}<|, {dim}>)
    {x}.rot90({offset}, [{dim}, {other_dim}])
    {x}.<repeat|tile>({repeats})
    {x}.repeat_interleave({count}<|, {dim}>)
    {x}.<tril|triu|diag|diag_embed>({offset})
    torch.cat([{x}, {longer}<|, {x}>], {dim})
    torch.cat([{longer}, {x}], {dim})
    torch.stack([{x}, {alike}<|, {x}>], {new_dim})
    F.pad({x}, {padding}, value={number})
    F.pad({x}, {padding}, "<reflect|replicate>")
    F.pad({x}, {margins}, "circular")
    torch.where({mask}, {x}, <{y}|{number}>)
    torch.where({mask}, <{y}|{number}>, <{x}|{number}>)
    {x}.masked_fill({mask}, <{number}|{scalar}>)
    {x}.index_select({dim}, {index})
    {x}[{before}<{index}|{index_list}|{indices}>]
    {x}.gather({dim}, {index_grid})
    {x}.scatter({dim}, {distinct_grid}, <{twin}|{number}>)
    {x}.index_fill({dim}, {index}, {number})
    {x}.index_copy({dim}, {distinct}, {rows})
    {x}.select_scatter({selected}, {dim}, {position})
    torch.<zeros_like|ones_like>({x}<|, dtype={dtype}>)
    torch.full_like({x}, {number})
    {x}.new_full({expanded}, {number})
    torch.arange({size}, dtype={dtype})
    torch.tensor({number}<|, dtype={dtype}>)
"""

_CHOICES = """
    {x} {comparison} <{y}|{y}|{number}|{fraction}>
    torch.<maximum|minimum|logical_and|logical_or|logical_xor>({x}, {y})
    {x}.<abs|relu|sign|floor|ceil|round|trunc|logical_not|bitwise_not>()
    {x}.clamp(<min=|max=><{number}|{y}>)
    {x}.clamp(<{number}, {number}|{y}, {z}>)
    {x}.<amax|amin>({dims}, {flag})
    {x}.<max|min>({dim}, {flag})[<0|1>]
    {x}.<max|min|median|argmax|argmin|any|all|count_nonzero>()
    {x}.<argmax|argmin|any|all>({dim}, {flag})
    {x}.<cummax|cummin>({dim})[<0|1>]
    {x}.sort(dim={dim}, descending={flag}, stable=True)[<0|1>]
    {x}.take_along_dim({alike}.argsort(dim={dim}, stable=True), {dim})
    F.max_pool1d({x}, {count}, 1)
    {x}.detach().topk({length}, {dim}, {flag})[0]
"""

# PyTorch's gradient of `addcmul` wraps a negative `value` round in the dtype of an unsigned factor.
_ARITHMETIC = """
    {x} <+|-|*> {y}
    {x} <+|-|*> {y}
    {y} <+|-|*> {x}
    {x} <+|-|*> {number}
    {number} <+|-|*> {x}
    {x}.<add|sub>({y}, alpha={number})
    {x}.<bitwise_and|bitwise_or|bitwise_xor>(<{y}|{number}>)
    {x}.<neg()|square()|pow(2)|pow(3)|pow(1)|pow(0)>
    {x}.addcmul({y}, {z}, value=abs({number}))
"""

_SUMS = """
    {x}.sum(<|dtype={dtype}>)
    {x}.sum({dims}, {flag})
    {x}.sum({dims}, {flag}, dtype={dtype})
    {x}.<prod|cumsum|cumprod|cumsum>({dim})
    {x}.diff(dim={dim})
    {x} @ {right}
    {x} @ <{right}|{x}.mT>
    F.linear({x}, {weight}<|, {bias}>)
    torch.tensordot({x}, {x}, ([{dim}], [{dim}]))
    torch.einsum("...i,...i->...", {x}, {twin})
    {x}.index_add({dim}, {index}, {rows})
    {x}.scatter_add({dim}, {index_grid}, {twin})
"""

_QUOTIENTS = """
    torch.<remainder|fmod>({x}, <{number}|{divisor}>)
    torch.div({x}, <{number}|{divisor}>, rounding_mode="<floor|trunc>")
"""

_APPROXIMATIONS = """
    {x} <+|*|/> {fraction}
    {x} / <{divisor}|{number}>
    {x}.<tanh|sigmoid|exp|sin|cos|atan|erf>()
    F.<gelu|silu|softplus>({x})
    ({x} * {x} + 1).<sqrt|rsqrt|log|reciprocal>()
    {x}.<mean|logsumexp>({dims}, {flag})
    {x}.var({dims}, correction=<0|1>, keepdim={flag})
    {x}.<softmax|log_softmax>({dim})
    {x}.lerp({twin}, {fraction})
"""

_OVERWRITES = """
    {x}.copy_({source})
    {x}.fill_(<{number}|{scalar}>)
    {x}.zero_()
    {x}[{slices}] = <{sliced}|{sliced}|{number}>
    {x}[{slices}] = <{sliced}|{sliced}|{number}>
    {x}[{before}{distinct}] = <{rows}|{number}|{scalar}>
    {x}[{before}<{indices}|{index_list}>] = {number}
    {x}[<{inner_mask}|{leading_mask}>] = <{number}|{scalar}>
    {x}.masked_fill_({inner_mask}, <{number}|{scalar}>)
    {x}.masked_scatter_({inner_mask}, {twin})
    {x}.index_fill_({dim}, {index}, {number})
    {x}.index_copy_({dim}, {distinct}, {rows})
    {x}.scatter_({dim}, {distinct_grid}, <{twin}|{number}>)
    {x}.diagonal({offset}, {dim}, {other_dim}).fill_({number})
    {x}.<tril_|triu_>({offset})
    {x}.copy_({x}.flip({dims}))
    with torch.no_grad(): {x}.copy_({source})
"""

_UPDATES = """
    {x}.<add_|sub_|mul_>(<{source}|{number}>)
    {x} <+|-|*>= <{source}|{number}>
    {x}[{slices}] <+|-|*>= <{sliced}|{number}>
    {x}[{before}{distinct}] <+|*>= <{rows}|{number}>
    {x}.add_({source}, alpha={number})
    {x}.<add_({x})|neg_()|cumsum_({dim})>
    {x}.select({dim}, 0).add_({x}.select({dim}, -1))
    {x}.transpose({dim}, {other_dim}).mul_({number})
    {x}.<bitwise_and_|bitwise_or_|bitwise_xor_>({source})
    {x}.index_add_({dim}, {index}, {rows})
    {x}.movedim({dim}, 0).index_put_(({index},), {rows}.movedim({dim}, 0), accumulate=True)
    {x}.scatter_add_({dim}, {index_grid}, {twin})
    torch.<add|mul>({twin}, {source}, out={x})
    with torch.no_grad(): {x}.add_({source})
"""

_CHOOSING_WRITES = """
    {x}.<relu_|abs_|floor_|sign_|logical_not_>()
    {x}.clamp_(<min=|max=><{number}|{source}>)
    {x}.<lt_|ge_|eq_|logical_or_>({source})
"""

_APPROXIMATE_WRITES = """
    {x}.<tanh_|sigmoid_|sin_>()
    {x}.<div_|mul_>({fraction})
"""

#: Those that give exact results for exact operands of few bits, and those that are smooth.
EXACT = [
    Family(2, Rounding.MOVES, _VIEWS),
    Family(3, Rounding.MOVES, _COPIES),
    Family(2, Rounding.CHOOSES, _CHOICES),
    Family(5, Rounding.ADDS, _ARITHMETIC),
    Family(3, Rounding.ADDS, _SUMS),
]
SMOOTH = [Family(1, Rounding.ADDS, _ARITHMETIC), Family(2, Rounding.APPROXIMATES, _APPROXIMATIONS)]

FAMILIES = [
    Family(28, Rounding.MOVES, _VIEWS),
    Family(16, Rounding.MOVES, _COPIES),
    Family(9, Rounding.CHOOSES, _CHOICES),
    Family(11, Rounding.ADDS, _ARITHMETIC),
    Family(9, Rounding.ADDS, _SUMS),
    Family(2, Rounding.TRUNCATES, _QUOTIENTS),
    Family(5, Rounding.APPROXIMATES, _APPROXIMATIONS),
    Family(13, Rounding.MOVES, _OVERWRITES, is_write=True),
    Family(13, Rounding.ADDS, _UPDATES, is_write=True),
    Family(3, Rounding.CHOOSES, _CHOOSING_WRITES, is_write=True),
    Family(1, Rounding.APPROXIMATES, _APPROXIMATE_WRITES, is_write=True),
]
