"""Several captures of one module as the entries of one program, which share its weights."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from poptile import _native
from poptile._capture import Dependencies
from poptile._capture.effects import Effects
from poptile._errors import Error
from poptile._guards import AllGuards
from poptile._options import Options
from poptile._program import Interface
from poptile._strategies import unpipelined
from poptile.enums import OutputMode


def options_for_entries(options: Options) -> Options:
    """Each run of an entry is one batch for each replica, and the replicas keep their own state."""
    if options.synthetic_data or options.input_group_size > 1:
        raise Error("generate needs each replica's own tokens: no synthetic data or input groups")
    plain = options.clone().deviceIterations(1).broadcastBuffers(False)
    return plain._set(output_mode=OutputMode.Default, anchored_tensors={})


def joined(captures: Mapping[str, Interface]) -> Interface:
    """The weights are laid out for the last entry, which is taken to run most often."""
    weights: dict[str, Callable[[], Tensor]] = {}
    for part in captures.values():
        if part.effects != Effects():
            labels = [part.effects.unsettled, *(it.label for it in part.effects.in_python)]
            label = next((f"`{it}`" for it in labels if it), "an attribute or a container")
            raise Error(
                f"forward or a hook changes {label}, which generate on the device cannot follow. "
                "If that happens only in a first call, call the model once on the host"
            )
        for key, find in part.weights.items():
            if key in weights and key not in part.state and not _is_same(weights[key](), find()):
                raise Error(f"the programs of generate close over different tensors as `{key}`")
        weights |= part.weights
    parts = list(captures.values())
    state = frozenset().union(*(part.state for part in parts))
    # No memory is taken for the state until the program is loaded.
    weights |= {
        name: cache(partial(torch.zeros_like, weights[name](), device="cpu")) for name in state
    }
    settings = json.loads(parts[0].settings)
    settings["execution"] = unpipelined(settings["execution"])
    graphs = [(name, part.graph) for name, part in captures.items() if part.graph is not None]
    needs = [part.dependencies for part in parts]
    return replace(
        parts[0],
        weights=weights,
        state=state,
        host_functions={k: v for part in parts for k, v in part.host_functions.items()},
        settings=json.dumps(settings),
        dependencies=Dependencies(
            AllGuards([it.guards for it in needs]),
            [mode for it in needs for mode in it.modes],
            next((it.volatile for it in needs if it.volatile), None),
        ),
        graph=_native.Graph.of_entries(graphs[::-1], json.dumps(settings)),
        written=frozenset().union(*(part.written for part in parts)) - state,
    )


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.dtype == second.dtype and first.equal(second))
