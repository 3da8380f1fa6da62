"""Where the chip's weights live on the host, and whether the chip still has their values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from poptile import _native
from poptile._tensors import is_plain, memory_between, write

Reader = Callable[[str], Tensor]
"""Gives a new tensor with the chip's value of a weight."""


class Home:
    """The place on the host that has one weight's true value."""

    def __init__(self, name: str, find: Callable[[], Tensor | None]) -> None:
        self.name = name
        self.find = find
        """The tensor that is there now. Without one, the weight has the program's first value."""

    def for_device(self, host: Tensor) -> Tensor:
        """What `find` gave, as the chip holds it."""
        return host

    def takes_bytes(self, host: Tensor) -> bool:
        """Whether `store` would only copy the chip's bytes into `host`."""
        return is_plain(host) and host.numel() > 0

    def store(self, read: Reader) -> None:
        """Takes the chip's value."""
        host = self.find()
        assert host is not None
        write(host, read(self.name))


class _Mark(NamedTuple):
    """A host tensor at one moment."""

    # The session reads frozen weights again where it first found them, so a move is a change.
    place: tuple[object, ...]
    contents: object


class Uploads:
    """Remembers what a session was last given, or has last given back."""

    def __init__(self, compares: bool) -> None:
        """Unless it `compares` their bytes, it trusts the tensors' counts of writes."""
        self._compares = compares
        # `None` where the chip has a value that the host does not.
        self._marks: dict[str, _Mark | None] = {}
        self._memory: dict[str, tuple[tuple[object, ...], memoryview]] = {}

    def look(self, hosts: Mapping[str, Tensor]) -> dict[str, _Mark]:
        """The tensors as they are now."""
        places, contents = {}, {}
        for name, host in hosts.items():
            places[name] = place = host.data_ptr(), host.dtype, host.shape, host.stride()
            if name not in self._memory or self._memory[name][0] != place:
                self._memory[name] = place, memory_between(host)
            if not self._compares and not host.is_inference():
                contents[name] = host._version
        hashed = [name for name in hosts if name not in contents]
        digests = _native.digests([self._memory[name][1] for name in hashed])
        contents.update(zip(hashed, digests, strict=True))
        return {name: _Mark(place, contents[name]) for name, place in places.items()}

    def differing(self, marks: Mapping[str, _Mark]) -> list[str]:
        return [name for name, mark in marks.items() if self._marks.get(name) != mark]

    def has_any(self, names: Iterable[str]) -> bool:
        """Whether the chip has other than the first value for any of these."""
        return any(name in self._marks for name in names)

    def note(self, marks: Mapping[str, _Mark]) -> None:
        """The chip has these values."""
        self._marks.update(marks)

    def doubt(self, names: Iterable[str] | None = None) -> None:
        """The chip may not have the host's values of these, or of any."""
        self._marks.update(dict.fromkeys(self._marks if names is None else names))

    def download(self, session: _native.Session, homes: Iterable[Home], read: Reader) -> None:
        """Gives the homes the chip's values."""
        homes, direct = list(homes), {}
        for home in homes:
            if (host := home.find()) is not None and home.takes_bytes(host):
                direct[home.name] = host
            else:
                home.store(read)
        session.read_into([(name, self._bytes_of(name, host)) for name, host in direct.items()])
        # Autograd then notices that a value which it has saved is gone, as after a step.
        torch.autograd.graph.increment_version(list(direct.values()))
        hosts = {home.name: home.find() for home in homes}
        self.note(self.look({name: host for name, host in hosts.items() if host is not None}))
        for name in (name for name, host in hosts.items() if host is None):
            self._marks.pop(name, None)

    def _bytes_of(self, name: str, host: Tensor) -> memoryview:
        place, memory = self._memory.get(name, ((), None))
        is_known = place == (host.data_ptr(), host.dtype, host.shape, host.stride())
        return memory if is_known and memory is not None else memory_between(host)
