"""The suite `modules`: `module_db` in f32.

The variant `train` has the modules that differ in training mode, on the samples that draw nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from suites import inference
from suites.call import run_eagerly
from suites.case import Case, Key, Sample


def cases() -> Iterator[Case]:
    from torch.testing._internal.common_modules import module_db

    for variant in ("f32", "train"):
        for info in module_db:
            if variant == "f32" or info.train_and_eval_differ:
                key = Key("modules", variant, info.name.removeprefix("nn."))
                samples = partial(_samples, info, variant == "train")
                yield Case(key, samples, inference.check, may_use_f64=True)


def _samples(info: Any, training: bool) -> Iterator[Sample]:
    for each in info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=False, training=training
    ):
        made, called = each.constructor_input, each.forward_input
        if called is None:
            continue
        module = info.module_cls(*made.args, **made.kwargs).float().train(training)
        if info.is_lazy:
            module(*called.args, **called.kwargs)
        fixed = [x.batch_sizes for x in called.args if isinstance(x, PackedSequence)]
        sample = Sample(module, called.args, called.kwargs, fixed)
        if not (training and _draws(sample)):
            yield sample


def _draws(sample: Sample) -> bool:
    before = torch.get_rng_state()
    run_eagerly(sample)
    return not torch.equal(before, torch.get_rng_state())
