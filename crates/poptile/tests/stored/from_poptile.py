"""Writes executables in the current format, with their expected results. Its argument is the
format's number. A file that exists is never written again.

Between them they hold every kind of step, kernel, op and optimizer that a file can, and every kind
of value that Python attaches. Each `.npz` file has the inputs, and then the first output of the
second call.
"""

import copy
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import poptile
import torch
from poptile import _native
from torch import Tensor, nn

UNARY = """neg abs sign floor ceil round trunc sqrt exp expm1 log log1p log2 log10 sin cos tan asin
    acos atan sinh cosh tanh asinh atanh erf erfc lgamma"""
BINARY = "add sub mul div fmod pow atan2 hypot maximum minimum eq ne lt le gt ge"
BITWISE = "gcd bitwise_left_shift bitwise_right_shift bitwise_and bitwise_or bitwise_xor"


class Ops(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2)
        self.cell = nn.RNN(4, 4)

    def forward(self, x: Tensor, index: Tensor) -> dict[str, Tensor]:
        row, other = x[0], x[1].flip(0)
        floats = sum(getattr(torch, name)(row) for name in UNARY.split()) + (row + 1).acosh()
        floats = sum((getattr(torch, name)(row, other) for name in BINARY.split()), floats)
        integers = sum(getattr(torch, name)(index + 5, ~-index + 1) for name in BITWISE.split())
        layers = nn.functional.max_pool1d(self.norm(self.conv(x[None])), 2)
        moved = x.index_add(1, index, x[:, index]).cumsum(1).sort().values
        moved[0, :2] = row.prod()
        (chosen,) = poptile.cond(row.sum() > 0, lambda a: a * 2, [row], lambda a: a - 1, [row])
        padded = nn.functional.pad(self.cell(x)[0].t(), (0, 1), value=-1.5)
        parts = [floats, integers, layers, moved, chosen, padded]
        return {"all": torch.cat([part.flatten().float() for part in parts])}


