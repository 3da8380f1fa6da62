"""Files from `torch.jit.script` and `torch.jit.trace`, against `torch.jit.load`."""

import enum
import math
from typing import NamedTuple, Optional, Union

import numpy as np
import pytest
import timm
import torch
import torchvision
from model_files import assert_same
from torch import Tensor, nn
from torch.nn import functional as F

X = torch.linspace(-1, 2, 12).reshape(3, 4)


def test_an_mlp_with_relu(files):
    path = files.script(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2)))
    files.compare(path, X)
    files.compare(path, X[0])
    assert "16" in files.command("sweep", path, "--shape", "3x4", "--batch-sizes", "2,16")


def test_resnet18_is_the_same_graph_scripted_and_traced(files):
    model, x = torchvision.models.resnet18(num_classes=10), torch.randn(1, 3, 32, 32)
    files.compare(scripted := files.script(model), x, atol=1e-5, rtol=1e-4)
    texts = [
        files.command("show", path, "--shape", "1x3x32x32", "--stage", "ir")
        for path in (scripted, files.trace(model, x))
    ]
    assert texts[0] == texts[1]


def test_a_traced_efficientnet_pads_by_float_arithmetic_on_sizes(files):
    model = timm.create_model("tf_efficientnet_b0", num_classes=10)
    x = torch.randn(1, 3, 33, 40)
    files.compare(files.trace(model, x), x)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, scale_factor=0.5, mode="area"),
        # In `f32`, as the trace has it, 10 times 0.7 is 7.
        lambda x: F.interpolate(x, scale_factor=0.7, mode="bilinear", recompute_scale_factor=True),
        lambda x: x[..., : torch.as_tensor(x.shape[-1]).float().sqrt().ceil().long()],
        lambda x: x.flatten()[: torch.stack([torch.as_tensor(n) for n in x.shape]).sum().add_(1)],
        lambda x: x[0, 0, (x.sum() > 0).long()],
    ],
)
def test_traced_numbers(files, function):
    x = torch.randn(1, 2, 10, 9)
    files.compare(files.trace(Calling(function), x), x)


class Layers(nn.Module):
    """PyTorch's own layers, whose code is full of checks and branches."""

    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 4, 2), nn.GRU(4, 4, bidirectional=True)
        self.transformer = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
        self.rest = nn.Sequential(
            nn.InstanceNorm1d(3),
            nn.Upsample(scale_factor=1.5, mode="linear"),
            nn.ConvTranspose1d(3, 2, 2),
            nn.GroupNorm(1, 2),
            nn.Softmax(-1),
        )

    def forward(self, x):
        y = self.gru(self.lstm(x)[0])[0]
        return self.rest(self.transformer(y, y, src_key_padding_mask=x[..., 0] > 1.5))


def test_pytorchs_layers(files):
    files.compare(files.script(Layers()), torch.stack([X, X.flip(1) / 2]))


def test_a_transformer_finds_out_on_the_tiles_whether_its_mask_is_causal(files):
    path, x = files.script(nn.Transformer(4, 2, 1, 1, 8)), torch.randn(3, 2, 4)
    causal, other = nn.Transformer.generate_square_subsequent_mask(3), torch.randn(3, 3)
    files.compare(path, x, x, other, causal)
    files.compare(path, x, x, causal, other)


class Pair(NamedTuple):
    tensor: Tensor
    count: int


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


class Box:
    def __init__(self, x: Tensor):
        self.x = x

    def twice(self) -> Tensor:
        self.x = self.x * 2
        return self.x


class Attributes(nn.Module):
    pair: Pair

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Tanh()})
        self.sizes, self.scales = [2, -1], {"a": 0.5, "b": 3.0}
        self.mode, self.pair = Mode.MEAN, Pair(torch.ones(4), 2)
        self.dtype, self.device = torch.float16, torch.device("cpu")

    def forward(self, x, mask: Optional[Tensor] = None, shift: tuple[int, float] = (1, -0.5)):  # noqa: UP045
        outputs: dict[str, Tensor] = {}
        for name, layer in self.layers.items():
            x = layer(x) * self.scales[name]
            outputs[name] = x
        if mask is not None:
            x = x * mask
        x = x.sum(0) if self.mode == Mode.SUM else x.mean(0) * self.mode.value
        box = Box(x + self.pair.tensor * self.pair.count + shift[1])
        box.twice()
        with torch.no_grad():
            outputs["box"] = box.twice().view(self.sizes).to(self.device, self.dtype)
        return outputs


