"""The chip of a training model, whose weights and optimizer state come back on their own."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

from torch import Tensor, jit, nn
from torch.optim import Optimizer

from poptile import _loss_scale, _native, _stale
from poptile._arguments import Arguments
from poptile._device import Device
from poptile._distributed import Peers
from poptile._optimizer_state import OptimizerState, hand_over
from poptile._options import Options
from poptile._program import Program, Results
from poptile._progress import Progress
from poptile._random_state import first_state
from poptile._tensors import from_native
from poptile._training_plan import TrainingPlan


class TrainingDevice(Device):
    """After a call, each host tensor that the chip has changed is stale.

    Before the chip is given up they are all fetched. So the host then has all there is to know, and
    another program, another optimizer state and a checkpoint are all loaded in the same way.
    """

    def __init__(self, module: nn.Module, options: Options, optimizer: Optimizer) -> None:
        super().__init__(module, options)
        self._options = options
        self._needs_copies = bool(options.updatable_named_buffers)
        self._plan = TrainingPlan(module, optimizer, options)
        self._state: OptimizerState | None = None
        self._sent_settings: str | None = None
        # The host's tensors that a call changes, each with the function that fetches it.
        self._trained: list[tuple[Tensor, Callable[[], Tensor]]] = []
        # TorchScript reads its weights without Python, so nothing would notice.
        self._is_scripted = any(isinstance(part, jit.ScriptModule) for part in module.modules())
        self._peers = Peers(options.Distributed) if options.Distributed.num_processes > 1 else None
        self._has_met_peers = False

    def attach(self, program: Program, progress: Progress | None = None) -> None:
        """Several processes all start from the first one's weights and seed."""
        if self._peers is not None and not self._has_met_peers:
            form = repr((program.executable.weight_types, self._options._batches))
            seed = int(first_state(self._seed)[0])
            self._seed = self._peers.agree(form, self._module, seed)
            self._has_met_peers = True
        super().attach(program, progress)

    def plan(self, is_first: bool = False) -> TrainingPlan:
        """The settings as of the first compile, `set_optimizer` or the optimizer's last load."""
        if is_first or self._plan.is_reloaded:
            self.set_optimizer(self._plan.optimizer)
        return self._plan

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """Takes effect in the next call. The moments stay, if the algorithm does."""
        old, self._plan = self._plan, TrainingPlan(self._module, optimizer, self._options)
        if optimizer is not old.optimizer and self._plan.kind == old.kind:
            hand_over(old.optimizer, optimizer)

    def run(self, program: Program, arguments: Arguments) -> Results:
        optimizer = self._plan.optimizer
        if self._state is not None and self._state.is_replaced_in(optimizer):
            self.attach(program)
        session = self._session_for(program)
        assert self._state is not None and program.training is not None
        if self._sent_settings != program.training:
            session.set_training(program.training)
            self._sent_settings = program.training
        try:
            results = super().run(program, arguments)
        except BaseException:
            # Some device iterations may have ended.
            if not self._has_failed:
                steps = (from_native(session.weight(name)) for name in self._state.step_names)
                self._mark(program, session, has_stepped=any(steps))
            raise
        self._mark(program, session, has_stepped=True)
        # A scheduler warns unless the optimizer has stepped before it.
        optimizer._opt_called = True  # type: ignore[attr-defined]
        return results

    def upload(self, keep: Collection[str] = ()) -> None:
        super().upload(keep)
        if self._loaded is not None and self._state is not None:
            self._send(self._state.tensors())
        # The module may hold other tensors now.
        self._fetch()
        self._trained = []
        self._announce([*self._module.parameters(), *self._module.buffers()])

    def current_values(self, program: Program) -> dict[str, Tensor]:
        values, optimizer = super().current_values(program), self._plan.optimizer
        state = OptimizerState(program, self._plan).first_values(optimizer)
        return values | state | _loss_scale.values_in(optimizer, program.executable.weights)

    def _mark(self, program: Program, session: _native.Session, has_stepped: bool) -> None:
        assert self._state is not None
        if has_stepped and not self._state.is_created:
            self._state.create_in(self._plan.optimizer)
            self._trained = []
        if not self._trained:
            self._watched |= self._state.tensors()
            names = (name for name in program.executable.updated_weights if name in self._watched)
            self._trained = [
                (self._watched[name], partial(_read, session, name, self._state.scaling(name)))
                for name in names
            ]
        _stale.mark(self._trained)
        self._announce(tensor for tensor, _ in self._trained)
        # A host function runs within a call, when the chip cannot be asked for a weight.
        if self._is_scripted or program.interface.host_functions:
            self._fetch()

    def _first_values(self, program: Program) -> dict[str, Tensor]:
        self._state, self._sent_settings = OptimizerState(program, self._plan), None
        self._watched |= self._state.tensors()
        return super()._first_values(program) | self._state.first_values(self._plan.optimizer)

    def _host_functions(self, program: Program) -> "Mapping[str, _native._HostFunction]":
        return {
            **program.interface.host_functions,
            **(self._peers.host_functions() if self._peers else {}),
        }

    def _watch(self) -> None:
        super()._watch()
        if self._state is not None:
            self._watched |= self._state.tensors()

    def _value(self, program: Program, name: str) -> Tensor:
        if name in program.weights:
            return super()._value(program, name)
        assert self._state is not None
        return self._state.for_device(name)

    def _fetch(self) -> None:
        _stale.refresh(tensor for tensor, _ in self._trained)

    def _read_changed(self) -> None:
        self._fetch()

    def _unload(self) -> None:
        if self._has_failed and self._state is not None:
            if any(map(_stale.is_stale, self._state.tensors().values())):
                self._state.drop_from(self._plan.optimizer)
            _stale.forget(tensor for tensor, _ in self._trained)
        super()._unload()
        self._state, self._trained, self._copies = None, [], {}


def _read(session: _native.Session, name: str, scaling: float) -> Tensor:
    """A stale tensor keeps this alive, so it must not refer to any host tensor in turn."""
    value = from_native(session.weight(name))
    return value if scaling == 1 else value.double() / scaling
