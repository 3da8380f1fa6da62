"""A model compiled for one signature."""

import itertools
import json
import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from poptile import _native
from poptile._arguments import Arguments, Signature, TensorType
from poptile._capture import Dependencies, InputSpec, Request, autocast, capture
from poptile._capture.effects import Effects
from poptile._capture.layouts import LayoutNeeds
from poptile._capture.tracer import Spread
from poptile._errors import DoesNotFitError, Error, SharedMemoryError
from poptile._logging import backend_logger, logger
from poptile._options import Options
from poptile._progress import Progress
from poptile._random_state import RANDOM_STATE
from poptile._review import Review, review_of
from poptile._settings import differing_settings, settings_of
from poptile._strategies import Placer
from poptile._tensors import addresses, from_native, overlap, to_native, write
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
    dependencies: Dependencies
    graph: _native.Graph | None = None
    """A saved executable has none, nor any of the following."""
    arguments: Arguments | None = None
    """The call that was captured, without its tensors' values."""
    effects: Effects = field(default_factory=Effects)
    written: frozenset[str] = frozenset()
    """The weights that `forward` itself writes to."""
    state: frozenset[str] = frozenset()
    """The weights that start as zeros and never leave the tiles."""
    output_types: Sequence[TensorType] = ()

    @property
    def is_of_module(self) -> bool:
        """Whether it is a call of the executor, and not one that a method has made."""
        return self.arguments is None or self.arguments.callee is None

    def weight_without_value(self) -> str | None:
        """The name of one that is on the meta device."""
        own = (name for name in self.weights if name not in self.state)
        return next((name for name in own if self.weights[name]().is_meta), None)

    def has_graph_of(self, other: "Interface") -> bool:
        """Whether both compile to one executable, if their optimizers have the same form."""
        if self.graph is None or other.graph is None:
            return False
        is_alike = not differing_settings(self.settings, other.settings)
        return is_alike and self.graph.text() == other.graph.text()

    def has_weights_of(self, other: "Interface") -> bool:
        """For one with the same graph. Each capture has its own copies of constants."""
        pairs = ((find(), other.weights[name]()) for name, find in self.weights.items())
        return all(ours is theirs or ours.equal(theirs) for ours, theirs in pairs)


