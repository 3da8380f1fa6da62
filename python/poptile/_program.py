"""A model compiled for one signature."""

import itertools
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from poptile import _loss_scale, _native
from poptile._arguments import Arguments, Signature
from poptile._capture import InputSpec, autocast, capture
from poptile._capture.layouts import LayoutNeeds
from poptile._errors import DoesNotFitError, Error, error_context
from poptile._logging import backend_logger, logger
from poptile._options import Options
from poptile._progress import Progress
from poptile._random_state import RANDOM_STATE
from poptile._review import Review, review_of
from poptile._settings import settings_of
from poptile._strategies import Placer
from poptile._tensors import from_native, to_native, write
from poptile._training_plan import TrainingPlan

_STAGES = ("aten", "functional", "ir", "optimized", "tiles", "profile")


class Results(NamedTuple):
    """What a call gives."""

    outputs: object
    anchored: dict[str, Tensor]


@dataclass(frozen=True)
class Interface:
    """What it takes to call a compiled model. A capture gives it, or a saved executable."""

    signature: Signature
    autocast: torch.dtype | None
    strided_inputs: Sequence[bool]
    weights: Mapping[str, Callable[[], Tensor]]
    host_functions: "Mapping[str, _native._HostFunction]"
    rebuild: Callable[[Sequence[Tensor]], object]
    layout_needs: LayoutNeeds | None
    anchors: Sequence[str]
    is_in_training_mode: bool
    training: str | None
    settings: str
    """The options to compile under."""
    graph: _native.Graph | None = None
    """A saved executable has none."""
    decomposed: frozenset[str] = frozenset()


def captured(
    module: nn.Module, arguments: Arguments, options: Options, plan: TrainingPlan | None
) -> Interface:
    """Records a call."""
    batches, placer = options._batches, Placer(options.execution_strategy)
    anchored = {name for name, _, _ in options.anchored_tensors.values()}
    inputs = [
        _input_spec(name, tensor, batches, f"Gradient___{name}" in anchored)
        for name, tensor in zip(arguments.names, arguments.tensors, strict=True)
    ]
    found = capture(
        module,
        lambda tensors: arguments.call(module, tensors),
        inputs,
        training=plan is not None,
        placer=placer,
    )
    training, weights = None, frozenset(found.graph.weights)
    if plan is not None:
        _ensure_apart(module, plan)
        plan.warn_of_lacking(weights)
        training = _training_json(plan, weights, options.Training.automatic_loss_scaling)
    return Interface(
        signature=arguments.signature,
        autocast=autocast.current(),
        strided_inputs=[spec.is_strided for spec in inputs],
        weights={name: read for name, read in found.weights.items() if name in weights},
        host_functions=found.host_functions,
        rebuild=found.rebuild,
        layout_needs=found.layout_needs,
        anchors=list(options.anchored_tensors),
        is_in_training_mode=module.training,
        training=training,
        settings=settings_of(options, training, placer.is_used),
        graph=found.graph,
        decomposed=found.decomposed,
    )


def compiled(
    interface: Interface, options: Options, name: str, progress: Progress | None
) -> _native.Executable:
    """Compiles what has been captured, or takes it from the cache."""
    graph, settings = interface.graph, interface.settings
    assert graph is not None
    cache = options.cache_path or os.environ.get("POPTORCH_CACHE_DIR") or None
    try:
        executable = graph.compile(settings, progress, cache)
    except DoesNotFitError:
        if options.profile_dir is not None:
            _save_profile(review_of(graph, settings, name), options.profile_dir)
        raise
    if options.profile_dir is not None:
        _save_profile(Review(executable.review(name), graph, settings), options.profile_dir)
    # At DEBUG, the back end has logged the stages as it made them.
    if logger.isEnabledFor(logging.DEBUG) and not backend_logger.isEnabledFor(logging.DEBUG):
        for stage in _STAGES:
            logger.debug("stage %s:\n%s", stage, executable.stage(stage))
    return executable


