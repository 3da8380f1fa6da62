"""Options in the form that the compiler takes: the fields of `poptile_plan::Options`, as JSON."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from poptile import _native
from poptile._options import Options
from poptile._target import default_target_text
from poptile._tensors import dtype_name
from poptile.enums import OutputMode

CAPTURED = ("execution", "overlapped", "weight_groups")
"""The settings that depend on what a capture finds."""


def settings_of(
    options: Options,
    training: str | None,
    has_blocks: bool,
    overlapped: Sequence[Sequence[int]] = ((), ()),
    weight_groups: Mapping[str, object] | None = None,
) -> str:
    """The JSON for `Graph.compile`. Blocks are pipelined unless the options say otherwise.

    `overlapped` has the positions of the inputs, and of the outputs, that are marked for overlap.
    """
    target, precision = options._target_text, options.Precision
    mode = _mode(options.output_mode, options.output_return_period)
    strategy, default = options.execution_strategy, "pipelined" if has_blocks else None
    anchors = options.anchored_tensors.values()
    replication = {
        "replicas": options.replication_factor,
        "processes": options.Distributed.num_processes,
        "process": options.Distributed.process_id,
        "broadcast_buffers": options.broadcast_buffers,
        "least_sharded": options.TensorLocations._least_sharded(),
    }
    purpose = {
        "training": training and json.loads(training),
        "anchors": [name for name, _, _ in anchors],
        "stochastic_rounding": precision.enable_stochastic_rounding,
        "partials": "F16" if precision.partials_type == torch.float16 else "F32",
        "precision": dtype_name(precision.compute_type),
        "keep_f16": precision.keep_float16,
        "keep_f32": precision.keep_float32,
        "replication": replication,
        "weight_groups": weight_groups or {},
        "passes": {"skipped": options.skipped_passes},
    }
    return json.dumps(
        {
            "target": default_target_text(options.ipu_version) if target is None else target,
            "purpose": purpose,
            "floats": {
                "overflow": precision.overflow.title(),
                "traps": precision.enable_floating_point_exceptions,
            },
            "device_iterations": options.device_iterations,
            "output_mode": mode or ("All" if training is None else "Final"),
            "anchor_modes": [_mode(mode, period) for _, mode, period in anchors],
            "finest_split": options.finest_split,
            "memory_proportions": options.available_memory_proportion,
            "ipus": None if options.ipu_count in (1, "auto") else options.ipu_count,
            "finds_ipus": options.ipu_count == "auto",
            "tensor_parallel": options.tensor_parallel if options.tensor_parallel > 1 else None,
            "execution": default if strategy is None else strategy._execution,
            "off_chip": options.TensorLocations._off_chip(strategy._off_chip() if strategy else ()),
            "io_tiles": options.TensorLocations.num_io_tiles,
            "overlapped": overlapped,
            "input_group": options._input_group,
            "synthetic_data": options.synthetic_data,
        }
    )


def _mode(mode: OutputMode, period: int) -> object:
    if mode is OutputMode.EveryN:
        return {"Every": period}
    return None if mode is OutputMode.Default else mode.name


def differing_settings(old: str, new: str, ignored: Collection[str] = ()) -> str:
    """Words for each setting that differs, apart from the optimizer's."""
    first, second = _flat(json.loads(old)), _flat(json.loads(new))
    changes = []
    if _native.whole_target(first["target"]) != _native.whole_target(second["target"]):
        changes.append("the target differs")
    for key in sorted(first.keys() - {"target", "training", *ignored}):
        if first[key] != second[key]:
            changes.append(f"{key} is {second[key]}, and was {first[key]}")
    return "; ".join(changes)


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    for group in ("purpose", "floats", "replication", "passes"):
        settings |= settings.pop(group)
    return settings
