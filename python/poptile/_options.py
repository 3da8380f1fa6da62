"""The settings that Poptile acts on. The others are in `_inert`."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, Self

import torch

from poptile._distributed import DistributedOptions
from poptile._errors import Error
from poptile._groups import group_of
from poptile._inert import InertOptions, InertTrainingOptions, PopartOptions
from poptile._locations import TensorLocationOptions
from poptile._option_group import checked_flag, checked_integer, checked_member, checked_proportion
from poptile._options_file import apply_environment, apply_file
from poptile._precision import PrecisionOptions
from poptile._strategies import PipelinedExecution
from poptile._target import CHIP_OF_VERSION, target_text
from poptile.enums import CommGroupType, ConnectionType, OutputMode, ReductionType


class TrainingOptions(InertTrainingOptions):
    """`Options.Training`."""

    gradient_accumulation = 1
    accumulation_and_replication_reduction_type = ReductionType.Mean
    automatic_loss_scaling = False

    def setAutomaticLossScaling(self, enabled: bool = True) -> Self:
        """Lets the device adjust the loss scaling, and skip the steps whose gradients overflow."""
        return self._set(automatic_loss_scaling=checked_flag("setAutomaticLossScaling", enabled))

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        """Makes each update from this many batches. An inference model refuses more than 1."""
        count = checked_integer("gradientAccumulation", gradient_accumulation)
        return self._set(gradient_accumulation=count)

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        """Whether the gradients of an update's batches and replicas are averaged or summed."""
        if reduction_type not in (ReductionType.Mean, ReductionType.Sum):
            raise Error(
                "accumulationAndReplicationReductionType must be ReductionType.Mean or "
                f"ReductionType.Sum, but is {reduction_type!r}"
            )
        return self._set(accumulation_and_replication_reduction_type=reduction_type)