def captured(
    module: nn.Module,
    arguments: Arguments,
    options: Options,
    modes: Mapping[int, bool],
    plan: TrainingPlan | None,
    groups: Mapping[int, dict[str, int]],
    keeps_values: bool = True,
) -> Interface:
    """Records a call, with each module in the mode that `modes` has for its `id`.

    `groups` has those of the grouped parameters, likewise.
    """
    batches, placer = options._batches, Placer(options.execution_strategy)
    anchored = {name for name, _, _ in options.anchored_tensors.values()}
    inputs = [
        _input_spec(name, tensor, batches, f"Gradient___{name}" in anchored)
        for name, tensor in zip(arguments.names, arguments.tensors, strict=True)
    ]
    is_training = plan is not None
    is_distributed = is_training and options.Distributed.num_processes > 1
    replicas = options.replication_factor
    synced = options.sync_batch_norm_replicas or (None if is_distributed else replicas)
    if synced and replicas % synced:
        raise Error(f"syncBatchNormReplicas: {replicas} replicas do not form groups of {synced}")
    spread = Spread(placer, synced, options.TensorLocations.num_io_tiles > 0, groups.keys())
    found = capture(
        Request(module, arguments, inputs, batches, modes, is_training, spread, keeps_values)
    )
    training, needed = None, frozenset(found.graph.weights)
    weights = {name: binding for name, binding in found.weights.items() if name in needed}
    if plan is not None:
        _ensure_apart(module, plan)
        plan.ensure_none_is_missed({name: each.tensor for name, each in weights.items()})
        training = _training_json(plan, weights, options.Training.automatic_loss_scaling)
    ids = {name: id(binding.tensor) for name, binding in weights.items()}
    weight_groups = {name: groups[key] for name, key in ids.items() if key in groups}
    return Interface(
        signature=arguments.signature,
        autocast=autocast.current(),
        strided_inputs=[spec.is_strided for spec in inputs],
        weights={name: partial(getattr, binding, "tensor") for name, binding in weights.items()},
        host_functions=found.host_functions,
        rebuild=found.rebuild,
        layout_needs=found.layout_needs,
        anchors=list(options.anchored_tensors),
        is_in_training_mode=modes[id(module)],
        training=training,
        settings=settings_of(options, training, placer.is_used, found.overlapped, weight_groups),
        dependencies=found.dependencies,
        graph=found.graph,
        arguments=arguments.without_values(),
        effects=found.effects,
        written=found.written & weights.keys(),
        state=found.state & weights.keys(),
        output_types=found.output_types,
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
        _save_profile(
            Review(_native.Review.of(executable, name), graph, settings), options.profile_dir
        )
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
        self.executable, self.interface, self.plan = executable, interface, plan
        self._scales_loss = options.Training.automatic_loss_scaling
        self.training = interface.training
        """The optimizer's settings, for a session."""
        names = (name for name in executable.weights if name in interface.weights)
        self.weights = {name: interface.weights[name] for name in names}
        self.draws = RANDOM_STATE in executable.weights
        self.updated_weights = frozenset(executable.updated_weights) - interface.state
        """Those that go back to the host."""
        self.extra: dict[str, object] = {}
        """What its report has besides."""
        self.has_state = bool(self.updated_weights) or interface.effects != Effects()
        """Whether a call changes anything but its own tensors."""
        self._changed_inputs = executable.updated_inputs
        self._written_in_place = interface.written - interface.effects.weights
        self._has_run = False
        self._accepted_modes: Mapping[int, bool] | None = None

    def review(self, name: str) -> Review:
        """This compile, to look at."""
        native = _native.Review.of(self.executable, name)
        return Review(native, self.interface.graph, self.interface.settings, self.extra)

    def fits(self, arguments: Arguments) -> bool:
        """Whether this program computes the call."""
        is_alike = (
            arguments.fits(self.interface.signature)
            and autocast.current() == self.interface.autocast
        )
        return is_alike and not (self._changed_inputs and self._newly_strided(arguments))

    def outdated_by(self, modes: Mapping[int, bool], plan: TrainingPlan | None) -> str | None:
        """Words for a change since the capture that this program cannot follow, if any."""
        needs = self.interface.dependencies
        if self._has_run and needs.volatile is not None:
            return f"`{needs.volatile}`"
        if (label := needs.guards.change()) is not None:
            return f"`{label}`"
        if modes is not self._accepted_modes:
            for path, module, mode in needs.modes:
                if modes.get(id(module)) != mode:
                    return f"the mode of `{path}`" if path else "the model's mode"
            self._accepted_modes = modes
        return None if self.adopt(plan) else "the optimizer's form"

    def adopt(self, plan: TrainingPlan | None) -> bool:
        """Takes the plan's settings, unless they need another program."""
        if plan is not None and not (self.plan is not None and plan.is_like(self.plan)):
            if (training := self._settings_for(plan)) is None:
                return False
            plan.ensure_none_is_missed({name: find() for name, find in self.weights.items()})
            self.plan, self.training = plan, training
        return True

    def has_form_of(self, plan: TrainingPlan | None) -> bool:
        """Whether the plan differs from the compiled one in numbers at most."""
        return plan is None or self._settings_for(plan) is not None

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

    def check_arguments(self, arguments: Arguments) -> None:
        """Refuses a call that fits, but whose tensors lie in memory as the device's cannot."""
        names, tensors = arguments.names, arguments.tensors
        if self.interface.layout_needs is not None:
            self.interface.layout_needs.check(names, tensors)
        for position in self._changed_inputs:
            _ensure_writable(position, names, tensors)
        # On the device each tensor has memory of its own, so a write cannot show through another.
        if (written := self._written_in_place) or self._changed_inputs:
            for position, own in enumerate(map(addresses, tensors)):
                for name in self.weights if position in self._changed_inputs else written:
                    if overlap(own, addresses(self.interface.weights[name]())):
                        raise SharedMemoryError(
                            f"`{names[position]}` shares memory with `{name}`, and the model "
                            "changes one of them in place. Pass a clone"
                        )

    def run(self, session: _native.Session, arguments: Arguments) -> Results:
        """Computes a call that fits, and writes the inputs that it changes back."""
        tensors, self._has_run = arguments.tensors, True
        outputs, changes = session.run([to_native(tensor) for tensor in tensors])
        for position, array in changes:
            write(tensors[position], from_native(array))
        results = [from_native(array) for array in outputs]
        for result in results:
            # A subclass would be no plain tensor. The second attribute keeps both out of pickles.
            vars(result).update(backward=_refuse_backward, __getstate__=dict)
        if not self.interface.anchors:
            return Results(self.interface.rebuild(results), {})
        count = len(results) - len(self.interface.anchors)
        anchored = dict(zip(self.interface.anchors, results[count:], strict=True))
        return Results(self.interface.rebuild(results[:count]), anchored)

    def _settings_for(self, plan: TrainingPlan) -> str | None:
        training = _training_json(plan, self.interface.weights, self._scales_loss)
        is_alike = self.training is not None and _native.has_same_form(self.training, training)
        return training if is_alike else None

    def _newly_strided(self, arguments: Arguments) -> list[str]:
        # Whether a write through `reshape` or `contiguous` reaches an input depends on its strides.
        return [
            arguments.names[i]
            for i in self._changed_inputs
            if not self.interface.strided_inputs[i] and not arguments.tensors[i].is_contiguous()
        ]


def _training_json(plan: TrainingPlan, weights: Collection[str], scales_loss: bool) -> str:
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
    end, last = 0, ""
    for own, name in sorted(
        ((addresses(x), name) for name, x in named), key=lambda it: it[0].start
    ):
        if 0 < own.start < end and plan.parameters.keys() & {last, name}:
            raise Error(
                f"`{last}` and `{name}` share memory, so they cannot be trained. To tie weights, "
                "assign the same Parameter to both, rather than its `data`"
            )
        end, last = max((end, last), (own.stop, name))


def _input_spec(name: str, tensor: Tensor, batches: int, requires_grad: bool) -> InputSpec:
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
    name, tensor = names[position], tensors[position]
    if _may_repeat_elements(tensor):
        raise Error(
            f"the model changes `{name}` in place, but its elements may share memory with each "
            "other, as after `expand`. Pass a clone"
        )
    own = addresses(tensor)
    for index, other in enumerate(map(addresses, tensors)):
        if index != position and overlap(own, other):
            raise SharedMemoryError(
                f"the model changes `{name}` in place, but it shares memory with "
                f"`{names[index]}`. Pass a clone of one of them"
            )


def _may_repeat_elements(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    axes = sorted((s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    spans = itertools.accumulate(((size - 1) * stride for stride, size in axes), initial=1)
    return any(stride < span for (stride, _), span in zip(axes, spans, strict=False))
