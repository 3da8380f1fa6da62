"""Options in the form that the compiler takes."""

import json
from collections.abc import Collection

import torch

from poptile import _native
from poptile._options import Options
from poptile._target import default_target_text
from poptile.enums import OutputMode

_OUTPUT_MODES = {
    OutputMode.All: "all",
    OutputMode.Final: "final",
    OutputMode.Sum: "sum",
    OutputMode.EveryN: "every",
}


def settings_of(options: Options, training: str | None, has_blocks: bool) -> str:
    """The JSON for `Graph.compile`. Blocks are pipelined unless the options say otherwise."""
    target, precision = options._target_text, options.Precision
    mode = _OUTPUT_MODES.get(options.output_mode, "all" if training is None else "final")
    strategy, default = options.execution_strategy, "pipelined" if has_blocks else None
    return json.dumps(
        {
            "target": default_target_text(options.ipu_version) if target is None else target,
            "iterations": options.device_iterations,
            "output_mode": (mode, options.output_return_period),
            "finest_split": options.finest_split,
            "skipped_passes": options.skipped_passes,
            "overflow": precision.overflow,
            "traps": precision.enable_floating_point_exceptions,
            "stochastic_rounding": precision.enable_stochastic_rounding,
            "partials": "f16" if precision.partials_type == torch.float16 else "f32",
            "half": precision.compute_type == torch.float16,
            "keep_f32": precision.keep_float32,
            "training": training,
            "anchors": [
                (name, _OUTPUT_MODES.get(own_mode), period)
                for name, own_mode, period in options.anchored_tensors.values()
            ],
            "memory_proportions": options.available_memory_proportion,
            "ipus": options.ipu_count,
            "execution": default if strategy is None else strategy._execution,
            "replicas": options.replication_factor,
            "broadcast_buffers": options.broadcast_buffers,
            "process": (options.Distributed.process_id, options.Distributed.num_processes),
            **options.TensorLocations._settings(),
        }
    )


def differing_settings(old: str, new: str, ignored: Collection[str] = ()) -> str:
    """Words for each setting that both have and that differs, apart from the optimizer's."""
    first, second = json.loads(old), json.loads(new)
    changes = []
    if _native.whole_target(first["target"]) != _native.whole_target(second["target"]):
        changes.append("the target differs")
    for key in sorted(first.keys() & second.keys() - {"target", "training", *ignored}):
        if first[key] != second[key]:
            changes.append(f"{key} is {second[key]}, and was {first[key]}")
    return "; ".join(changes)
