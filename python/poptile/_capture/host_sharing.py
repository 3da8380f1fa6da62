"""State that both a CPU block and the rest of `forward` use.

The block has the host's values, and the device its own. They are brought together only between
calls, so within one, neither may change what the other reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from poptile._capture.held import tables
from poptile._capture.tracer import Tracer
from poptile._errors import Error


class Sharing:
    """What one CPU block reads of the model."""

    def __init__(self, tracer: Tracer, name: str, reads: Mapping[str, object]) -> None:
        """`reads` has the block's attributes by path. It is refused if one has changed by now."""
        self._name, self._reads = name, reads
        self._on_device: dict[str, Tensor] = {}
        self._refuse_changed(tracer, is_repeated=False)
        tracer.at_end.append(lambda batches: self._finish(tracer, batches))

    @contextmanager
    def unchanged(self, failure: Callable[[str], Error]) -> Iterator[None]:
        """Around a real call of the block, which may write to nothing that the device has."""
        versions = {path: tensor._version for path, tensor in self._on_device.items()}
        yield
        for path, tensor in self._on_device.items():
            if tensor._version != versions[path]:
                raise failure(f"writes to `{path}`, which the device uses too; return the value")

    def _finish(self, tracer: Tracer, batches: int) -> None:
        if batches > 1:
            self._refuse_changed(tracer, is_repeated=True)
        for path, value in self._reads.items():
            held = tracer.held.get(value) if isinstance(value, Tensor) else None
            if held is not None and held.is_used and not held.tensor.is_inference():
                self._on_device[path] = held.tensor

    def _refuse_changed(self, tracer: Tracer, is_repeated: bool) -> None:
        """If the block `is_repeated` in a call, it would also miss the updates of training."""
        changed = {change.label for change in tracer.watch.changes()}
        for path, _, table, key in tables(tracer.held.root):
            if table[key] is not self._reads.get(path, table[key]):
                changed.add(path)
        for path, value in self._reads.items():
            held = tracer.held.get(value) if isinstance(value, Tensor) else None
            if held is not None and held.is_used:
                is_trained = is_repeated and tracer.passes_gradient([held.fake])
                if is_trained or tracer.is_written(held.fake):
                    changed.add(path)
            if path in changed:
                raise tracer.refuse(
                    f"the CPU block `{self._name}` reads `{path}`, which the device changes during "
                    "the call; pass it to the block as an argument"
                )
