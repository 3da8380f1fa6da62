"""The programs of one executor: which one serves a call, and when another has to be made."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import torch
from torch import nn

from poptile import _hooks
from poptile._arguments import Arguments, Entries
from poptile._capture import is_of_argument, once_for_all_batches
from poptile._device import Device
from poptile._entries import joined, options_for_entries
from poptile._errors import Error, error_context
from poptile._groups import GroupedParameters
from poptile._logging import logger
from poptile._modes import Modes
from poptile._options import Options
from poptile._program import Interface, Program, captured, compiled
from poptile._progress import progress_bar
from poptile._review import Review, review_of
from poptile._saved import SavedFile
from poptile._tensors import to_native
from poptile._training_plan import TrainingPlan
from poptile.enums import ConnectionType

# For one signature, so that a module which goes back to an earlier state needs no compile.
_MOST_VARIANTS = 8
# The same cause is named in a warning when it has led to this many captures.
_RECAPTURES_BEFORE_WARNING = 3


class Programs:
    """A program serves calls of one signature, for as long as what its capture read is unchanged.

    After a change the model is captured again. That is compiled only if it gives a new graph.
    """

    def __init__(
        self,
        module: nn.Module,
        options: Options,
        is_training: bool,
        name: str,
        device: Device,
        grouped: GroupedParameters,
    ) -> None:
        self._grouped = grouped
        self._module, self._options, self._name, self._device = module, options, name, device
        self._is_training = is_training
        self.modes = Modes(module, is_training)
        self.compilation_time = timedelta()
        # The one that was used last comes first.
        self._all: list[Program] = []
        # A loaded program, until a capture has shown that it is this module's.
        self._unconfirmed: tuple[Program, SavedFile] | None = None
        self._causes: Counter[str] = Counter()

    @property
    def last(self) -> Program | None:
        return self._all[0] if self._all else None

    def clear(self) -> None:
        self._all, self._unconfirmed = [], None
        self._grouped.is_compiled = False

    def for_call(self, arguments: Arguments, plan: TrainingPlan | None) -> Program:
        """The program that computes this call of the module as it is now."""
        self.modes.follow()
        if self._is_training:
            self._ensure_still_training()
        found = self._find(arguments, plan)
        if isinstance(found, Program):
            return found
        for name, tensor in zip(arguments.names, arguments.tensors, strict=True):
            # A tensor that cannot be sent is refused before any work is done.
            with error_context(f"the argument `{name}`"):
                to_native(tensor.new_empty(0, device="cpu") if tensor.is_meta else tensor)
        if found is None and arguments.callee is None:
            self._ensure_may_compile_for(arguments)
        attaches = self._options.connection_type is ConnectionType.Always
        return self._make(arguments, plan, found, attaches)

    def has(self, arguments: Arguments) -> bool:
        """Whether a program has been compiled for this signature."""
        return any(program.fits(arguments) for program in self._all)

    def entries(self) -> list[Entries]:
        """Those that programs have been compiled for."""
        calls = (program.interface.arguments for program in self._all)
        return [call for call in calls if isinstance(call, Entries)]

    def review(self, arguments: Arguments, plan: TrainingPlan | None) -> Review:
        """A compile for this call to look at, which need not fit."""
        with error_context(f"the compile of {self._name}"):
            interface = self.capture(arguments, plan)
            assert interface.graph is not None
            return review_of(interface.graph, interface.settings, self._name)

    def renewed(self, program: Program, plan: TrainingPlan | None) -> Program:
        """`program`, or what has to take its place for its own signature. The chip is not used."""
        self.modes.follow()
        if (cause := program.outdated_by(self.modes.by_id, plan)) is None:
            return program
        if (arguments := program.interface.arguments) is None:
            raise Error(
                f"{cause} has changed since the program was loaded; undo that, or call a model "
                "that has its code once, so that it is compiled again"
            )
        with _autocast_of(program.interface):
            found = self._find(arguments, plan)
            return found if isinstance(found, Program) else self._make(arguments, plan, None, False)

    def for_export(self, program: Program) -> Program:
        """The same without the tensors that `forward` only stores, which a file has no use for."""
        interface, options, plan = program.interface, self._options, program.plan
        if label := self.python_state(interface, plan) or interface.dependencies.volatile:
            raise Error(f"forward reads and changes `{label}`, which an ONNX file cannot do")
        if interface.effects.others is None or interface.arguments is None:
            return program
        with _autocast_of(interface):
            bare = self._captured(interface.arguments, options, plan, keeps_values=False)
        return Program(compiled(bare, options, self._name, None), bare, options, plan)

    def capture(self, arguments: Arguments, plan: TrainingPlan | None) -> Interface:
        self.modes.refresh()
        if isinstance(arguments, Entries):
            options = options_for_entries(self._options)
            parts = {
                name: self._captured(it, options, None) for name, it in arguments.calls.items()
            }
            return replace(joined(parts), signature=arguments.signature, arguments=arguments)
        interface = self._captured(arguments, self._options, plan)
        if self._options._batches > 1 and (label := self.python_state(interface, plan)):
            raise once_for_all_batches(label, self._options._batches)
        return interface

    def python_state(self, interface: Interface, plan: TrainingPlan | None) -> str | None:
        """The label of state that `forward` reads and changes, unless one graph serves for good.

        That is so if the first call only sets something up, as Hugging Face's classifiers do.
        """
        if (label := interface.effects.unsettled) is None or interface.arguments is None:
            return None
        with interface.effects.tried(), _autocast_of(interface), suppress(Exception):
            later = self._captured(interface.arguments, self._options, plan)
            is_alike = later.has_graph_of(interface) and later.has_weights_of(interface)
            if is_alike and later.effects.unsettled is None:
                return None
        return label

    def take(self, saved: SavedFile, plan: TrainingPlan | None, has_code: bool) -> None:
        """Makes the file's program the only one. If the module `has_code`, a call checks that."""
        program = Program(saved.executable, saved.interface(self._module), self._options, None)
        if not program.adopt(plan):
            raise Error("the file was compiled for another optimizer, or for other parameters")
        self._device.detach()
        self.clear()
        if self._options.connection_type is ConnectionType.Always:
            self._device.attach(program)
        self._all, self._unconfirmed = [program], (program, saved) if has_code else None
        self._grouped.restore(saved.weight_groups())
        self._grouped.is_compiled = True

    def capturer_of(self, program: Program) -> str | None:
        """That of the file which the program is from, if no capture here has confirmed it."""
        return None if (saved := self._file_of(program)) is None else saved.capturer

    def _captured(
        self,
        arguments: Arguments,
        options: Options,
        plan: TrainingPlan | None,
        keeps_values: bool = True,
    ) -> Interface:
        modes, groups = self.modes.by_id, self._grouped.groups()
        return captured(self._module, arguments, options, modes, plan, groups, keeps_values)

    def _file_of(self, program: Program) -> SavedFile | None:
        loaded, saved = self._unconfirmed or (None, None)
        return saved if loaded is program else None

    def _find(self, arguments: Arguments, plan: TrainingPlan | None) -> Program | str | None:
        """The program for the call; or else what has outdated the last one of its signature."""
        cause = None
        for index, program in enumerate(self._all):
            if not program.fits(arguments):
                continue
            if self._unconfirmed is not None and self._file_of(program) is not None:
                return "the loaded file"
            if (change := program.outdated_by(self.modes.by_id, plan)) is None:
                if index:
                    self._all.insert(0, self._all.pop(index))
                return program
            cause = cause or change
        return cause

    def _make(
        self, arguments: Arguments, plan: TrainingPlan | None, cause: str | None, attaches: bool
    ) -> Program:
        options, start = self._options, time.perf_counter()
        variants = [program for program in self._all if program.fits(arguments)]
        if not variants:
            _hooks.pre_compile.call()
        with error_context(f"the compile of {self._name}"):
            interface = self.capture(arguments, plan)
            if cause is not None:
                self._note_recapture(cause)
            twin = next((it for it in variants if self._serves(it, interface, plan)), None)
            if twin is not None:
                return self._keep(Program(twin.executable, interface, options, plan), [twin])
            if variants:
                _hooks.pre_compile.call()
            if plan is not None:
                plan.warn_of_lacking(interface.weights)
            shows_bar = options.show_compilation_progress_bar
            with progress_bar(f"Compiling {self._name}", shows_bar) as bar:
                executable = compiled(interface, options, self._name, bar)
                program = Program(executable, interface, options, plan)
                if attaches and interface.weight_without_value() is None:
                    self._device.attach(program, bar)
        loaded = [it for it in variants if self._file_of(it) is not None]
        self._keep(program, [*loaded, *variants[_MOST_VARIANTS - 1 :]])
        self.compilation_time = timedelta(seconds=time.perf_counter() - start)
        logger.info("Compiled %s in %.3f s", self._name, self.compilation_time.total_seconds())
        _hooks.post_compile.call()
        return program

    def _serves(self, program: Program, interface: Interface, plan: TrainingPlan | None) -> bool:
        """Whether the program's executable is what compiling the capture would give."""
        if not program.has_form_of(plan):
            return False
        saved = self._file_of(program)
        if saved is None:
            return interface.has_graph_of(program.interface)
        with error_context(f"the first call of {saved.name}"):
            return saved.is_compiled_from(interface)

    def _keep(self, program: Program, replaced: list[Program]) -> Program:
        self._all = [program, *(it for it in self._all if it not in replaced)]
        self._grouped.is_compiled = True
        if self._unconfirmed is not None and self._unconfirmed[0] in replaced:
            self._unconfirmed = None
        return program

    def _note_recapture(self, cause: str) -> None:
        logger.info("Capturing %s again, because of %s", self._name, cause)
        self._causes[cause] += 1
        if self._causes[cause] == _RECAPTURES_BEFORE_WARNING:
            logger.warning(
                "%s keeps being captured again, and compiled if its graph differs, because %s "
                "keeps changing. A number that varies costs nothing as a buffer or as a tensor "
                "argument",
                self._name,
                cause,
            )

    def _ensure_may_compile_for(self, arguments: Arguments) -> None:
        """A new signature needs an option, unless the model itself is the reason for it."""
        last = next((program for program in self._all if program.interface.is_of_module), None)
        if last is None or self._options.recompile_per_shape:
            return
        change = last.interface.dependencies.guards.change()
        if last.interface.effects.changes_arguments or (change and not is_of_argument(change)):
            return
        lines = "".join(f"\n  {line}" for line in last.differences(arguments))
        raise Error(
            f"{self._name} was compiled for other arguments:{lines}\n"
            "Pass arguments like those of the first call (pad a short batch, or give the "
            "DataLoader drop_last=True), or set Options.recompilePerShape(True)"
        )

    def _ensure_still_training(self) -> None:
        """After the executor's own `eval()`, a call is most likely meant as an evaluation."""
        if not self.modes.by_id[id(self._module)] and any(
            program.interface.is_in_training_mode for program in self._all
        ):
            raise Error(
                f"{self._name} was compiled in the mode train(), and each call updates its "
                "weights. Call train() again to go on; evaluate with poptile.inferenceModel"
            )


def _autocast_of(interface: Interface) -> torch.autocast:
    return torch.autocast("cpu", interface.autocast, enabled=interface.autocast is not None)