class Stages(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        with poptile.Block(ipu_id=0):
            x = self.first(x).tanh()
        with poptile.Block(ipu_id=1):
            return nn.functional.mse_loss(self.second(x), y)


def small_chip(chip: str = "tiles = 2") -> poptile.Options:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chip.toml").write_text(chip)
        return poptile.Options().target(Path(folder, "chip.toml"))


def inference(stem: Path) -> None:
    model, x, index = Ops().eval(), torch.rand(2, 4) * 0.8 + 0.1, torch.tensor([3, 0, 3])
    executor = poptile.inferenceModel(model, small_chip().finestSplit())
    executor.compileAndExport(f"{stem}.ptile", x, index, export_model=False)
    np.savez(f"{stem}.npz", x=x, index=index, expected=model(x, index)["all"].detach())


def training(stem: Path) -> None:
    """It is saved after one step. The loss of the third depends on the optimizer's state."""
    model, x, y = Stages(), torch.randn(6, 4), torch.randn(6, 4)
    twin, options = copy.deepcopy(model), small_chip().replicationFactor(2)
    options.outputMode(poptile.OutputMode.All).Training.gradientAccumulation(3)
    off_chip = poptile.TensorLocationSettings().useOnChipStorage(False).minElementsForOffChip(16)
    options.TensorLocations.setOptimizerLocation(off_chip)
    executor = poptile.trainingModel(model, options, torch.optim.Adam(model.parameters(), 0.1))
    executor(x, y)
    executor.save(f"{stem}.ptile", export_model=False)
    optimizer = torch.optim.Adam(twin.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        twin(x, y).backward()
        optimizer.step()
    losses = torch.stack([twin(*pair) for pair in zip(x, y, strict=True)])
    np.savez(f"{stem}.npz", x=x, y=y, expected=losses.detach())


def text(stem: Path) -> None:
    """From the command, so without attachments. The random bits are Random123's known answer."""
    dtypes = ["u8", "u16", "u32", "u64", "i8", "i16", "i32", "i64", "f16", "bf16", "f64", "f32"]
    casts = [f"%c{at + 1} = Cast(%c{at}, to={dtype})" for at, dtype in enumerate(dtypes)]
    graph = f"""ir {{
        input %c0: f32[2]  input %key: i64[2]  input %z: c64[1]  input %w: c128[1]
        {" ".join(casts)}
        %kept = RecomputationCheckpoint(%c12)
        %bits = Bitcast(%kept, to=i32)
        %random = Threefry(%key, %key)
        %halves = Cast(%random, to=i32)
        %least = Reduce(%bits, op="Min", axes=[0])
        %flags = Less(%bits, %least)
        %padded = Pad(%flags, pads=[0, 1], value=true)
        %truths = Cast(%padded, to=i32)
        %re = Real(%z)  %im = Imag(%w)  %a = Cast(%re, to=i32)  %b = Cast(%im, to=i32)
        %all = Concat(%bits, %halves, %least, %truths, %a, %b, axis=0)
        %wide = Cast(%all, to=f64)
        %base = Constant(value=f64[1]{{65536.0}})
        %low = Rem(%wide, %base)  %high = Div(%wide, %base)
        %both = Concat(%low, %high, axis=0)
        return %both
    }}"""
    with tempfile.TemporaryDirectory() as folder:
        model, chip = Path(folder, "model.txt"), Path(folder, "chip.toml")
        model.write_text(graph)
        chip.write_text("tiles = 1")
        line = ["poptile", "compile", str(model), "--target", str(chip), "--overflow", "ieee"]
        assert _native.main([*line, "-o", f"{stem}.ptile"]) == 0
    x = np.array([7, 3], np.float32)
    bits = x.view(np.int32)
    whole = np.array([*bits, 0x6B200159, 0x1CB996FC, bits.min(), 0, 0, 1, 2, 5], np.float64)
    z, w = np.array([2 + 3j], np.complex64), np.array([4 + 5j])
    expected = np.concatenate([whole % 65536, whole / 65536])
    np.savez(f"{stem}.npz", x=x, key=np.array([0, -1]), z=z, w=w, expected=expected)


class Host(nn.Module):
    """Its program calls the host functions `print` and `flip`, and checks its input."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in "ab"))
        self.unused = nn.Buffer(torch.arange(3), persistent=False)

    def forward(self, x: Tensor) -> Any:
        torch._assert_async(x.min() > 0, "x must be positive")
        with poptile.Attribute(note={"key": "value"}):
            y = poptile.ipu_print_tensor(self.layers(x), "y")
        return poptile.CPU(lambda a: a.flip(0), "flip")(y) + x


def host(stem: Path) -> None:
    model, x = Host(), torch.rand(2)
    options = small_chip().setExecutionStrategy(poptile.ShardedExecution())
    poptile.BeginBlock(model.layers, "layers", 0)
    poptile.inferenceModel(model, options).compileAndExport(f"{stem}.ptile", x)
    np.savez(f"{stem}.npz", x=x, expected=model(x).detach())


class Pair(NamedTuple):
    first: Tensor
    second: object


@dataclass
class Fields:
    pair: Pair
    rest: list[object]


class Calls(nn.Module):
    """Its arguments and results are of every kind that Python describes."""

    def forward(self, x: Tensor, *, more: dict[str, Any], shift: float = -float("inf")) -> Any:
        y = more["function"](x.as_strided([2], [2], 0) * more["scale"]).clamp(min=shift)
        drawn = y + torch.rand(2).floor()
        more["count"].add_(1)
        return drawn, Fields(Pair(-y, torch.half), [OrderedDict(a=y + 1), {3: None}])


def calls(stem: Path) -> None:
    x, count, options = torch.randn(4), torch.zeros(1), small_chip().randomSeed(5)
    more = {"function": torch.tanh, "scale": 2.0, "count": count.clone()}
    executor = poptile.inferenceModel(Calls(), options.skipPass("fuse_elementwise"))
    with torch.autocast("cpu", torch.bfloat16):
        executor(x, more=more)
    executor.save(f"{stem}.ptile", export_model=False)
    np.savez(f"{stem}.npz", x=x, count=count, expected=(x[::2] * 2).tanh())


def half(stem: Path) -> None:
    """The product is too large for its chip, so it runs in slices. Its sums are exact in f16."""

    class Product(nn.Module):
        def forward(self, x: Tensor, y: Tensor) -> Tensor:
            return (x @ y).relu().amax(1)

    x, y = torch.randint(-3, 4, (128, 2)).float(), torch.randint(-3, 4, (2, 128)).float()
    options = small_chip("tiles = 2\nbytes_per_tile = 16384")
    options.Precision.setComputeType(torch.half).setPartialsType(torch.half).setOverflow("nan")
    executor = poptile.inferenceModel(Product(), options)
    executor.compileAndExport(f"{stem}.ptile", x, y, export_model=False)
    assert executor.report()["fit"]["sliced"]
    np.savez(f"{stem}.npz", x=x, y=y, expected=Product()(x, y))


class Scale(nn.Module):
    """One parameter, so that its files are small."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2))

    def forward(self, x: Tensor) -> Tensor:
        return poptile.identity_loss(self.scaled(x).square(), "mean")

    def scaled(self, x: Tensor) -> Tensor:
        return x * self.weight


class Looped(Scale):
    def scaled(self, x: Tensor) -> Tensor:
        return poptile.for_loop(2, lambda h: (h * self.weight).tanh(), [x])[0]


class Counted(Scale):
    def __init__(self) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros(()))

    def scaled(self, x: Tensor) -> Tensor:
        self.count.add_(x.sum())
        return x * self.weight


class Split(Scale):
    def scaled(self, x: Tensor) -> Tensor:
        with poptile.Block(ipu_id=0):
            x = (x * self.weight).tanh()
        with poptile.Block(ipu_id=1):
            return x.sin()


Make = Callable[[Any], torch.optim.Optimizer]


def trained(
    stem: Path,
    model: nn.Module,
    make: Make,
    options: poptile.Options | None = None,
    reference: Make | None = None,
) -> None:
    """As `training`. The expected losses come from `reference`, or else from what `make` gives."""
    options = (options or small_chip("tiles = 1")).outputMode(poptile.OutputMode.All)
    x = torch.randn(options.replication_factor * options.Training.gradient_accumulation, 2)
    twin = copy.deepcopy(model)
    executor = poptile.trainingModel(model, options, make(model.parameters()))
    executor(x)
    executor.save(f"{stem}.ptile", export_model=False)
    optimizer = (reference or make)(twin.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        twin(x).backward()
        optimizer.step()
    losses = torch.stack([twin(row) for row in x]).squeeze()
    np.savez(f"{stem}.npz", x=x, expected=losses.detach())


def off_chip() -> poptile.TensorLocationSettings:
    return poptile.TensorLocationSettings().useOnChipStorage(False).minElementsForOffChip(2)


def sgd(stem: Path) -> None:
    options = small_chip("tiles = 1").anchorTensor("gradient", "Gradient___weight")
    trained(stem, Looped(), lambda p: torch.optim.SGD(p, 0.5, 0.9, nesterov=True), options)


def scaled_sgd(stem: Path) -> None:
    """Two stages take turns, with weights and activations in streaming memory."""
    options = small_chip("tiles = 1").setExecutionStrategy(poptile.ShardedExecution())
    options.TensorLocations.setWeightLocation(off_chip()).setActivationLocation(off_chip())
    options.Training.setAutomaticLossScaling()
    scaled = {"loss_scaling": 4.0, "velocity_scaling": 2.0}
    trained(stem, Split(), lambda p: poptile.optim.SGD(p, 0.5, 0.9, **scaled), options)


def adam(stem: Path) -> None:
    """A pipeline, with its stash and its accumulators in streaming memory."""
    options = small_chip("tiles = 1")
    options.TensorLocations.setActivationLocation(off_chip()).setAccumulatorLocation(off_chip())
    options.Training.gradientAccumulation(3)
    trained(stem, Split(), lambda p: poptile.optim.Adam(p, 0.1, amsgrad=True), options)


def adamw(stem: Path) -> None:
    """Two replicas share the optimizer's state, and take the first one's buffer."""
    options, shared = small_chip("tiles = 1").replicationFactor(2), poptile.TensorLocationSettings()
    shared.useReplicatedTensorSharding().minElementsForReplicatedTensorSharding(2)
    options.TensorLocations.setOptimizerLocation(shared)
    trained(stem, Counted(), lambda p: torch.optim.AdamW(p, 0.1), options)


def clipped_adamw(stem: Path) -> None:
    def reference(parameters: Any) -> torch.optim.Optimizer:
        optimizer = torch.optim.AdamW(parameters, 0.1)
        (weight,) = optimizer.param_groups[0]["params"]

        def clip(*_: object) -> None:
            nn.utils.clip_grad_norm_(weight, 0.01)

        optimizer.register_step_pre_hook(clip)
        return optimizer

    trained(
        stem, Scale(), lambda p: poptile.optim.AdamW(p, 0.1, max_grad_norm=0.01), None, reference
    )


def rmsprop(stem: Path) -> None:
    trained(stem, Scale(), lambda p: torch.optim.RMSprop(p, 0.01, momentum=0.9, centered=True))


class Formula(torch.optim.Optimizer):
    """Subtracts `change(state, weight, gradient)` from its one parameter."""

    def __init__(self, parameters: Any, change: Callable[[Any, Tensor, Tensor], Tensor]) -> None:
        super().__init__(parameters, {})
        self.change = change

    def step(self, closure: Any = None) -> Any:
        (weight,) = self.param_groups[0]["params"]
        weight.data -= self.change(self.state[weight], weight.data, weight.grad)


def tf_rmsprop(stem: Path) -> None:
    def change(state: Any, weight: Tensor, gradient: Tensor) -> Any:
        state["square"] = 0.99 * state.get("square", 1) + 0.01 * gradient**2
        step = 0.1 * gradient / (state["square"] + 0.5).sqrt()
        state["velocity"] = 0.9 * state.get("velocity", 0) + step
        return state["velocity"]

    def make(parameters: Any) -> torch.optim.Optimizer:
        return poptile.optim.RMSprop(parameters, 0.1, eps=0.5, momentum=0.9, use_tf_variant=True)

    trained(stem, Scale(), make, None, lambda p: Formula(p, change))


def lamb(stem: Path) -> None:
    def change(state: Any, weight: Tensor, gradient: Tensor) -> Any:
        step = state["step"] = state.get("step", 0) + 1
        state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * gradient
        state["square"] = 0.999 * state.get("square", 0) + 0.001 * gradient**2
        mean, square = state["mean"] / (1 - 0.9**step), state["square"] / (1 - 0.999**step)
        direction = mean / (square.sqrt() + 1e-8) + 0.01 * weight
        return 0.1 * weight.norm() / direction.norm() * direction

    trained(stem, Scale(), lambda p: poptile.optim.LAMB(p, 0.1), None, lambda p: Formula(p, change))


def main(format: str) -> None:
    optimizers = [sgd, scaled_sgd, adam, adamw, clipped_adamw, rmsprop, tf_rmsprop, lamb]
    for write in [inference, training, text, host, calls, half, *optimizers]:
        stem = Path(__file__).with_name(f"format-{format}-{write.__name__.replace('_', '-')}")
        if not stem.with_suffix(".npz").exists():
            torch.manual_seed(0)
            write(stem)


if __name__ == "__main__":
    # A pickle names its classes by their module, which the tests must be able to import.
    import from_poptile

    from_poptile.main(sys.argv[1])
