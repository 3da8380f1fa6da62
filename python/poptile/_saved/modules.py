"""The user's module in a file: its tensors for a stand-in, and a pickle for those who trust it."""

import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from poptile._errors import Error
from poptile._options import Options


class StandIn(nn.Module):
    """Holds the weights of a loaded model under their names, and none of its code."""

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise Error(
            "a loaded model has no code, so it runs only as it was compiled. Load it with "
            "trusted=True, or wrap the module itself"
        )


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    parameters = module.named_parameters(remove_duplicate=False)
    named = [*parameters, *module.named_buffers(remove_duplicate=False)]
    return ((path, x) for path, x in named if x.layout is torch.strided and x.is_cpu)


def _describe(tensor: Tensor, store: Callable[[Tensor], str]) -> dict[str, Any]:
    is_parameter = isinstance(tensor, nn.Parameter)
    return {"tensor": store(tensor), "parameter": is_parameter, "grad": tensor.requires_grad}


def describe_tensors(module: nn.Module, store: Callable[[Tensor], str]) -> list[Any]:
    """The path of each parameter and buffer, its description, and whether a state dict has it."""

    def is_persistent(path: str) -> bool:
        owner, _, key = path.rpartition(".")
        found = module.get_submodule(owner) if owner else module
        return key not in getattr(found, "_non_persistent_buffers_set", ())

    return [[path, _describe(x, store), is_persistent(path)] for path, x in _named_tensors(module)]


class Restorer:
    """Makes each tensor of the file once, so that tied weights stay tied."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._parameters: dict[str, Tensor] = {}

    def __call__(self, described: Mapping[str, Any]) -> Tensor:
        name = described["tensor"]
        if not described["parameter"]:
            return self._tensors[name]
        if name not in self._parameters:
            self._parameters[name] = nn.Parameter(self._tensors[name], described["grad"])
        return self._parameters[name]


def stand_in(described: list[Any], restore: Restorer) -> StandIn:
    root = StandIn()
    for path, entry, is_persistent in described:
        *owners, key = path.split(".")
        module: nn.Module = root
        try:
            for owner in owners:
                if owner not in module._modules:
                    module.add_module(owner, nn.Module())
                module = module.get_submodule(owner)
            if isinstance(tensor := restore(entry), nn.Parameter):
                module.register_parameter(key, tensor)
            else:
                module.register_buffer(key, tensor, is_persistent)
        except KeyError:
            # No module can have such a name, as ONNX allows. The weight keeps the file's value.
            continue
    return root


def pickled(module: nn.Module, options: Options, store: Callable[[Tensor], str]) -> bytes:
    """The module's tensors are referred to, not copied."""
    own, file = {id(tensor) for _, tensor in _named_tensors(module)}, io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> object:
            return _describe(value, store) if id(value) in own else None

    Pickler(file, protocol=4).dump((module, options))
    return file.getvalue()


def unpickled(data: bytes, restore: Restorer) -> tuple[nn.Module, Options]:
    """This runs whatever code the pickle names."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, described: Any) -> Tensor:
            return restore(described)

    module, options = Unpickler(io.BytesIO(data)).load()
    return module, options
