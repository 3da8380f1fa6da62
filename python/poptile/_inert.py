"""Every name of PopTorch that Poptile has but does not act on.

A name that could not change a simulated run is `Ignored`: accepted, and logged once. One that
could is `Refused`, except for the values that ask for nothing. To build a name, take it out of this
file and move it in docs/poptorch-names.md, to which a test holds it.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, TypeVar

from poptile._errors import Error, not_built
from poptile._logging import log_no_effect
from poptile._option_group import OptionGroup
from poptile.enums import MeanReductionStrategy, SyncPattern

_Group = TypeVar("_Group", bound=OptionGroup)

SIMULATED = "the chip is simulated"
_NO_POPART = "Poptile does not use PopART"


class _Setter:
    """A setter of one value, which reads back under the name `field`."""

    def __init__(self, field: str, default: object) -> None:
        self._field = field
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name
        setattr(owner, self._field, self._default)

    def __get__(self, group: _Group, owner: type) -> Callable[..., _Group]:
        def set_value(*args: object, **kwargs: object) -> _Group:
            values = [*args, *kwargs.values()]
            if not values and isinstance(self._default, bool):
                values = [True]
            if len(values) != 1:
                raise TypeError(f"{self._name} takes one argument, but got {len(values)}")
            group._ensure_not_frozen()
            self._admit(values[0])
            return group._set(**{self._field: copy.deepcopy(values[0])})

        return set_value

    def _admit(self, value: object) -> None:
        raise NotImplementedError


class Ignored(_Setter):
    """A setter whose value reads back and does nothing else."""

    def __init__(self, field: str, default: object, reason: str) -> None:
        super().__init__(field, default)
        self._reason = reason

    def _admit(self, value: object) -> None:
        log_no_effect(self._name, self._reason)


class Refused(_Setter):
    """A setter that takes its default alone."""

    def _admit(self, value: object) -> None:
        if value != self._default:
            raise not_built(f"{self._name}({value!r})")


def refused(name: str) -> Callable[..., NoReturn]:
    """A function or a method that says that it is not built."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise not_built(name)

    refuse.__name__ = refuse.__qualname__ = name
    refuse.__doc__ = "Not built yet."
    return refuse


class RefusedClass:
    """A class that can be named in annotations and `isinstance`, but has no instances."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise not_built(type(self).__name__)


class InertOptions(OptionGroup):
    """The part of `Options` that is not acted on."""

    autoRoundNumIPUs = Ignored("auto_round_num_ipus", False, "any number of chips will do")
    enableStableNorm = Ignored("enable_stable_norm", False, "norms always use the stable formula")
    relaxOptimizerAttributesChecks = Ignored(
        "relax_optimizer_attributes_checks", False, "any setting of an optimizer may change"
    )
    syncPattern = Ignored("sync_pattern", SyncPattern.Full, SIMULATED)
    useIpuId = Ignored("ipu_id", None, SIMULATED)
    useIpuModel = Ignored("use_model", False, SIMULATED)

    enableSyntheticData = Refused("synthetic_data", False)
    inputReplicaGrouping = refused("inputReplicaGrouping")


class InertTrainingOptions(OptionGroup):
    """The part of `Options.Training` that is not acted on."""

    setMeanAccumulationAndReplicationReductionStrategy = Ignored(
        "mean_accumulation_and_replication_reduction_strategy",
        MeanReductionStrategy.Post,
        "each gradient is always divided before it is added",
    )


class InertTensorLocationOptions(OptionGroup):
    """The part of `Options.TensorLocations` that is not acted on."""

    numIOTiles = Refused("num_io_tiles", 0)


class PopartOptions(OptionGroup):
    """`Options._Popart`."""

    # The keys that would change a run, each with the value that asks for nothing.
    _REFUSED_KEYS: Mapping[str, object] = {
        "enableFloatingPointChecks": False,
        "enableReplicatedGraphs": False,
        "enableStochasticRounding": False,
        "partialsTypeMatMuls": "float",
        "replicatedGraphCount": 1,
        "syntheticDataMode": 0,
    }

    _PRECISION_SETTERS: Mapping[str, str] = {
        "enableFloatingPointChecks": "enableFloatingPointExceptions",
        "enableStochasticRounding": "enableStochasticRounding",
        "partialsTypeMatMuls": "setPartialsType",
    }

    popart_options: Mapping[str, Any] = {}
    setEngineOptions = Ignored("engine_options", {}, _NO_POPART)

    def set(self, key: str, value: object) -> Self:
        """Sets a session option of PopART."""
        if key not in self._REFUSED_KEYS:
            log_no_effect(f"_Popart.set({key!r})", _NO_POPART)
        elif value != self._REFUSED_KEYS[key]:
            call = f"_Popart.set({key!r}, {value!r})"
            if setter := self._PRECISION_SETTERS.get(key):
                raise Error(f"{call} is not built; use Options.Precision.{setter}")
            raise not_built(call)
        return self._set(popart_options={**self.popart_options, key: value})

    def setPatterns(self, patterns: Mapping[str, bool], level: int = 2) -> Self:
        """Chooses the rewrites of PopART."""
        log_no_effect("setPatterns", _NO_POPART)
        return self._set(
            popart_options={**self.popart_options, "patterns": patterns, "patterns_level": level}
        )


class InertExecutor:
    """The part of `PoplarExecutor` that is not built."""

    getPerfCounters = refused("getPerfCounters")


class Phase(RefusedClass): ...


class SerialPhasedExecution(RefusedClass): ...


class ParallelPhasedExecution(RefusedClass): ...