class Program:
    """An executable, and what it takes to call it. It holds none of the call's tensors."""

    def __init__(
        self,
        executable: _native.Executable,
        interface: Interface,
        options: Options,
        plan: TrainingPlan | None,
    ) -> None:
        self.executable, self.interface, self._plan = executable, interface, plan
        self._scales_loss = options.Training.automatic_loss_scaling
        self.training = interface.training
        """The optimizer's settings, for a session."""
        names = (name for name in executable.weights if name in interface.weights)
        self.weights = {name: interface.weights[name] for name in names}
        self.draws = RANDOM_STATE in executable.weights
        self._changed_inputs = executable.updated_inputs

    def review(self, name: str) -> Review:
        """This compile, to look at."""
        return Review(self.executable.review(name), self.interface.graph, self.interface.settings)

    def fits(self, arguments: Arguments) -> bool:
        """Whether this program computes the call."""
        is_alike = (
            arguments.fits(self.interface.signature)
            and autocast.current() == self.interface.autocast
        )
        return is_alike and not self._newly_strided(arguments)

    def adopt(self, plan: TrainingPlan | None) -> bool:
        """Takes the plan's settings, unless they need another program."""
        if plan is not None and plan is not self._plan:
            training = _training_json(plan, frozenset(self.interface.weights), self._scales_loss)
            if self.training is None or not _native.has_same_form(self.training, training):
                return False
            self._plan, self.training = plan, training
        return True

    def differences(self, arguments: Arguments) -> list[str]:
        """A line for each way in which the call does not fit."""
        if not arguments.fits(self.interface.signature):
            return arguments.differences(self.interface.signature)
        if (dtype := autocast.current()) != self.interface.autocast:
            wanted = self.interface.autocast
            return [f"autocast: compiled for {wanted or 'none'}, but got {dtype or 'none'}"]
        return [
            f"{name}: the model changes it in place, and was compiled for a contiguous tensor, "
            "but got one that is not"
            for name in self._newly_strided(arguments)
        ]

    def run(self, session: _native.Session, arguments: Arguments) -> Results:
        """Computes a call that fits, and writes the inputs that it changes back."""
        tensors = arguments.tensors
        if self.interface.layout_needs is not None:
            self.interface.layout_needs.check(arguments.names, tensors)
        for position in self._changed_inputs:
            _ensure_writable(position, arguments.names, tensors)
        with _loss_scale.kept_in(self._plan if self._scales_loss else None, session):
            outputs, changes = session.run([to_native(tensor) for tensor in tensors])
        for position, array in changes:
            write(tensors[position], from_native(array))
        results = [from_native(array) for array in outputs]
        for result in results:
            # A subclass would be no plain tensor. The second attribute keeps both out of pickles.
            vars(result).update(backward=_refuse_backward, __getstate__=dict)
        count = len(results) - len(self.interface.anchors)
        anchored = dict(zip(self.interface.anchors, results[count:], strict=True))
        return Results(self.interface.rebuild(results[:count]), anchored)

    def _newly_strided(self, arguments: Arguments) -> list[str]:
        # Whether a write through `reshape` or `contiguous` reaches an input depends on its strides.
        return [
            arguments.names[i]
            for i in self._changed_inputs
            if not self.interface.strided_inputs[i] and not arguments.tensors[i].is_contiguous()
        ]


def _training_json(plan: TrainingPlan, weights: frozenset[str], scales_loss: bool) -> str:
    return json.dumps({**json.loads(plan.json(weights)), "automatic_loss_scaling": scales_loss})


def _save_profile(review: Review, folder: Path) -> None:
    review.save(folder / "report.html")
    review.saveTrace(folder / "trace.json")
    logger.info("Wrote report.html and trace.json in %s", folder)


def _refuse_backward(*args: object, **kwargs: object) -> NoReturn:
    raise Error(
        "backward() cannot be called explicitly on the outputs of a model on the device: "
        "a training model does the backward pass and the update itself, in each call"
    )


def _ensure_apart(module: nn.Module, plan: TrainingPlan) -> None:
    """PyTorch gives each `Parameter` a gradient and a step of its own, even if memory is shared."""
    named = itertools.chain(module.named_parameters(), module.named_buffers())
    dense = ((_addresses(x), name) for name, x in named if x.layout is torch.strided)
    end, last = 0, ""
    for addresses, name in sorted(dense, key=lambda pair: pair[0].start):
        if 0 < addresses.start < end and plan.parameters.keys() & {last, name}:
            raise Error(
                f"`{last}` and `{name}` share memory, so they cannot be trained. To tie weights, "
                "assign the same Parameter to both, rather than its `data`"
            )
        end, last = max((end, last), (addresses.stop, name))


def _input_spec(name: str, tensor: Tensor, batches: int, requires_grad: bool) -> InputSpec:
    # A tensor that cannot be sent is refused before any work is done.
    with error_context(f"the argument `{name}`"):
        to_native(tensor)
    shape = tuple(tensor.shape)
    if batches > 1:
        if not shape or shape[0] % batches:
            raise Error(
                f"`{name}` has the shape {list(shape)}, but each input is split on axis 0 over "
                f"the device iterations, the gradient accumulation and the replicas, so that axis "
                f"must be a multiple of {batches}. poptile.DataLoader makes such batches"
            )
        shape = (shape[0] // batches, *shape[1:])
    return InputSpec(name, tensor.dtype, shape, not tensor.is_contiguous(), requires_grad)


def _ensure_writable(position: int, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
    """On the device each input has memory of its own, so a write cannot show through another."""
    name, tensor = names[position], tensors[position]
    if _may_repeat_elements(tensor):
        raise Error(
            f"the model changes `{name}` in place, but its elements may share memory with each "
            "other, as after `expand`. Pass a clone"
        )
    own = _addresses(tensor)
    for index, other in enumerate(map(_addresses, tensors)):
        if index != position and max(own.start, other.start) < min(own.stop, other.stop):
            raise Error(
                f"the model changes `{name}` in place, but it shares memory with "
                f"`{names[index]}`. Pass a clone of one of them"
            )


def _addresses(tensor: Tensor) -> range:
    if tensor.numel() == 0:
        return range(0)
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in axes)
    return range(tensor.data_ptr(), tensor.data_ptr() + span * tensor.element_size())


def _may_repeat_elements(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    axes = sorted((s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    spans = itertools.accumulate(((size - 1) * stride for stride, size in axes), initial=1)
    return any(stride < span for (stride, _), span in zip(axes, spans, strict=False))
