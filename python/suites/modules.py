"""The suite `modules`: `module_db` in f32 and f16.

The variants `train` and `grad-train` have the modules that differ in training mode. The second has
only the samples that draw nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from suites import gradients, half, random_draws
from suites.case import Case, Key, Sample


def cases() -> Iterator[Case]:
    from torch.testing._internal.common_modules import module_db

    for training in (False, True):
        for info in module_db:
            if not training or info.train_and_eval_differ:
                name, samples = info.name.removeprefix("nn."), partial(_samples, info, training)
                key = Key("modules", "train" if training else "f32", name)
                yield Case(key, partial(samples, False), random_draws.check, may_use_f64=True)
                half_variant = "f16-train" if training else "f16"
                yield half.case("modules", name, partial(samples, False), half_variant)
                variant = "grad-train" if training else gradients.VARIANT
                yield gradients.case("modules", name, partial(samples, True), variant)


def _samples(info: Any, training: bool, requires_grad: bool) -> Iterator[Sample]:
    for each in info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=requires_grad, training=training
    ):
        made, called = each.constructor_input, each.forward_input
        if called is None:
            continue
        module = info.module_cls(*made.args, **made.kwargs).float().train(training)
        if info.is_lazy:
            module(*called.args, **called.kwargs)
        fixed = [x.batch_sizes for x in called.args if isinstance(x, PackedSequence)]
        sample = Sample(module, called.args, called.kwargs, fixed)
        if not (training and requires_grad and gradients.draws(sample)):
            yield sample
