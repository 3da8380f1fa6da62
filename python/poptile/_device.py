"""The simulated chip of one executor, and the weights on it."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal

from torch import Tensor, nn

from poptile import _native
from poptile._arguments import Arguments
from poptile._errors import Error, RecoverableError, UnrecoverableError
from poptile._logging import logger
from poptile._options import Options
from poptile._program import Program, Results
from poptile._progress import Progress
from poptile._random_state import RANDOM_STATE, first_state
from poptile._tensors import from_native, to_native, write
from poptile._training_plan import TrainingPlan

FaultKind = Literal["parity", "link", "dead_tile"]

_LOCK = threading.RLock()
_DEVICES: "weakref.WeakSet[Device]" = weakref.WeakSet()


class Device:
    """Holds one program at a time, as a chip does.

    Edits on the host reach the chip at `attach` and at an upload, and at no other time. That takes
    care in two cases. Loading another program uploads all weights again; and after an upload of
    some weights, the native module reads the others again to redo its folding. If the options allow
    either, the module's weights are uploaded from private copies. Otherwise nothing is copied.

    What a training model changes is no edit on the host: it reaches the chip before the next call.
    """

    def __init__(self, module: nn.Module, options: Options) -> None:
        self._module = module
        self._is_strict = options.strict_mode
        self._needs_copies = options.recompile_per_shape or bool(options.updatable_named_buffers)
        self._loaded: tuple[Program, _native.Session] | None = None
        self._has_failed = False
        self._copies: dict[str, Tensor] = {}
        # The buffers that the device has changed, as last read, and how to find the host's.
        self._changed: dict[str, tuple[Tensor, Callable[[], Tensor]]] = {}
        # The host's tensors, and the names of those that another device has trained since.
        self._watched: dict[str, Tensor] = {}
        self._outdated: set[str] = set()
        self._seed = options.random_seed
        self._random_state: Tensor | None = None
        with _LOCK:
            _DEVICES.add(self)

    @property
    def is_attached(self) -> bool:
        return self._loaded is not None

    def plan(self, is_first: bool = False) -> TrainingPlan | None:
        """How the model is to be trained."""
        return None

    def attach(self, program: Program, progress: Progress | None = None) -> None:
        """Loads `program`, in place of any other."""
        is_switch = self._loaded is not None
        if is_switch:
            self._ensure_healthy()
            # The old program's memory is freed before the new one's is taken.
            self._unload()
        self._follow_training()
        if not (is_switch and self._copies):
            self._watch()
        session = program.executable.session(
            {name: to_native(value) for name, value in self._first_values(program).items()},
            self._host_functions(program),
            strict=self._is_strict,
            progress=progress,
        )
        self._loaded = program, session

    def detach(self) -> None:
        """Frees the chip. Buffers that it changed keep their values, unless a fault lost them."""
        if self._loaded is not None and self._has_failed:
            program = self._loaded[0]
            if lost := [n for n in program.executable.updated_weights if n in program.weights]:
                logger.warning(
                    "The device fault lost the values of %s. They start again from the host's",
                    ", ".join(lost),
                )
            self._changed = {k: v for k, v in self._changed.items() if k not in lost}
        self._unload()
        self._has_failed, self._copies = False, {}

    def destroy(self) -> None:
        """Frees the chip, and forgets the buffers that it changed."""
        self.detach()
        self._changed, self._watched = {}, {}

    def run(self, program: Program, arguments: Arguments) -> Results:
        """Computes a call that fits `program`, which is loaded if it is not."""
        try:
            return program.run(self._session_for(program), arguments)
        except (RecoverableError, UnrecoverableError):
            self._has_failed = True
            raise

    def upload(self, keep: Collection[str] = ()) -> None:
        """Gives the device the host's weights, apart from the changed buffers that `keep` names."""
        self._ensure_healthy()
        self._follow_training()
        if keep:
            self._read_changed()
        self._changed = {name: entry for name, entry in self._changed.items() if name in keep}
        if self._loaded is not None:
            self._watch()
            self._send(self._loaded[0].weights)

    def upload_buffers(self, names: Collection[str]) -> None:
        """Gives the device the host's values of these buffers alone."""
        self._ensure_healthy()
        # A buffer that modules share has several names, and the graph has one of them.
        wanted = {id(self._module.get_buffer(name)) for name in names}
        buffers = self._module.named_buffers(remove_duplicate=False)
        chosen = {name: buffer for name, buffer in buffers if id(buffer) in wanted}
        self._changed = {k: v for k, v in self._changed.items() if k not in chosen}
        if self._loaded is not None:
            self._copies |= {name: buffer.detach().clone() for name, buffer in chosen.items()}
            self._send([name for name in self._loaded[0].weights if name in chosen])

    def download(self) -> None:
        """Writes the buffers that the device has changed into the host's tensors."""
        self._ensure_healthy()
        self._follow_training()
        self._read_changed()
        for name, (value, find_host) in self._changed.items():
            host = find_host()
            if (host.dtype, host.shape) != (value.dtype, value.shape):
                raise Error(
                    f"`{name}` is {value.dtype} {list(value.shape)} on the device, "
                    f"but has become {host.dtype} {list(host.shape)} on the host"
                )
            write(host, value)

    def random_state(self, program: Program) -> Tensor:
        """The generator's seed and its count of steps."""
        self._read_random_state()
        if self._random_state is None and not program.draws:
            return first_state(self._seed or 0)
        if self._random_state is None:
            self._random_state = first_state(self._seed)
        return self._random_state

    def set_random_state(self, state: Tensor) -> None:
        self._ensure_healthy()
        if self._loaded is not None and self._loaded[0].draws:
            self._loaded[1].set_weights({RANDOM_STATE: to_native(state)})
        self._random_state = state

    def report(self, program: Program) -> str:
        """The report of `program`, with the time of its calls if it is loaded."""
        if self._loaded is not None and self._loaded[0] is program:
            return self._loaded[1].report()
        return program.executable.report()

    def export_onnx(self, program: Program) -> bytes:
        """`program` as ONNX, with the weights that loading it would upload."""
        self._follow_training()
        weights = {name: to_native(self._value(program, name)) for name in program.weights}
        return program.executable.export_onnx(weights)

    def current_values(self, program: Program) -> dict[str, Tensor]:
        """The weights that loading `program` would upload, with what calls have changed."""
        self._ensure_healthy()
        self._follow_training()
        self._read_changed()
        return Device._first_values(self, program)

    def inject_fault(self, kind: FaultKind, step: int, tile: int) -> None:
        if self._loaded is None:
            raise Error("a fault needs a model that is attached to a device")
        self._loaded[1].inject_fault(kind, step, tile)

    def _host_functions(self, program: Program) -> "Mapping[str, _native._HostFunction]":
        return program.interface.host_functions

    def _value(self, program: Program, name: str) -> Tensor:
        if name in self._changed:
            return self._changed[name][0]
        return self._copies[name] if name in self._copies else program.weights[name]()

    def _send(self, names: Collection[str]) -> None:
        assert self._loaded is not None
        program, session = self._loaded
        session.set_weights({name: to_native(self._value(program, name)) for name in names})

    def _session_for(self, program: Program) -> _native.Session:
        if self._loaded is None or self._loaded[0] is not program:
            self.attach(program)
        self._follow_training()
        assert self._loaded is not None
        return self._loaded[1]

    def _first_values(self, program: Program) -> dict[str, Tensor]:
        values = {name: self._value(program, name) for name in program.weights}
        if program.draws:
            values[RANDOM_STATE] = self.random_state(program)
        return values

    def _unload(self) -> None:
        if self._loaded is not None and not self._has_failed:
            self._read_changed()
            self._read_random_state()
        self._loaded = None

    def _watch(self) -> None:
        """Notes the module's tensors as they are now."""
        weights = dict(self._module.named_parameters(remove_duplicate=False))
        self._watched = {**weights, **dict(self._module.named_buffers(remove_duplicate=False))}
        self._copy(self._watched)

    def _copy(self, named: Mapping[str, Tensor]) -> None:
        if self._needs_copies:
            distinct = {id(tensor): tensor for tensor in named.values()}
            clones = {key: tensor.detach().clone() for key, tensor in distinct.items()}
            self._copies |= {name: clones[id(tensor)] for name, tensor in named.items()}

    def _announce(self, tensors: Iterable[Tensor]) -> None:
        """Tells the other devices that training has changed these."""
        changed = set(map(id, tensors))
        with _LOCK:
            for other in (device for device in _DEVICES if device is not self):
                watched = list(other._watched.items())
                other._outdated |= {name for name, tensor in watched if id(tensor) in changed}

    def _follow_training(self) -> None:
        """Takes over what other devices have announced."""
        if not self._outdated or self._has_failed:
            return
        with _LOCK:
            names, self._outdated = self._outdated & self._watched.keys(), set()
        try:
            self._changed = {k: v for k, v in self._changed.items() if k not in names}
            if self._copies:
                self._copy({name: self._watched[name] for name in names})
            if self._loaded is not None:
                self._send(names.intersection(self._loaded[0].executable.weights))
        except BaseException:
            self._outdated |= names
            raise

    def _read_random_state(self) -> None:
        if self._loaded is not None and self._loaded[0].draws:
            self._random_state = from_native(self._loaded[1].weight(RANDOM_STATE))

    def _read_changed(self) -> None:
        if self._loaded is not None:
            program, session = self._loaded
            for name in program.executable.updated_weights:
                if name in program.weights:
                    self._changed[name] = from_native(session.weight(name)), program.weights[name]

    def _ensure_healthy(self) -> None:
        if self._has_failed:
            raise Error("the device has had a fault; detachFromDevice() resets it")
