"""A published run, and the compile that stands for it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import poptile
import torch

from hardware.models import Example


@dataclass(frozen=True)
class Training:
    optimizer: Callable[[Iterable[torch.Tensor]], torch.optim.Optimizer]
    accumulation: int
    #: Whether each replica held only a share of the optimizer's state.
    is_sharded: bool = False
    #: It gives a model and its options the published cuts, checkpoints and memory proportion.
    #: The state is then in streaming memory, as it was there.
    tune: Callable[[Any, poptile.Options], None] | None = None


@dataclass(frozen=True)
class Row:
    name: str
    #: That of one step of one replica.
    batch: int
    #: It takes the samples of a call.
    example: Callable[[int], Example]
    source: str
    #: Without it, the run proves only that the model fits.
    samples_per_second: float | None = None
    chip: str = "c600"
    #: Those of one replica.
    chips: int = 1
    replicas: int = 1
    training: Training | None = None
    #: If the products took 8-bit floats, the modules that stayed in `f16`.
    fp8_except: tuple[str, ...] | None = None
    io_tiles: int = 0
    device_iterations: int = 1
    #: Why the hardware may have taken much longer than its tiles did.
    caveat: str | None = None
    #: The title of the same run with the published cuts and checkpoints, if the compiler's own
    #: are so much better that only that one can be held to the lower bound.
    outruns: str | None = None
    #: The title of a row whose throughput this one should reach.
    keeps_pace_with: str | None = None
    #: The title of the same run on fewer chips. The ratio of the two is compared too.
    scales_from: str | None = None

    @property
    def title(self) -> str:
        return f"{self.name}-{self.batch}"

    @property
    def samples(self) -> int:
        """Those of one call."""
        batches = self.device_iterations * (self.training.accumulation if self.training else 1)
        return self.batch * self.replicas * batches

    @property
    def counts_host_io(self) -> bool:
        return self.training is not None or self.io_tiles > 0

    def executor(self) -> tuple[poptile.PoplarExecutor, dict[str, Any]]:
        """The model and its inputs. Unless the row is tuned, the compiler cuts and fits it."""
        options = poptile.Options().target(self.chip).replicationFactor(self.replicas)
        if self.io_tiles:
            options.deviceIterations(self.device_iterations)
            options.TensorLocations.numIOTiles(self.io_tiles)
        # The other sources do not name their partials, so those rows get the default.
        if self.chip == "c600" or self.training:
            options.Precision.setPartialsType(torch.half)
        if self.fp8_except is not None:
            options.Precision.setComputeType(torch.float8_e4m3fnuz, keep_float16=self.fp8_except)
        model, inputs = self.example(self.samples)
        if self.training and self.training.tune:
            self.training.tune(model, options)
        else:
            options.ipus(self.chips)
        if not self.training:
            return poptile.inferenceModel(model, options), inputs
        options.Training.gradientAccumulation(self.training.accumulation)
        state = poptile.TensorLocationSettings()
        state.useReplicatedTensorSharding(self.training.is_sharded)
        if self.training.tune:
            state.useOnChipStorage(False)
        options.TensorLocations.setOptimizerLocation(state)
        optimizer = self.training.optimizer(model.parameters())
        return poptile.trainingModel(model.train(), options, optimizer), inputs

    def report(self) -> dict[str, Any]:
        executor, inputs = self.executor()
        return executor.review(**inputs).report()
