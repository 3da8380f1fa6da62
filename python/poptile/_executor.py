"""The wrapper that stands in for a module, and runs it on the device."""

import copy
import functools
import inspect
import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from poptile import _native, optim
from poptile._arguments import Arguments, Parameters
from poptile._check import Check, check
from poptile._device import Device, ensure_values
from poptile._errors import Error, error_context
from poptile._groups import GroupedParameters
from poptile._logging import logger
from poptile._methods import routed
from poptile._optimizer_state import hand_over
from poptile._options import Options, frozen
from poptile._program import Program
from poptile._programs import Programs
from poptile._review import Review
from poptile._runner import Reviewed, Runner, ensure_may_run
from poptile._saved import SavedFile, write_file
from poptile._strategies import unpipelined
from poptile._tensors import to_native
from poptile._training_plan import TrainingPlan, algorithm_of


def inferenceModel(
    model: "nn.Module | PoplarExecutor", options: Options | None = None
) -> "PoplarExecutor":
    """Wraps `model` so that calling it runs on the device. Call `model.eval()` first."""
    return PoplarExecutor(model, options)


def trainingModel(
    model: "nn.Module | PoplarExecutor",
    options: Options | None = None,
    optimizer: Optimizer | None = None,
) -> "PoplarExecutor":
    """Wraps `model`, which returns its loss, so that a call also does backward and update.

    The default optimizer is SGD with a rate of 0.01.
    """
    return PoplarExecutor(model, options, True, optimizer)