def lists(x: Tensor):
    rows = [row * 2 for row in x]
    alias = rows
    alias.append(x[0])
    rows.insert(1, x[1])
    del rows[0]
    rows[-1] = rows.pop() + rows[0]
    rows += [x[2]]
    rows.reverse()
    shape = list(x.shape)[::-1] + [1] * 2
    numbers = sorted(shape)
    numbers += [sum(shape), max(shape), shape.count(1), shape.index(3)]
    numbers += [int(4 in shape), int(shape[:2] == [4, 3]), int(any([n > 3 for n in shape]))]
    return torch.stack(rows[::2] + rows[-2:]), torch.tensor(numbers), torch.tensor([[1.5], [2.0]])


def dictionaries_and_strings(x: Tensor):
    table = {1: x, 2: x + 1}
    table[3] = table.pop(1) * 2
    table.update({2: x - 1})
    names = {f"key{key}".upper(): value for key, value in table.items()}
    for name in "KEY2,KEY9".split(","):  # noqa: SIM905
        if name in names and name.startswith("KE"):
            names[name[-1] + str(len(name))] = names.get(name, x) * float("2.5")
    return names


def numbers(x: Tensor):
    n = x.shape[1]
    whole = [-n // 3, -n % 3, n << 2 | 1, n & 6 ^ 1, math.ceil(n / 3), abs(-n), min(n, 2)]
    real = [n**2, round(n / 1.6), math.log(n, 2), math.sqrt(n), math.exp(-n), max(n, 4.5)]
    for step in range(n, -3, -3):
        whole.append(step)
    return torch.tensor(whole), torch.tensor(real), x.long() * 2**n


def kind_of(value: Union[int, Tensor, list[int]]) -> int:  # noqa: UP007
    return 1 if isinstance(value, int) else 2 if isinstance(value, Tensor) else 3


def properties(x: Tensor):
    flags = [x.is_cuda, x.is_floating_point(), x.dtype == torch.float32, x.device.type == "cpu"]
    flags += [x.is_contiguous(), x.t().is_contiguous(), x.requires_grad]
    sizes = [kind_of(1), kind_of(x), kind_of([1]), x.t().stride(1)]
    sizes += torch.broadcast_shapes(x.shape, [2, 1, 1])
    wider = x.to(torch.promote_types(x.dtype, torch.float64))
    return torch.tensor(flags), torch.tensor(sizes), x.to(wider, False, True)


def identities(x: Tensor):
    same = [x.float() is x, x.cpu() is x, F.dropout(x, training=False) is x]
    return torch.tensor(same + [x.double() is x, x[0] is x[1], x + 0 is x])  # noqa: RUF005


def empty_lists(x: Tensor):
    whole: list[int] = []
    real: list[float] = []
    return torch.cat([torch.tensor(whole), x[0].long()]), x.long() + sum(real), x * kind_of(whole)


def floats_as_text(x: Tensor):
    return torch.tensor([len(str(x.size(0) / n)) for n in [30.0, 1.5, 1e-20, 7e5, 1e-10, 2.0]])


def early_exits(x: Tensor):
    for row in range(x.shape[0]):
        if row == 0:
            continue
        if row == 2:
            return x * row
        x = x + row
    return x


def branch(x: Tensor):
    if x.sum() > 0:
        y, scale, pair = x.exp(), 2, (x + 1, [x * 2])
    elif x.min() < -1.5:
        y, scale, pair = x.abs(), 3, (x, [x - 1])
    else:
        y, scale, pair = x, 3, (x, [x])
    return y * scale + pair[0] * pair[1][0], scale


def early_return(x: Tensor):
    if bool((x < 0).all()):
        return {"y": x * 0, "z": x}
    y = x.relu()
    if y.max() > 1 and y.min() == 0:
        return {"y": y / y.max(), "z": x}
    return {"y": y, "z": -x}


def branch_that_writes(x: Tensor):
    y, results = x * 2, [x, x + 1]
    row = y[1]
    if x.mean() > 0:
        y += 1
        results[0] = x * 3
    else:
        y[0].zero_()
    return y, row, results


def numbers_from_tensors(x: Tensor):
    top, at = x.max().item(), int(x.sum(1).argmax())
    first: list[float] = x[0].tolist()
    y = x.half() * top + x[at].clamp(min=float(x.mean())).half()
    others = x.long() * top, x.sum() / top, torch.full([2], at - 1), x[:, at - 4]
    return y, others, torch.tensor([at // 2, at % 2]), torch.equal(x, x.abs()), first[1] + 0.5


def unused_shapes(x: Tensor, wants_part: bool = False):
    part = x[0] if x.sum() > 0 else x
    return part if wants_part else x + 1


def numbers_beside_rank_0(x: Tensor):
    top = x.abs().max()
    count, half = (x > 0).sum(dtype=torch.uint8), (x.sum() * 1000).half()
    half *= float(top.ceil())
    exact = x.long().masked_fill(x > 0, float(top.double() * 1e8 + 1))
    near = (x * 10).long() >= float(top.double() * 10 + 1e-7)
    return (
        count / int(top * 150),
        half * float(top * 1e-8) * 1e4,
        half,
        exact,
        count + int(top),
        near,
    )


def torchscripts_arithmetic(x: Tensor):
    top, maybe_nan, nan = float(x.abs().max()), float(x.min().log()), float("nan") * x.size(0)
    known = [
        x.size(0) * 1.0 // 0.1,
        max(nan, 1.0),
        min([1.0, nan]),
        divmod(x.size(0) * 1.0, 0.1)[1],
    ]
    read = [top // 0.1, max(maybe_nan, 1.0), min([1.0, maybe_nan]), round(top * 1e30)]
    rest = math.fmod(-top, 0.3), math.fmod(-x.size(0), 2), math.log(top, 2), math.ldexp(top, 3)
    return torch.tensor(known + read), rest, x.narrow(1, int(top), 2)


def counted_until_a_break(x: Tensor):
    total, scales, columns = x[:, :1], [2.0, 3.0, 5.0, 7.0], torch.tensor([1, 2])
    for step in range(4):
        total = total + x[:, step : step + 1] * scales[step]
        if total.abs().max() > 12:
            break
    if x.sum() > 0:
        total = total + x[:, : int(columns[1])].sum()
    return total


def halving(x: Tensor):
    rounds, a, b = 0, 0, 1
    while x.abs().max() > 0.3:
        x = x / 2
        rounds += 1
        a, b = b, a + b
    return x, rounds, a


def newton(x: Tensor):
    guess, target = torch.ones_like(x), x.abs() + 1
    for _ in range(50):
        guess = (guess + target / guess) / 2
        if (guess * guess - target).abs().max() < 1e-2:
            break
    return guess


def nested_loops(x: Tensor):
    history, state = torch.zeros(6, 4), [x[0], x[1]]
    for step in range(int(x.max().clamp(0, 2) * 3)):
        while state[0].norm() > 1:
            state = [state[0] * 0.5, state[1] + 1]
        if step % 2 == 0:
            continue
        history[step] = state[1]
        history[-1, 0] += 1
        state = [state[0] * 3, state[1]]
    return history, state


def search(x: Tensor):
    row = 0
    while row < x.shape[0]:
        if x[row].sum() > 1:
            return x[row]
        row += 1
    return x.mean(0)


def test_attributes_and_defaults_are_decided_at_compile_time(files):
    files.compare(path := files.script(Attributes()), X)
    assert "If(" not in files.command("show", path, "--shape", "3x4", "--stage", "ir")


@pytest.mark.parametrize(
    "function",
    [
        lists,
        dictionaries_and_strings,
        numbers,
        properties,
        identities,
        empty_lists,
        floats_as_text,
        early_exits,
    ],
)
def test_python_is_decided_at_compile_time(files, function):
    files.compare(files.script(Calling(function)), X)


@pytest.mark.parametrize(
    "function",
    [
        branch,
        early_return,
        branch_that_writes,
        numbers_from_tensors,
        unused_shapes,
        numbers_beside_rank_0,
        torchscripts_arithmetic,
        counted_until_a_break,
        halving,
        newton,
        nested_loops,
        search,
    ],
)
def test_a_tensor_decides_on_the_tiles(files, function):
    path = files.script(Calling(function))
    for x in X, -X, X / 10, X / 4 - 1:
        files.compare(path, x)


def checked(x: Tensor):
    if x.dim() != 2:
        raise ValueError(f"expected a matrix, got {x.dim()} axes")
    assert x.max() < 3, f"{x.max()} is too large"
    if x.min() < -2:
        raise RuntimeError("too small")
    return x + 1


def test_an_exception_is_an_error_or_a_check_with_its_line(files):
    files.compare(path := files.script(Calling(checked)), X)
    line = checked.__code__.co_firstlineno
    files.refuses(path, X[0], saying=f"files.py:{line + 2}.*ValueError: expected a matrix, got 1")
    files.refuses(path, X * 2, saying=f"files.py:{line + 3}.*is too large")
    files.refuses(path, X - 2, saying="RuntimeError: too small")


def failing_at_times(x: Tensor):
    if x.sum() < 0:
        x = x @ x
    return x + int(x.max().log())


def test_other_errors_that_depend_on_data_fail_the_call(files):
    files.compare(path := files.script(Calling(failing_at_times)), X)
    files.refuses(path, -X, saying=r"aten.matmul.*f32\[3,4\]")
    files.refuses(path, X * 0, saying="infinite, NaN or too large")


def identity_after_a_choice(x: Tensor):
    y = x * 3 if x.sum() > 0 else x
    return x + 1 if y is x else x


def size_from_a_count(x: Tensor):
    rounds = 0
    while x.sum() > 1:
        rounds += 1
        x = x / 2 + torch.ones(rounds).sum() / 100
    return x


def uneven_branch(x: Tensor):
    return x if x.sum() > 0 else x[0]


def growing_list(x: Tensor):
    steps = [x]
    while x.sum() > 1:
        x = x / 2
        steps.append(x)
    return torch.stack(steps)


def size_from_data(x: Tensor):
    return torch.zeros(int(x.max()))


def axis_from_data(x: Tensor):
    return x.max(int(x.max() > 0))[0]


def key_from_data(x: Tensor):
    return {"0": x, "2": -x}[str(int(x.max()))]


def write_after_choice(x: Tensor):
    a, b = x + 1, x + 2
    chosen = a if x.sum() > 0 else b
    chosen += 1
    return a


def write_before_reading_the_choice(x: Tensor):
    y = a = x + 1
    while y.sum() > 100:
        y = y / 2
    a += 1
    return y, a


def write_beside_a_view(x: Tensor):
    y = x * 2
    row = y[0]
    if x.sum() > 0:
        y += 1
        x = x + row
    return x


def change_of_a_chosen_list(x: Tensor):
    a, b = [x], [x * 2]
    chosen = a if x.sum() > 0 else b
    chosen[0] = x * 3
    return a[0]


def never_ends(x: Tensor):
    while x.dim() > 0:
        pass
    return x


def autocast(x: Tensor):
    with torch.autocast("cpu"):
        return x @ x.t()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (uneven_branch, r"branch on a tensor's value .* f32\[3,4\] or f32\[4\]; give it the same"),
        (growing_list, "loop on a tensor's value .* length of a list.*; keep it in a tensor"),
        (size_from_data, "must be known at compile time"),
        (axis_from_data, "must be known at compile time"),
        (key_from_data, "must be known at compile time"),
        (write_after_choice, "depends on a branch or a loop.*clone"),
        (write_before_reading_the_choice, "depends on a branch or a loop.*clone"),
        (write_beside_a_view, "may share its memory; clone"),
        (change_of_a_chosen_list, "make a new one"),
        (identity_after_a_choice, "instead of using `is`"),
        (size_from_a_count, "may have over 32 rounds.*known at compile time"),
        (never_ends, "runs too long"),
        (autocast, "autocast.*trace or export"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_its_way_out(files, function, message):
    files.refuses(files.script(Calling(function)), X, saying=message)


class Cached(nn.Module):
    cache: dict[str, Tensor]

    def __init__(self):
        super().__init__()
        self.table, self.cache, self.last = nn.Parameter(torch.randn(4)), {}, torch.empty(0)

    def forward(self, x):
        if "table" not in self.cache:
            self.cache["table"] = self.table.exp()
        self.last = x * self.cache["table"]
        return self.last


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Remembering(nn.Module):
    first: Optional[Tensor]  # noqa: UP045

    def __init__(self):
        super().__init__()
        self.first = None

    def forward(self, x):
        first = self.first
        if first is None:
            self.first = first = x
        return x + first


class Transposing(nn.Module):
    """From its second call on, `reshape` copies the state."""

    def __init__(self):
        super().__init__()
        self.state = torch.zeros(3, 4)

    def forward(self, x):
        self.state.reshape(-1).add_(1)
        y = self.state * 2
        self.state = (x.t().contiguous() * 2).t()
        return y


class Asking(Transposing):
    """From its second call on, the state is not contiguous."""

    def forward(self, x):
        y = x + 1 if self.state.is_contiguous() else x
        self.state = (x.t().contiguous() * 2).t()
        return y


class Sharing(nn.Module):
    """From its second call on, the write reaches both attributes."""

    def __init__(self):
        super().__init__()
        self.a, self.b = torch.zeros(3, 4), torch.ones(3, 4)

    def forward(self, x):
        self.a.add_(x)
        y = self.a + self.b
        self.b = self.a
        return y


def test_a_cache_is_followed_and_other_state_in_python_is_refused(files):
    files.compare(files.script(Cached()), X)
    files.refuses(files.script(Counting()), X, saying="changes `calls`.*in a buffer")
    files.refuses(files.script(Remembering()), X, saying="changes `first`.*in a buffer")
    files.refuses(files.script(Asking()), X, saying="changes `state`")
    files.refuses(files.script(Sharing()), X, saying="changes `b`")
    files.refuses(files.script(Transposing()), X, saying="depends on strides")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.sums = nn.LSTMCell(4, 4), [torch.ones(3, 4)]
        self.state = torch.zeros(3, 4), torch.ones(3, 4)
        self.register_buffer("total", torch.ones(3, 4))

    def forward(self, x):
        self.state = self.cell(x, self.state)
        self.sums[0] += self.state[0]
        if x.sum() > 0:
            self.total += x
        return self.total * self.sums[0]


def test_state_in_tensors_is_kept_between_calls(files):
    loaded, out = torch.jit.load(path := files.script(Recurrent())), files.folder / "out"
    batches = [X, -X, X * 2]
    np.save(inputs := files.folder / "x.npy", torch.cat(batches))
    files.command("run", path, "--input", inputs, "--device-iterations", 3, "--out", out)
    assert_same([np.load(out / "0.npy")], torch.cat([loaded(x) for x in batches]))


@torch.jit.interface
class Layer(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


class Choosing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Tanh(), nn.Linear(4, 4)])

    def forward(self, x):
        layer: Layer = self.layers[x.dim() - 1]
        return layer.forward(x)


def test_a_layer_is_chosen_through_an_interface(files):
    for x in X, X[0]:
        files.compare(files.script(Choosing()), x)


class TwoInputs(nn.Module):
    def forward(self, pair: tuple[Tensor, Tensor], mask: Optional[Tensor]):  # noqa: UP045
        return pair[0] - pair[1] if mask is None else pair[0] * mask - pair[1]


class ManyInputs(nn.Module):
    def forward(self, images: list[Tensor]):
        return torch.stack(images)


def test_inputs_follow_from_the_parameters_types(files):
    files.compare(files.script(TwoInputs()), (X, X[0]), X * 2)
    files.refuses(files.script(ManyInputs()), X, saying="`images` is of the type List.*tuple")


class Defaults(nn.Module):
    def forward(self, x, rounds: int, mask: Optional[Tensor] = None, scale: float = 2.0):  # noqa: UP045
        for _ in range(rounds):
            x = x * scale
        return x if mask is None else x * mask


def test_a_default_counts_unless_its_input_is_given(files):
    path, arrays = files.script(Defaults()), files.folder / "inputs.npz"
    for given in {}, {"mask": X.flip(0)}, {"scale": 0.5, "mask": X[0]}:
        np.savez(arrays, x=X, rounds=3, **given)
        files.command("run", path, "--input", arrays, "--out", files.folder / "out")
        assert_same([np.load(files.folder / "out/0.npy")], Defaults()(X, 3, **given))
    assert_same(files.run(path, X, torch.tensor(1), X[1]), X * 2 * X[1])


def double_input(module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] * 2


def add_input(module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + inputs[0]


def test_hooks_run(files):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    for module in model, model[0]:
        module.register_forward_pre_hook(double_input)
        module.register_forward_hook(add_input)
    files.compare(files.script(model), X)


def test_a_frozen_module(files):
    frozen = torch.jit.freeze(torch.jit.script(Layers().eval()))
    frozen.save(path := files.folder / "frozen.pt")
    files.compare(path, torch.stack([X, X.flip(1) / 2]))


def test_a_quantized_model_is_named_as_such(files):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    files.refuses(files.trace(model, X), X, saying="quantized with torch.ao.*ONNX")
