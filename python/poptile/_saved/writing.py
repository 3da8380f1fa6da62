"""Writing a program to a file."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from poptile import _capture, _native
from poptile._arguments import Parameters
from poptile._device import Device
from poptile._errors import Error
from poptile._logging import logger
from poptile._options import Options
from poptile._program import Program
from poptile._random_state import RANDOM_STATE
from poptile._saved import calls, modules
from poptile._saved.values import describe_optimizer, describe_options, encode
from poptile._tensors import to_native

# The names of attachments.
DESCRIPTION, PICKLE = "python.json", "python.pickle"


def this_capturer() -> str:
    """Equal in two processes only if they capture any module as the same graph."""
    digest = hashlib.sha256(f"{_native.BUILD} {torch.__version__}".encode())
    for source in sorted(Path(_capture.__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def checked_path(filename: object) -> str:
    if not isinstance(filename, str | os.PathLike):
        raise Error(f"the name of a file is needed, but got {filename!r}")
    return os.fsdecode(filename)


def write_file(
    filename: str | os.PathLike[str],
    program: Program,
    device: Device,
    module: nn.Module,
    options: Options,
    parameters: Parameters,
    *,
    modes: Mapping[int, bool],
    python_state: str | None,
    capturer: str | None,
    pickles_model: bool,
    saves_random_state: bool,
) -> None:
    """`python_state` names what only the model's code can follow from call to call, if anything.

    `capturer` is that of the file which `program` is from, if it is from one.
    """
    path, interface, plan = checked_path(filename), program.interface, program.plan
    values = device.values(program)
    if not saves_random_state:
        values.pop(RANDOM_STATE, None)
    attachments: dict[str, Tensor] = {}
    names = {id(tensor): name for name, tensor in values.items()}

    def store(tensor: Tensor) -> str:
        if id(tensor) not in names:
            names[id(tensor)] = f"python.tensor.{len(attachments)}"
            attachments[names[id(tensor)]] = tensor
        return names[id(tensor)]

    count = len(program.executable.output_names) - len(interface.anchors)
    holes = [torch.empty(0) for _ in range(count)]
    needs = interface.layout_needs
    description = {
        "capturer": capturer or this_capturer(),
        "parameters": encode(vars(parameters)),
        "signature": calls.describe_signature(interface.signature),
        "outputs": calls.describe_outputs(
            interface.rebuild(holes), {id(hole): at for at, hole in enumerate(holes)}
        ),
        "autocast": encode(interface.autocast),
        "strided_inputs": list(interface.strided_inputs),
        "layout_needs": needs and [needs.op, sorted(needs.at_start)],
        "anchors": list(interface.anchors),
        "host_functions": list(interface.host_functions),
        "is_in_training_mode": interface.is_in_training_mode,
        "modes": {path: modes[id(part)] for path, part in module.named_modules()},
        "python_state": python_state or interface.dependencies.volatile,
        "training": program.training,
        "settings": interface.settings,
        "weights": list(interface.weights),
        "tensors": modules.describe_tensors(module, store),
        "options": describe_options(options),
        "optimizer": plan and describe_optimizer(plan.optimizer, module, store),
        "has_random_state": RANDOM_STATE in values,
    }
    blobs = {DESCRIPTION: json.dumps(description).encode()}
    if pickles_model and not isinstance(module, modules.StandIn):
        portable = options.clone()._set(cache_path=None, profile_dir=None, target_name=None)
        try:
            blobs[PICKLE] = modules.pickled(module, portable, store)
        except Exception as error:  # `__reduce__` may raise anything.
            logger.warning(
                "%s is saved without the module's code, which cannot be pickled: %s", path, error
            )
    attachments |= device.replica_buffers
    attached = {name: to_native(tensor) for name, tensor in attachments.items()}
    attached |= {name: ("u8", [len(blob)], memoryview(blob)) for name, blob in blobs.items()}
    weights = {name: to_native(value) for name, value in values.items()}
    _native.save(program.executable, path, weights, attached, program.training)