class PoplarExecutor:
    """A model on the device. The first call compiles it for that call's signature.

    Each call sees the module and its optimizer as they are then, and leaves its changes in them.
    Attributes that it lacks are looked up on the module. A method that is found so, such as
    `generate`, runs the model on the device wherever it calls it. Threads take turns.
    """

    def __init__(
        self,
        model: "nn.Module | PoplarExecutor",
        options: Options | None = None,
        training: bool = False,
        optimizer: Optimizer | None = None,
    ) -> None:
        if isinstance(model, PoplarExecutor):
            model = model.model
        if not isinstance(model, nn.Module):
            raise Error(f"the model must be a torch.nn.Module, but is a {type(model).__name__}")
        if optimizer is not None and not training:
            raise Error("an inference model takes no optimizer")
        if isinstance(options, Options):
            _ensure_options_suit(model, options, training)
        self._options = frozen(Options() if options is None else options)
        self._user_module = model
        self._name = self._options.model_name or type(model).__name__
        self._parameters_of_forward = Parameters(model.forward)
        self._lock = threading.RLock()
        self._anchored: dict[str, Tensor] = {}
        self._last_run: _native.Executable | None = None
        self._for_methods: PoplarExecutor | None = None
        self._is_training, self._optimizer = training, optimizer
        self._has_default_optimizer = training and optimizer is None
        if self._has_default_optimizer:
            self._optimizer = optim.SGD([{"params": list(model.parameters())}], lr=0.01)
        # An optimizer that the device cannot run is refused at once.
        self._plan()
        self._device = Device(model, self._options, training)
        self._grouped = GroupedParameters(model, self._options.replication_factor)
        self._programs = Programs(
            model, self._options, training, self._name, self._device, self._grouped
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the model, after compiling it and attaching to a device if need be."""
        ensure_may_run(self._device)
        arguments = Arguments(self._parameters_of_forward, args, kwargs)
        with self._lock:
            program = self._programs.for_call(arguments, self._plan())
            outputs, anchored = self._device.run(program, arguments)
            self._anchored.update(anchored)
            self._last_run = program.executable
            if self._options.log_cycle_count:
                logger.info("Total number of IPU cycles: %d", self.cycleCount())
        return outputs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The same as a call."""
        return self(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Special names, such as the `__deepcopy__` that `copy` looks for, are not the module's.
        if name == "_user_module" or name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._user_module, name)
        if inspect.ismethod(value):
            return self._method(name)
        if isinstance(value, nn.Parameter) and self._options.replication_factor > 1:
            self._grouped.offer(name, value)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        # An attribute that is read from the module must also be assigned there.
        if name.startswith("_") or hasattr(type(self), name) or not hasattr(self.model, name):
            super().__setattr__(name, value)
        else:
            setattr(self.model, name, value)

    def __reduce__(self) -> NoReturn:
        raise Error("an executor cannot be copied or pickled; do that to its `model`")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._user_module!r})"

    @property
    def model(self) -> nn.Module:
        """The user's module."""
        return self._user_module

    @property
    def options(self) -> Options:
        """The options, which are frozen."""
        return self._options

    @property
    def per_replica_params(self) -> GroupedParameters:
        """The parameters that differ from group to group of replicas, by their names.

        Each has the arguments of its `replicaGrouping`: a `CommGroupType`, the replicas of a group,
        and `VariableRetrievalMode.OnePerGroup`.
        """
        return self._grouped

    def train(self, mode: bool = True) -> Self:
        """Sets the module's mode, and makes this executor run in it."""
        with self._lock:
            self._user_module.train(mode)
            self._programs.modes.refresh(as_they_are=True)
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles the model for these arguments, without running it."""
        with self._lock:
            arguments = Arguments(self._parameters_of_forward, args, kwargs)
            self._programs.for_call(arguments, self._plan())

    def compileAndExport(
        self, filename: str | os.PathLike[str], *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        """Compiles the model for these arguments, and then does `save`."""
        with self._lock:
            self.compile(*args, **kwargs)
            self.save(filename, export_model)

    def save(
        self,
        filename: str | os.PathLike[str],
        export_model: bool = True,
        save_rng_state: bool = True,
    ) -> None:
        """Writes the last program as a .ptile file, with the weights and the optimizer's state.

        With `export_model`, it also holds a pickle of the module for `load(trusted=True)`.
        """
        with self._lock:
            program = self._to_store("save")
            write_file(
                filename,
                program,
                self._device,
                self._user_module,
                self._options,
                self._parameters_of_forward,
                modes=self._programs.modes.by_id,
                python_state=self._programs.python_state(program.interface, program.plan),
                capturer=self._programs.capturer_of(program),
                pickles_model=export_model,
                saves_random_state=save_rng_state,
            )

    def loadExecutable(self, filename: str | os.PathLike[str]) -> None:
        """Takes a saved program in place of a compile. The weights are this model's own.

        The first call captures the model, and fails unless that is what the file was compiled from.
        """
        saved = SavedFile(filename)
        with self._lock, error_context(f"loading {saved.name}"):
            saved.ensure_settings(self._options, self._is_training)
            self._programs.take(saved, self._plan(), has_code=True)

    def isCompiled(self) -> bool:
        """Whether there is a compiled program."""
        return self._programs.last is not None

    def destroy(self) -> None:
        """Frees the device and the compiled programs."""
        with self._lock:
            self._device.detach()
            self._programs.clear()
            self._for_methods = None
            self._last_run = None

    def isAttachedToDevice(self) -> bool:
        """Whether the model holds a chip."""
        return self._device.is_attached

    def attachToDevice(self) -> None:
        """Takes a chip, and uploads the weights."""
        with self._lock:
            self._compiled("attachToDevice")
            self._device.ensure_exists()
            if self._device.is_attached:
                raise Error("the model is already attached to a device")
            self._device.attach(self._up_to_date("attachToDevice"))

    def detachFromDevice(self) -> None:
        """Frees the chip's memory. After a device fault, this is the reset."""
        with self._lock:
            if not self._device.is_attached:
                raise Error("the model is not attached to a device")
            self._device.detach()

    def copyWeightsToDevice(self) -> None:
        """Has the next call upload all weights, and not only those that it finds changed."""
        with self._lock:
            self._compiled("copyWeightsToDevice")
            self._device.doubt_weights()

    def copyNamedBuffersToDevice(self) -> None:
        """The same, if `Options.updatableNamedBuffers` names any buffer."""
        self._compiled("copyNamedBuffersToDevice")
        if not self._options.updatable_named_buffers:
            raise Error("no buffer is named by Options.updatableNamedBuffers")
        self.copyWeightsToDevice()

    def copyWeightsToHost(self) -> None:
        """Waits for any call in progress. Each call leaves its changes in the module."""
        with self._lock:
            self._compiled("copyWeightsToHost")

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Loads the module's state, between two calls."""
        with self._lock:
            return self._user_module.load_state_dict(state_dict, strict, assign)

    def setOptimizer(self, optimizer: Optimizer) -> None:
        """Trains with this optimizer from now on. It takes over the state of one of its kind.

        Changes to the present one, such as a scheduler's, need no such call.
        """
        with self._lock:
            if self._optimizer is None:
                raise Error("setOptimizer needs a training model")
            kind = TrainingPlan(self._user_module, optimizer, self._options).kind
            if optimizer is not self._optimizer and kind == algorithm_of(self._optimizer):
                hand_over(self._optimizer, optimizer)
            self._optimizer, self._has_default_optimizer = optimizer, False

    @property
    def rng_state(self) -> list[int]:
        """The seed of the device's generator, and how many batches it has drawn for."""
        with self._lock:
            state = self._device.random_state
            tensor = state.current() if self._compiled("rng_state").draws else state.tensor
            return [0, 0] if tensor is None else tensor.tolist()

    @rng_state.setter
    def rng_state(self, state: Sequence[int]) -> None:
        with self._lock:
            self._device.random_state.set(state)

    def getTensorNames(self) -> list[str]:
        """The long names that `Options.anchorTensor` takes."""
        return self._compiled("getTensorNames").executable.tensor_names

    def getAnchoredTensor(self, short_name: str) -> Tensor:
        """The value in the last call of a tensor that `Options.anchorTensor` named."""
        if short_name not in self._options.anchored_tensors:
            known = ", ".join(self._options.anchored_tensors) or "none"
            raise Error(f"no tensor is anchored as `{short_name}`; the options anchor {known}")
        if not self._anchored:
            raise Error("getAnchoredTensor needs a call of the model first")
        return self._anchored[short_name]

    def stage(self, name: str) -> str:
        """The text of "aten", "functional", "ir", "optimized", "tiles" or "profile"."""
        with self._lock:
            return self._compiled("stage").executable.stage(name)

    def exportONNX(self, path: str | Path) -> None:
        """Writes the compiled graph and the weights as a standard ONNX file."""
        with self._lock:
            program = self._programs.for_export(self._to_store("exportONNX"))
            weights = {name: to_native(find()) for name, find in program.weights.items()}
            _native.write_file(os.fspath(path), program.executable.export_onnx(weights))

    def report(self) -> dict[str, Any]:
        """The cycles, memory and ops of a call, as `poptile run --json` prints them."""
        with self._lock:
            program = self._compiled("report")
            report: dict[str, Any] = json.loads(self._device.report(program))
        return report | copy.deepcopy(program.extra)

    def review(self, *args: Any, **kwargs: Any) -> Review:
        """A compile to look at: for these arguments, even if it does not fit, or else the last."""
        with self._lock:
            if self._programs.last is not None and not args and not kwargs:
                return self._programs.last.review(self._name)
            arguments = Arguments(self._parameters_of_forward, args, kwargs)
            return self._programs.review(arguments, self._plan())

    def reviewGenerate(self, *args: Any, **kwargs: Any) -> Review:
        """What `generate` would compile for these arguments, to look at. It need not fit.

        Nothing runs, so the model and the tensors may be on the meta device.
        """
        if not callable(getattr(self._user_module, "generate", None)):
            raise Error(f"reviewGenerate needs a model with a `generate`, which {self._name} lacks")

        def with_values(x: Tensor) -> Tensor:
            return torch.ones_like(x, device="cpu") if x.is_meta else x

        args, kwargs = pytree.tree_map_only(Tensor, with_values, (args, kwargs))
        kwargs.pop("streamer", None)
        reviewing = functools.partial(self._runner, only_reviews=True)
        try:
            routed(self._user_module, "generate", reviewing)(*args, **kwargs)
        except Reviewed as done:
            return done.review
        raise Error(f"the `generate` of {self._name} does not use the loop of transformers")

    def check(
        self, *args: Any, expect: object = None, tolerance: float | None = None, **kwargs: Any
    ) -> Check:
        """Compares a call with the same in f64, op by op, to find where accuracy is lost.

        `expect` holds the caller's own outputs, to compare with too. No weight or input changes.
        """
        self._device.ensure_exists()
        arguments = Arguments(self._parameters_of_forward, args, kwargs)
        with self._lock:
            program = self._programs.for_call(arguments, self._plan())
            weights = self._device.values(program)
            return check(program, weights, arguments, expect, tolerance, self._options.strict_mode)

    def cycleCount(self) -> int:
        """The chip's cycles for one call."""
        return int(self.report()["cycles"]["total"])

    def getLatency(self) -> tuple[float, float, float]:
        """An iteration's least, greatest and mean seconds on the chip, which are equal."""
        seconds = self.report()["device_seconds"] / self._options.device_iterations
        return seconds, seconds, seconds

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """When the last call's streams began and ended, in seconds on the modelled chips.

        The keys are "input", "input_complete", "output" and "output_complete". Each has a list
        for each tensor, with a time for each of its streams.
        """
        executable, counters = self._last_run, {}
        sides = [[], []] if executable is None else executable.stream_times()
        for side, tensors in zip(("input", "output"), sides, strict=True):
            for key, end in (side, 0), (f"{side}_complete", 1):
                counters[key] = [[stream[end] for stream in tensor] for tensor in tensors] or [[]]
        return counters

    def compilationTime(self) -> timedelta:
        """How long the last compile took, with its capture and upload."""
        self._compiled("compilationTime")
        return self._programs.compilation_time

    def _method(self, name: str) -> Callable[..., Any]:
        method = routed(self._user_module, name, self._runner)

        @functools.wraps(method)
        def keeping_executor(*args: object, **kwargs: object) -> object:
            result = method(*args, **kwargs)
            # Otherwise `inferenceModel(model).float()` would quietly be a model on the host.
            return self if result is self._user_module else result

        return keeping_executor

    def _plan(self) -> TrainingPlan | None:
        """What the optimizer asks for now."""
        if self._optimizer is None:
            return None
        if self._has_default_optimizer:
            self._optimizer.param_groups[0]["params"] = list(self._user_module.parameters())
        return TrainingPlan(self._user_module, self._optimizer, self._options)

    def _compiled(self, action: str) -> Program:
        if self._programs.last is None:
            raise Error(f"{action} needs a compiled model: call the model, or its compile(), first")
        return self._programs.last

    def _up_to_date(self, action: str) -> Program:
        """The last program, compiled again if the module or the optimizer has changed."""
        return self._programs.renewed(self._compiled(action), self._plan())

    def _to_store(self, action: str) -> Program:
        """The last program that a call of the executor has used, for writing to a file."""
        if not self._compiled(action).interface.is_of_module:
            raise Error(
                f"{action} takes the program of a call of the model, but the last one is that of a "
                "method, such as generate; call the model, or its compile(), first"
            )
        ensure_values(program := self._up_to_date(action))
        return program

    def _runner(self, has_own_batches: bool, only_reviews: bool = False) -> Runner:
        """What runs a method's call. `generate` has its own batches, whatever the options say.

        Another executor steps in if this one would train or cut the call into several batches, or
        if its chips hold a generation, whose callback this is.
        """
        with self._lock:
            own = self
            while (
                own._is_training
                or own._device.is_running
                or (own._options.device_iterations > 1 and not has_own_batches)
            ):
                if own._for_methods is None:
                    options = _without_training(own._options)
                    own._for_methods = PoplarExecutor(self._user_module, options)
                own = own._for_methods
                own._programs.modes.refresh(as_they_are=True)
        return Runner(own._options, own._programs, own._device, self._lock, only_reviews)


def _without_training(options: Options) -> Options:
    """Those for one batch at a time on the same chips."""
    plain = options.clone().deviceIterations(1).replicationFactor(1)
    plain.Training.gradientAccumulation(1)
    if (strategy := plain.execution_strategy) is not None:
        strategy._execution = unpipelined(strategy._execution)
    return plain._set(anchored_tensors={}, input_group_size=1)


def _ensure_options_suit(model: nn.Module, options: Options, is_training: bool) -> None:
    if (steps := options.Training.gradient_accumulation) != 1 and not is_training:
        raise Error(f"an inference model has no gradients, but gradientAccumulation is {steps}")
    buffers = [name for name, _ in model.named_buffers(remove_duplicate=False)]
    for name in options.updatable_named_buffers:
        if name not in buffers:
            raise Error(f"updatableNamedBuffers names `{name}`, which is no buffer of the model")
