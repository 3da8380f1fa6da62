"""A call's signature and the structure of its outputs, as JSON."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptile._arguments import Container, Signature, TensorType
from poptile._capture import outputs
from poptile._fingerprint import Fingerprint
from poptile._saved.values import decode, encode
from poptile._structure import parts_of
from poptile._tensors import DTYPES, dtype_name


@dataclass(frozen=True, eq=False)
class _Described:
    """Stands for a part of a signature whose class is not at hand."""

    key: Any
    text: str = field(compare=False)

    def __eq__(self, other: object) -> bool:
        return bool(self.key == _key(other))

    def __str__(self) -> str:
        return self.text


def _key(part: object) -> Any:
    match part:
        case _Described():
            return part.key
        case TensorType():
            return {"dtype": dtype_name(part.dtype), "shape": list(part.shape)}
        case Container():
            return {"kind": part.kind.__name__, "selectors": part.selectors}
        case Fingerprint():
            names = [getattr(code, "__qualname__", repr(code)) for code in part.code]
            return {"digest": hashlib.sha256(part.state).hexdigest(), "code": names}
    return {"literal": part}


def describe_signature(signature: Signature) -> list[Any]:
    return [[path, _key(part), str(part)] for path, part in signature.items()]


def restore_signature(described: list[Any]) -> Signature:
    return {
        path: TensorType(DTYPES[key["dtype"]], torch.Size(key["shape"]))
        if "dtype" in key
        else _Described(key, text)
        for path, key, text in described
    }


class Record(dict[Any, Any]):
    """Stands for a mapping of the model's own class, whose items are also its attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: object) -> Any:
        # Hugging Face's outputs can be indexed as tuples.
        if isinstance(key, int):
            return list(self.values())[key]
        raise KeyError(key)


def describe_outputs(value: Any, positions: Mapping[int, int]) -> Any:
    """`positions` has the output that each tensor is, by its id."""
    if isinstance(value, Tensor):
        return {"output": positions[id(value)]}
    parts = parts_of(value)
    if parts is None:
        if tensors := outputs.flatten(value)[0]:
            return describe_outputs(tuple(tensors), positions)
        return {"value": encode(value)}
    items = [describe_outputs(part, positions) for _, part in parts]
    if isinstance(value, Mapping):
        kind = "dict" if type(value) is dict else "record"
        return {"kind": kind, "items": items, "keys": [encode(key) for key in value]}
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return {"kind": "list" if isinstance(value, list) else "tuple", "items": items}
    kind = "namedtuple" if isinstance(value, tuple) else "namespace"
    return {"kind": kind, "items": items, "keys": [selector[1:] for selector, _ in parts]}


def restore_outputs(described: Any, tensors: Sequence[Tensor]) -> Any:
    if "output" in described:
        return tensors[described["output"]]
    if "value" in described:
        return decode(described["value"])
    kind, items = described["kind"], [restore_outputs(x, tensors) for x in described["items"]]
    if kind in ("list", "tuple"):
        return items if kind == "list" else tuple(items)
    keyed = dict(zip(map(decode, described["keys"]), items, strict=True))
    if kind == "namedtuple":
        # This refuses a field that is no identifier, so no name becomes code.
        make: Any = NamedTuple
        return make("Outputs", [(key, Any) for key in keyed])(*items)
    return SimpleNamespace(**keyed) if kind == "namespace" else _MAPPINGS[kind](keyed)


_MAPPINGS: Mapping[str, type[dict[Any, Any]]] = {"dict": dict, "record": Record}
