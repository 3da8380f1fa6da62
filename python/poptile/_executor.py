"""The wrapper that stands in for a module, and runs it on the device."""

import json
import os
import threading
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from poptile import _hooks, optim
from poptile._arguments import Arguments, Parameters
from poptile._check import Check, check
from poptile._device import Device
from poptile._errors import Error, error_context
from poptile._forwarding import forwarded
from poptile._inert import InertExecutor
from poptile._logging import logger
from poptile._options import Options, frozen
from poptile._program import Program, captured, compiled
from poptile._progress import progress_bar
from poptile._random_state import checked_state
from poptile._review import Review, review_of
from poptile._saved import SavedFile, write_file
from poptile._training_device import TrainingDevice
from poptile.enums import ConnectionType
from poptile.ops import isRunningOnIpu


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


class PoplarExecutor(InertExecutor):
    """A model on the device. The first call compiles it for that call's signature.

    Attributes that it lacks are looked up on the user's module. Threads take turns.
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
        self._module = _shallow_copy(model)
        self._name = self._options.model_name or type(model).__name__
        self._parameters_of_forward = Parameters(model.forward)
        self._lock = threading.RLock()
        if training and optimizer is None:
            optimizer = optim.SGD([{"params": list(model.parameters())}], lr=0.01)
        self._anchored: dict[str, Tensor] = {}
        self._is_training = training
        self._device = (
            Device(self._module, self._options)
            if optimizer is None
            else TrainingDevice(self._module, self._options, optimizer)
        )
        # The one that was used last comes first.
        self._programs: list[Program] = []
        self._compilation_time = timedelta()
        # A loaded program, until a call has shown that it is this module's.
        self._unconfirmed: tuple[Program, SavedFile] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the model, after compiling it and attaching to a device if need be."""
        if isRunningOnIpu():
            raise Error("an executor cannot be called within another's model; call its `model`")
        self._ensure_may_attach()
        arguments = Arguments(self._parameters_of_forward, args, kwargs)
        with self._lock:
            outputs, self._anchored = self._device.run(self._program_for(arguments), arguments)
            if self._options.log_cycle_count:
                logger.info("Total number of IPU cycles: %d", self.cycleCount())
        return outputs

    def __getattr__(self, name: str) -> Any:
        # Special names, such as the `__deepcopy__` that `copy` looks for, are not the module's.
        if name == "_user_module" or name.startswith("__"):
            raise AttributeError(name)
        return forwarded(self, self._user_module, name)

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

    def train(self, mode: bool = True) -> Self:
        """Sets the mode of the user's module and of this wrapper's copy, for the next compile."""
        # A training model's mode is checked in a call, so that it can be left for an evaluation.
        if self._programs and mode != self._module.training and not self._is_training:
            raise Error("the mode is compiled in; call destroy() before changing it")
        self._user_module.train(mode)
        self._module.training = mode
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles the model for these arguments, without running it."""
        with self._lock:
            self._program_for(Arguments(self._parameters_of_forward, args, kwargs))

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
            if self._unconfirmed is not None and self._unconfirmed[0] is self._compiled("save"):
                capturer = self._unconfirmed[1].capturer
            else:
                capturer = None
            write_file(
                filename,
                self._compiled("save"),
                self._device,
                self._user_module,
                self._options,
                self._parameters_of_forward,
                capturer=capturer,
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
            self._unconfirmed = self._take(saved), saved

    def isCompiled(self) -> bool:
        """Whether there is a compiled program."""
        return bool(self._programs)

    def destroy(self) -> None:
        """Frees the device and the compiled programs. What was trained stays, on the host."""
        with self._lock:
            self._device.destroy()
            self._programs, self._unconfirmed = [], None

    def isAttachedToDevice(self) -> bool:
        """Whether the model holds a chip."""
        return self._device.is_attached

    def attachToDevice(self) -> None:
        """Takes a chip. It gets the host's weights, and the buffers as the last one left them."""
        with self._lock:
            program = self._compiled("attachToDevice")
            self._ensure_may_attach()
            if self._device.is_attached:
                raise Error("the model is already attached to a device")
            self._device.attach(program)

    def detachFromDevice(self) -> None:
        """Frees the chip's memory. After a device fault, this is the reset."""
        with self._lock:
            if not self._device.is_attached:
                raise Error("the model is not attached to a device")
            self._device.detach()

    def copyWeightsToDevice(self) -> None:
        """Uploads the module's parameters and buffers."""
        with self._lock:
            self._compiled("copyWeightsToDevice")
            self._device.upload()

    def copyNamedBuffersToDevice(self) -> None:
        """Uploads the buffers that `Options.updatableNamedBuffers` names, and nothing else."""
        with self._lock:
            self._compiled("copyNamedBuffersToDevice")
            if not self._options.updatable_named_buffers:
                raise Error("no buffer is named by Options.updatableNamedBuffers")
            self._device.upload_buffers(self._options.updatable_named_buffers)

    def copyWeightsToHost(self) -> None:
        """Writes the buffers that the device has changed into the module."""
        with self._lock:
            self._compiled("copyWeightsToHost")
            self._device.download()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Loads the module's state, and uploads it."""
        with self._lock:
            keys = self._user_module.load_state_dict(state_dict, strict, assign)
            buffers = self._module.named_buffers(remove_duplicate=False)
            self._device.upload(keep={name for name, _ in buffers if name not in state_dict})
            return keys

    def setOptimizer(self, optimizer: Optimizer) -> None:
        """Gives the device the optimizer's settings as they are now, as after a scheduler's step.

        Changed numbers need no compile. Anything else compiles again in the next call.
        """
        if not isinstance(self._device, TrainingDevice):
            raise Error("setOptimizer needs a training model")
        with self._lock:
            self._device.set_optimizer(optimizer)

    @property
    def rng_state(self) -> list[int]:
        """The seed of the device's generator, and how many batches it has drawn for."""
        with self._lock:
            return self._device.random_state(self._compiled("rng_state")).tolist()

    @rng_state.setter
    def rng_state(self, state: Sequence[int]) -> None:
        with self._lock:
            self._device.set_random_state(checked_state(state))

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
            Path(path).write_bytes(self._device.export_onnx(self._compiled("exportONNX")))

    def report(self) -> dict[str, Any]:
        """The cycles, memory and ops of a call, as `poptile run --json` prints them."""
        with self._lock:
            report: dict[str, Any] = json.loads(self._device.report(self._compiled("report")))
        return report

    def review(self, *args: Any, **kwargs: Any) -> Review:
        """A compile to look at: for these arguments, even if it does not fit, or else the last."""
        with self._lock:
            if self._programs and not args and not kwargs:
                return self._programs[0].review(self._name)
            arguments = Arguments(self._parameters_of_forward, args, kwargs)
            if not self._programs:
                self._follow_mode()
            with error_context(f"the compile of {self._name}"):
                interface = captured(self._module, arguments, self._options, self._device.plan())
                assert interface.graph is not None
                return review_of(interface.graph, interface.settings, self._name)

    def check(
        self, *args: Any, expect: object = None, tolerance: float | None = None, **kwargs: Any
    ) -> Check:
        """Compares a call with the same in f64, op by op, to find where accuracy is lost.

        `expect` holds the caller's own outputs, to compare with too. No buffer or input changes.
        """
        if self._is_training:
            raise Error("a training model cannot be checked; check poptile.inferenceModel(model)")
        self._ensure_may_attach()
        arguments = Arguments(self._parameters_of_forward, args, kwargs)
        with self._lock:
            program = self._program_for(arguments)
            weights = self._device.current_values(program)
            return check(program, weights, arguments, expect, tolerance, self._options.strict_mode)

    def cycleCount(self) -> int:
        """The chip's cycles for one call."""
        return int(self.report()["cycles"]["total"])

    def getLatency(self) -> tuple[float, float, float]:
        """An iteration's least, greatest and mean seconds on the chip, which are equal."""
        seconds = self.report()["device_seconds"] / self._options.device_iterations
        return seconds, seconds, seconds

    def compilationTime(self) -> timedelta:
        """How long the last compile took, with its capture and upload."""
        self._compiled("compilationTime")
        return self._compilation_time

    def _program_for(self, arguments: Arguments) -> Program:
        for index, program in enumerate(self._programs):
            if program.fits(arguments):
                self._ensure_mode(self._module.training, self._user_module.training)
                is_unconfirmed = self._unconfirmed is not None and self._unconfirmed[0] is program
                if not program.adopt(self._device.plan()) or is_unconfirmed:
                    replacement = self._confirmed(program, arguments) or self._compile(arguments)
                    self._programs.remove(program)
                    return replacement
                if index:
                    self._programs.insert(0, self._programs.pop(index))
                return program
        if self._programs and not self._options.recompile_per_shape:
            lines = "".join(f"\n  {line}" for line in self._programs[0].differences(arguments))
            raise Error(
                f"{self._name} was compiled for other arguments:{lines}\n"
                "Pass arguments like those of the first call (pad a short batch, or give the "
                "DataLoader drop_last=True), or set Options.recompilePerShape(True)"
            )
        return self._compile(arguments)

    def _compile(self, arguments: Arguments) -> Program:
        options = self._options
        _hooks.pre_compile.call()
        self._ensure_mode(self._user_module.training)
        self._follow_mode()
        if self._module.training != self._user_module.training:
            logger.warning(
                "%s changed between training and evaluation after it was wrapped. Its layers "
                "follow, but its own `training` does not: call eval() before inferenceModel()",
                self._name,
            )
        start = time.perf_counter()
        with (
            error_context(f"the compile of {self._name}"),
            progress_bar(f"Compiling {self._name}", options.show_compilation_progress_bar) as bar,
        ):
            plan = self._device.plan(is_first=not self._programs)
            interface = captured(self._module, arguments, options, plan)
            executable = compiled(interface, options, self._name, bar)
            program = Program(executable, interface, options, plan)
            if options.connection_type is ConnectionType.Always:
                self._device.attach(program, bar)
        self._programs.insert(0, program)
        self._compilation_time = timedelta(seconds=time.perf_counter() - start)
        logger.info("Compiled %s in %.3f s", self._name, self._compilation_time.total_seconds())
        _hooks.post_compile.call()
        return program

    def _take(self, saved: SavedFile) -> Program:
        """Makes the file's program the only one."""
        self._follow_mode()
        program = Program(saved.executable, saved.interface(self._module), self._options, None)
        if not program.adopt(self._device.plan(is_first=True)):
            raise Error("the file was compiled for another optimizer, or for other parameters")
        self.destroy()
        if self._options.connection_type is ConnectionType.Always:
            self._device.attach(program)
        self._programs = [program]
        return program

    def _confirmed(self, loaded: Program, arguments: Arguments) -> Program | None:
        """The loaded executable with this module's own interface, unless it needs a compile."""
        if self._unconfirmed is None or self._unconfirmed[0] is not loaded:
            return None
        saved, plan = self._unconfirmed[1], self._device.plan()
        with error_context(f"the first call of {saved.name}"):
            interface = captured(self._module, arguments, self._options, plan)
            if not loaded.adopt(plan) or not saved.is_compiled_from(interface):
                return None
        self._programs.insert(0, Program(saved.executable, interface, self._options, plan))
        self._unconfirmed = None
        return self._programs[0]

    def _follow_mode(self) -> None:
        if self._is_training:
            self._module.training = self._user_module.training

    def _ensure_mode(self, *modes: bool) -> None:
        """A training model goes on only if it was compiled in one of these modes."""
        if self._is_training and any(
            p.interface.is_in_training_mode not in modes for p in self._programs
        ):
            mode = "eval()" if modes[0] else "train()"
            raise Error(
                f"{self._name} was compiled in the mode {mode}, and each call updates its weights. "
                f"Call {mode} again to go on; evaluate with poptile.inferenceModel"
            )

    def _compiled(self, action: str) -> Program:
        if not self._programs:
            raise Error(f"{action} needs a compiled model: call the model, or its compile(), first")
        return self._programs[0]

    def _ensure_may_attach(self) -> None:
        if self._options.connection_type is ConnectionType.Never:
            raise Error(
                "the model has no device, because of ConnectionType.Never or useOfflineIpuTarget. "
                "It offers compile(), stage() and report()"
            )


def _ensure_options_suit(model: nn.Module, options: Options, is_training: bool) -> None:
    if (steps := options.Training.gradient_accumulation) != 1 and not is_training:
        raise Error(f"an inference model has no gradients, but gradientAccumulation is {steps}")
    buffers = [name for name, _ in model.named_buffers(remove_duplicate=False)]
    for name in options.updatable_named_buffers:
        if name not in buffers:
            raise Error(f"updatableNamedBuffers names `{name}`, which is no buffer of the model")


def _shallow_copy(module: nn.Module) -> nn.Module:
    """A module with the same layers, weights and hooks, and attributes of its own."""
    # `copy.copy` goes through `__getstate__`, which a module with a parametrization refuses.
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    # `Module.compile` leaves this, bound to the original.
    vars(twin).pop("_compiled_call_impl", None)
    return twin
