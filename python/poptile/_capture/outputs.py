"""Takes the tensors out of what `forward` returns, and puts each call's results in their places.

The structure may be any object, such as a Hugging Face cache. Python's protocol for taking one
apart and making another like it is `pickle`, so the structure is kept as a pickle with holes for
its tensors.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from torch import Tensor

from poptile._capture.counts import SYMBOLIC
from poptile._errors import Error
from poptile._template import Template


def flatten(returned: object) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], object]]:
    """The distinct tensors in `returned`, and a function that makes its like around others."""
    if isinstance(returned, Tensor):
        return [returned], operator.itemgetter(0)
    template = Template(returned, "returns", _is_hole, lambda _: False)
    return template.holes, template.fill


def _is_hole(value: object) -> bool:
    if isinstance(value, SYMBOLIC):
        raise Error("forward returns a size that depends on data; return `torch.tensor(size)`")
    return isinstance(value, Tensor)
