"""The simulated chip of one executor, and the weights on it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from poptile import _native
from poptile._arguments import Arguments
from poptile._capture.effects import Call
from poptile._distributed import Peers
from poptile._errors import Error, RecoverableError, UnrecoverableError
from poptile._homes import Home, Uploads
from poptile._optimizer_state import homes_in_optimizer
from poptile._options import Options
from poptile._program import Program, Results
from poptile._progress import Progress
from poptile._random_state import RANDOM_STATE, RandomState
from poptile._tensors import from_native, to_native
from poptile.enums import ConnectionType

FaultKind = Literal["parity", "link", "dead_tile"]


@dataclass
class _Chip:
    """A session, and what it has been given."""

    executable: _native.Executable
    session: _native.Session
    uploads: Uploads
    host_functions: "dict[str, _native._HostFunction]" = field(default_factory=dict)
    """Those of the program that runs, which may share its executable with another."""
    training: str | None = None

    def read(self, name: str) -> Tensor:
        return from_native(self.session.weight(name))


class Device:
    """Holds one executable at a time, as a chip does.

    The host has the true value of every weight. A call first uploads those that differ on the chip,
    and ends by writing back those that it has changed. So the chip can be given up at any time.
    """

    def __init__(self, module: nn.Module, options: Options, is_training: bool) -> None:
        self._module, self._options = module, options
        self.random_state = RandomState(options.random_seed)
        self.replica_buffers: dict[str, Tensor] = {}
        """Each replica's value of the buffers in which they differ. The module has the first's."""
        self._has_own_buffers = options.replication_factor > 1 and not options.broadcast_buffers
        self._chip: _Chip | None = None
        self._has_failed = self.is_running = False
        self._homes: tuple[object, list[Home]] = None, []
        is_one_of_several = is_training and options.Distributed.num_processes > 1
        self._peers = Peers(options.Distributed) if is_one_of_several else None
        self._has_met_peers = False

    @property
    def is_attached(self) -> bool:
        return self._chip is not None

    def ensure_exists(self) -> None:
        if self._options.connection_type is ConnectionType.Never:
            raise Error(
                "the model has no device, because of ConnectionType.Never or useOfflineIpuTarget. "
                "It offers compile(), stage() and report()"
            )

    def attach(self, program: Program, progress: Progress | None = None) -> _Chip:
        """Loads the program's executable, unless the chip has it."""
        if self._chip is not None and self._chip.executable is program.executable:
            return self._chip
        self._ensure_usable()
        ensure_values(program)
        # The old program's memory is freed before the new one's is taken.
        self._chip = None
        if self._peers is not None and not self._has_met_peers:
            # Several processes all start from the first one's weights.
            form = repr((program.executable.weight_types, self._options._batches))
            self._peers.agree(form, self._module)
            self._has_met_peers = True
        homes, uploads = self._homes_of(program), Uploads(self._options.compare_weights)
        hosts = _found(homes)
        marks = uploads.look(hosts)
        functions: dict[str, _native._HostFunction] = {}
        session = program.executable.session(
            {name: to_native(value) for name, value in _for_device(homes, hosts).items()},
            {name: partial(_call, functions, name) for name in program.interface.host_functions}
            | (self._peers.host_functions() if self._peers else {}),
            strict=self._options.strict_mode,
            progress=progress,
        )
        self._restore_replicas(session)
        uploads.note(marks)
        self._chip = _Chip(program.executable, session, uploads, functions)
        return self._chip

    def detach(self) -> None:
        """Frees the chip. After a fault, this is the reset."""
        self._ensure_idle()
        self._chip, self._has_failed, self._homes = None, False, (None, [])

    def doubt_weights(self) -> None:
        """Makes the next call upload all weights, whether or not they seem to differ."""
        self._ensure_usable()
        if self._chip is not None:
            self._chip.uploads.doubt()

    def run(self, program: Program, arguments: Arguments) -> Results:
        """Computes a call that fits `program`, which is loaded if it is not."""
        self._ensure_idle()
        program.check_arguments(arguments)
        if program.draws:
            self._begin_draws()
        try:
            chip = self._synchronized(program)
            self.is_running = True
            if not program.has_state:
                return program.run(chip.session, arguments)
            # Until they are written back. If that never happens, the call has not taken place.
            chip.uploads.doubt(program.updated_weights)
            try:
                results = program.run(chip.session, arguments)
            except (RecoverableError, UnrecoverableError):
                raise
            except BaseException:
                # Some of its batches may have ended.
                _native.uninterrupted(partial(self._write_back, chip, program, arguments, False))
                raise
            _native.uninterrupted(partial(self._write_back, chip, program, arguments, True))
            return results
        except (RecoverableError, UnrecoverableError):
            self._has_failed = True
            raise
        finally:
            self.is_running = False

    @contextmanager
    def holding(
        self, program: Program
    ) -> Iterator[Callable[[str, Sequence[Tensor]], list[Tensor]]]:
        """Keeps a program with entries on the chip, and gives a function that runs one of those."""
        self._ensure_idle()
        if program.draws:
            self._begin_draws()

        def run(entry: str, inputs: Sequence[Tensor]) -> list[Tensor]:
            try:
                outputs, _ = chip.session.run([to_native(x) for x in inputs], entry)
            except BaseException as error:
                # It may have stored only some of its state, so the next call loads the chip again.
                self._has_failed = isinstance(error, RecoverableError | UnrecoverableError)
                self._chip = self._chip if self._has_failed else None
                raise
            return [from_native(array) for array in outputs]

        chip, self.is_running = self._synchronized(program), True
        chip.uploads.doubt(program.updated_weights)
        try:
            yield run
        finally:
            self.is_running = False
            if self._chip is not None and not self._has_failed:
                _native.uninterrupted(
                    partial(self._download, chip, program, program.updated_weights)
                )

    def values(self, program: Program) -> dict[str, Tensor]:
        """The weights that a call would start from. They come from the host, not the chip."""
        ensure_values(program)
        if program.draws:
            self.random_state.current()
        homes = self._homes_of(program)
        return _for_device(homes, _found(homes))

    def report(self, program: Program) -> str:
        """The report of `program`, with the time of its calls if it is loaded."""
        chip = self._chip
        if chip is not None and chip.executable is program.executable and not self.is_running:
            return chip.session.report()
        return program.executable.report()

    def inject_fault(self, kind: FaultKind, step: int, tile: int) -> None:
        self._ensure_idle()
        if self._chip is None:
            raise Error("a fault needs a model that is attached to a device")
        self._chip.session.inject_fault(kind, step, tile)

    def _begin_draws(self) -> None:
        state = self.random_state.begin_call()
        if self._peers is not None:
            # They must round alike, whatever each one's program has seeded.
            self._peers.follow_first(state)

    def _synchronized(self, program: Program) -> _Chip:
        """The chip, with the program and with the host's values."""
        chip = self.attach(program)
        if program.weights or program.has_state:
            homes = self._homes_of(program)
            hosts = _found(homes)
            if len(hosts) < len(homes) and chip.uploads.has_any(
                home.name for home in homes if home.name not in hosts
            ):
                # The optimizer's state has been cleared, and only a new session has first values.
                self._ensure_usable()
                self._chip = None
                del chip
                return self._synchronized(program)
            marks = chip.uploads.look(hosts)
            if names := chip.uploads.differing(marks):
                chip.uploads.doubt(names)
                values = _for_device(homes, {name: hosts[name] for name in names})
                chip.session.set_weights({name: to_native(x) for name, x in values.items()})
                self._restore_replicas(chip.session)
                chip.uploads.note(marks)
        if chip.training != program.training and program.training is not None:
            chip.training = None
            chip.session.set_training(program.training)
            chip.training = program.training
        if functions := program.interface.host_functions:
            chip.host_functions.update(functions)
        return chip

    def _write_back(
        self, chip: _Chip, program: Program, arguments: Arguments, has_ended: bool
    ) -> None:
        """A signal handler sees the host before all of this or after it, so it can checkpoint."""
        effects = program.interface.effects
        self._download(chip, program, program.updated_weights - effects.weights)
        if self._has_own_buffers:
            stale = {f"replicas.{name}" for name in program.updated_weights}
            # A buffer that is cut over chips is listed piece by piece, as `NAME#PIECE`.
            self.replica_buffers = {
                name: x
                for name, x in self.replica_buffers.items()
                if name.split("#")[0] not in stale
            } | {name: from_native(x) for name, x in chip.session.replica_buffers().items()}
        # The copy has memory of PyTorch's own, which can be moved and resized.
        call = Call(arguments, lambda name: chip.read(name).clone())
        for assignments in (effects.others if has_ended else None, effects.carried):
            if assignments is not None:
                assignments.apply(call)
        if has_ended and program.plan is not None:
            # A scheduler warns unless the optimizer has stepped before it.
            program.plan.optimizer._opt_called = True  # type: ignore[attr-defined]

    def _download(self, chip: _Chip, program: Program, names: frozenset[str]) -> None:
        homes = (home for home in self._homes_of(program) if home.name in names)
        chip.uploads.download(chip.session, homes, chip.read)

    def _restore_replicas(self, session: _native.Session) -> None:
        if buffers := self.replica_buffers:
            session.restore_replica_buffers({name: to_native(x) for name, x in buffers.items()})

    def _homes_of(self, program: Program) -> list[Home]:
        plan = program.plan
        key = program, plan and (plan.optimizer, list(map(id, plan.parameters.values())))
        if self._homes[0] != key:
            homes = [Home(name, find) for name, find in program.weights.items()]
            if plan is not None:
                homes += homes_in_optimizer(program, plan)
            if program.draws:
                homes.append(Home(RANDOM_STATE, partial(getattr, self.random_state, "tensor")))
            self._homes = key, homes
        return self._homes[1]

    def _ensure_idle(self) -> None:
        if self.is_running:
            raise Error(
                "the model is in the middle of a call. A signal handler or a callback of generate "
                "may read its weights and save it, but not call, upload or detach the executor"
            )

    def _ensure_usable(self) -> None:
        self._ensure_idle()
        if self._has_failed:
            raise Error("the device has had a fault; detachFromDevice() resets it")


def ensure_values(program: Program) -> None:
    if (name := program.interface.weight_without_value()) is not None:
        raise Error(
            f"`{name}` is on the meta device, so it has no values. Such a model offers compile(), "
            "review(), reviewGenerate() and report(); load its weights to run or save it"
        )


def _found(homes: list[Home]) -> dict[str, Tensor]:
    return {home.name: host for home in homes if (host := home.find()) is not None}


def _for_device(homes: list[Home], hosts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {home.name: home.for_device(hosts[home.name]) for home in homes if home.name in hosts}


def _call(functions: Mapping[str, Callable[..., Any]], name: str, arrays: object) -> Any:
    return functions[name](arrays)