class Options(InertOptions):
    """How a model is compiled and run.

    Setters chain, and values read back in snake case. Options freeze once a model or a
    `DataLoader` has them; `clone()` gives a free copy. New options start with the settings in
    the variable POPTORCH_DEFAULT_OPTIONS.
    """

    Distributed: DistributedOptions
    Precision: PrecisionOptions
    TensorLocations: TensorLocationOptions
    Training: TrainingOptions
    _Popart: PopartOptions

    device_iterations = 1
    output_mode = OutputMode.Default
    output_return_period = 1
    anchored_tensors: Mapping[str, tuple[str, OutputMode, int]] = {}
    available_memory_proportion: Mapping[int, float] = {}
    execution_strategy: PipelinedExecution | None = None
    ipu_count: int | Literal["auto"] = 1
    tensor_parallel = 1
    replication_factor = 1
    broadcast_buffers = True
    sync_batch_norm_replicas: int | None = None
    input_group_size = 1
    input_group_type = CommGroupType.Consecutive
    synthetic_data = False
    connection_type = ConnectionType.Always
    ipu_version: int | None = None
    random_seed: int | None = None
    updatable_named_buffers: tuple[str, ...] = ()
    log_cycle_count = False
    show_compilation_progress_bar = True
    model_name: str | None = None
    target_name: str | None = None
    finest_split = False
    strict_mode = False
    recompile_per_shape = False
    compare_weights = True
    cache_path: str | None = None
    profile_dir: Path | None = None
    skipped_passes: tuple[str, ...] = ()
    _target_text: str | None = None

    def __init__(self) -> None:
        self._add_groups()
        apply_environment(self)

    def _add_groups(self) -> None:
        self._set(
            Distributed=DistributedOptions(),
            Precision=PrecisionOptions(),
            TensorLocations=TensorLocationOptions(),
            Training=TrainingOptions(),
            _Popart=PopartOptions(),
        )

    @property
    def _batches(self) -> int:
        """Those in the inputs of one call."""
        runs = self.device_iterations * self.Training.gradient_accumulation
        return runs * self.replication_factor // self._input_group["size"]

    @property
    def _input_group(self) -> dict[str, int]:
        return group_of(self.input_group_type, self.input_group_size, self.replication_factor)

    def deviceIterations(self, device_iterations: int) -> Self:
        """Runs the model this many times per call, on equal parts of axis 0 of each input."""
        return self._set(device_iterations=checked_integer("deviceIterations", device_iterations))

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        """Chooses the iterations whose outputs are returned. `EveryN` alone reads the period."""
        period = 1
        if checked_member("outputMode", output_mode, OutputMode) is OutputMode.EveryN:
            period = checked_integer("output_return_period", output_return_period)
        return self._set(output_mode=output_mode, output_return_period=period)

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int = 1,
    ) -> Self:
        """Keeps one of `getTensorNames()` for `getAnchoredTensor(short_name)`.

        Without a mode of its own, it has that of the outputs.
        """
        if not isinstance(short_name, str) or not isinstance(long_name, str):
            raise Error(f"anchorTensor takes two names, but got {short_name!r} and {long_name!r}")
        mode = OutputMode.Default if output_mode is None else output_mode
        anchor = (
            long_name,
            checked_member("output_mode", mode, OutputMode),
            checked_integer("output_return_period", output_return_period),
        )
        return self._set(anchored_tensors={**self.anchored_tensors, short_name: anchor})

    def setAvailableMemoryProportion(
        self, available_memory_proportion: Mapping[str, float]
    ) -> Self:
        """The share of each tile for one op's temporary memory, by chip: `{"IPU0": 0.3}`.

        Without one, the compiler searches for a way to make the model fit.
        """
        given, proportions = available_memory_proportion, {}
        for key in given if isinstance(given, Mapping) else [None]:
            if not isinstance(key, str) or not re.fullmatch("IPU[0-9]+", key):
                raise Error(f'memory proportions must be like {{"IPU0": 0.3}}, but are {given!r}')
            proportions[int(key[3:])] = checked_proportion(f"the proportion of {key}", given[key])
        return self._set(available_memory_proportion=proportions)

    def setExecutionStrategy(self, strategy: PipelinedExecution) -> Self:
        """How blocks become stages, and whether those are pipelined, sharded or phased."""
        if not isinstance(strategy, PipelinedExecution):
            raise Error(
                "a strategy is a PipelinedExecution or ShardedExecution, or a phased one, not "
                f"{strategy!r}"
            )
        return self._set(execution_strategy=strategy)

    def ipus(self, count: int | Literal["auto"]) -> Self:
        """Cuts a model without blocks over this many chips, or over the fewest on which it fits.

        `report()["stages"]` has the cuts. Without a strategy, the stages are pipelined if a call
        has enough batches for that.
        """
        is_auto = isinstance(count, str) and count == "auto"
        return self._set(ipu_count=count if is_auto else checked_integer("ipus", count))

    def tensorParallel(self, count: int) -> Self:
        """Splits each layer over this many chips, which work on it together.

        They are all the chips, unless `ipus` gives a multiple of them, or the model has blocks.
        """
        return self._set(tensor_parallel=checked_integer("tensorParallel", count))

    def replicationFactor(self, replication_factor: int) -> Self:
        """Runs this many copies of the model, each on its own part of axis 0 of each input."""
        count = checked_integer("replicationFactor", replication_factor)
        return self._set(replication_factor=count)

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        """Gives each group of this many replicas the same batches, so inputs are that much shorter.

        A group's replicas are in a row (`Consecutive`) or evenly spaced (`Orthogonal`).
        """
        size = checked_integer("input_group_size", input_group_size)
        kind = checked_member("input_group_type", input_group_type, CommGroupType)
        if kind not in (CommGroupType.Consecutive, CommGroupType.Orthogonal):
            raise Error(f"input_group_type must be Consecutive or Orthogonal, but is {kind.name}")
        return self._set(input_group_size=size, input_group_type=kind)

    def enableSyntheticData(self, enabled: bool = True) -> Self:
        """Takes the host's streams out of the cycles. A call ignores the values of its inputs.

        Floats are standard normal instead, and all else is zero.
        """
        return self._set(synthetic_data=checked_flag("enableSyntheticData", enabled))

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        """Whether all replicas take the first one's buffers after each batch."""
        return self._set(broadcast_buffers=checked_flag("broadcastBuffers", broadcast_buffers))

    def syncBatchNormReplicas(self, count: int) -> Self:
        """Each `nn.SyncBatchNorm` spans this many replicas in a row, rather than all."""
        return self._set(sync_batch_norm_replicas=checked_integer("syncBatchNormReplicas", count))

    def connectionType(self, connection_type: ConnectionType) -> Self:
        """When to attach to a chip. With `Never`, a model compiles but cannot run."""
        checked_member("connectionType", connection_type, ConnectionType)
        return self._set(connection_type=connection_type)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        """Compiles for version 1 (`mk1`), 2 (`mk2`) or 21 (`c600`), and never attaches."""
        if ipu_version not in CHIP_OF_VERSION:
            raise Error(f"ipu_version must be 1, 2 or 21, but is {ipu_version!r}")
        return self._set(ipu_version=ipu_version, connection_type=ConnectionType.Never)

    def randomSeed(self, random_seed: int) -> Self:
        """Seeds the generator on the device, and PyTorch's."""
        seed = checked_integer("randomSeed", random_seed, -(2**63), 2**64 - 1)
        self._set(random_seed=seed)
        torch.manual_seed(seed)
        return self

    def updatableNamedBuffers(self, buffers: Iterable[str]) -> Self:
        """Names the buffers that `copyNamedBuffersToDevice` uploads."""
        names = tuple(buffers) if isinstance(buffers, Iterable) else (None,)
        if isinstance(buffers, str) or not all(isinstance(name, str) for name in names):
            raise Error(f"updatableNamedBuffers takes a list of names, but got {buffers!r}")
        return self._set(updatable_named_buffers=names)

    def logCycleCount(self, log_cycle_count: bool = True) -> Self:
        """Logs the cycles of each call, at the level INFO."""
        return self._set(log_cycle_count=checked_flag("logCycleCount", log_cycle_count))

    def showCompilationProgressBar(self, show: bool = True) -> Self:
        """Whether a long compile draws a bar, if standard error is a terminal."""
        show = checked_flag("showCompilationProgressBar", show)
        return self._set(show_compilation_progress_bar=show)

    def modelName(self, name: str) -> Self:
        """What logs, errors and the progress bar call the model, in place of its class's name."""
        if not isinstance(name, str):
            raise Error(f"modelName must be a string, but is {name!r}")
        return self._set(model_name=name)

    def enableProfiling(self, profile_dir: str | os.PathLike[str] | None = None) -> Self:
        """Each compile writes report.html and trace.json here, even if the model does not fit.

        The default is the current folder.
        """
        if not isinstance(profile_dir, str | os.PathLike | None):
            raise Error(f"enableProfiling takes a folder, but got {profile_dir!r}")
        return self._set(profile_dir=Path(profile_dir or ".").absolute())

    def enableExecutableCaching(self, path: str | os.PathLike[str] | None) -> Self:
        """Keeps what is compiled in this folder, and reuses it. The model is still captured.

        With None, the folder is that of POPTORCH_CACHE_DIR, if that is set.
        """
        if not isinstance(path, str | os.PathLike | None):
            raise Error(f"enableExecutableCaching takes a folder, but got {path!r}")
        return self._set(cache_path=None if path is None else os.fspath(path))

    def skipPass(self, name: str) -> Self:
        """Leaves a pass out of the compile, such as "fuse_elementwise"."""
        if not isinstance(name, str):
            raise Error(f"skipPass takes the name of a pass, but got {name!r}")
        return self._set(skipped_passes=(*self.skipped_passes, name))

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Self:
        """Calls the setters that a file lists, such as `deviceIterations(4)`. No code is run."""
        self._ensure_not_frozen()
        apply_file(self, filepath)
        return self

    def target(self, target: str | os.PathLike[str]) -> Self:
        """The chip: "mk1", "mk2", "bow", "c600", or a TOML file, which is read now."""
        return self._set(_target_text=target_text(target), target_name=os.fspath(target))

    def finestSplit(self, finest_split: bool = True) -> Self:
        """Cuts every op over as many tiles as it can use."""
        return self._set(finest_split=checked_flag("finestSplit", finest_split))

    def strictMode(self, strict_mode: bool = True) -> Self:
        """Simulates phase by phase, at true addresses, with dead memory poisoned."""
        return self._set(strict_mode=checked_flag("strictMode", strict_mode))

    def recompilePerShape(self, recompile: bool = True) -> Self:
        """Compiles another program for a call that fits none so far, rather than refusing it."""
        return self._set(recompile_per_shape=checked_flag("recompilePerShape", recompile))

    def compareWeights(self, compare: bool = True) -> Self:
        """Whether each call reads all weights to find those that were edited on the host.

        Otherwise it trusts PyTorch's count of each tensor's writes, which misses those through
        `.data` or NumPy; they then need `copyWeightsToDevice()`.
        """
        return self._set(compare_weights=checked_flag("compareWeights", compare))


def plain_options() -> Options:
    """Options without the settings in POPTORCH_DEFAULT_OPTIONS, to describe a saved program."""
    options = Options.__new__(Options)
    options._add_groups()
    return options


def frozen(options: object) -> Options:
    """`options`, checked to be `Options` and frozen."""
    if not isinstance(options, Options):
        raise Error(f"options must be poptile.Options, but is a {type(options).__name__}")
    if not options._is_frozen:
        # Its stages could still be given other chips.
        options._set(execution_strategy=copy.deepcopy(options.execution_strategy))
    options._freeze()
    return options
