"""`.pt2` files with open sizes and nested graphs, against `torch.export.load`."""

import collections
import dataclasses
import itertools
import json
import zipfile

import pytest
import torch
from model_files import Refused, assert_same, own_result
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.export import Dim
from torch.nn import functional as F

X = torch.linspace(-1, 2, 12).reshape(3, 4)
AUTO = Dim.AUTO

Point = collections.namedtuple("Point", "y x")
torch.utils._pytree._register_namedtuple(Point, serialized_type_name="tests.Point")


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    labels: torch.Tensor | None
    size: torch.Tensor


torch.export.register_dataclass(Batch, serialized_type_name="tests.Batch")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)

    def forward(self, x):
        return self.function(self, x)


def agrees_with_the_loader(files, path, inputs):
    """Poptile runs just the inputs that PyTorch runs, and PyTorch runs some but not all of them."""
    loaded, verdicts = torch.export.load(path).module(), set()
    for x in inputs:
        try:
            expected = loaded(x)
        except (AssertionError, RuntimeError):
            files.refuses(path, x, saying="was exported|fail a check")
            verdicts.add("refused")
        else:
            assert_same(files.run(path, x), expected)
            verdicts.add("run")
    assert verdicts == {"run", "refused"}


@pytest.mark.parametrize("strict", [False, True])
def test_pooling_at_other_sizes_and_at_batch_1(files, strict):
    model, shapes = nn.Sequential(nn.MaxPool2d(2), nn.ReLU()), [dict.fromkeys([0, 2, 3], AUTO)]
    path = files.export(model, torch.randn(2, 3, 8, 8), dynamic_shapes=shapes, strict=strict)
    sizes = [(1, 3, 12, 12), (5, 3, 9, 4), (2, 3, 3, 8), (2, 4, 8, 8), (1, 3, 8, 8)]
    agrees_with_the_loader(files, path, [torch.randn(size) for size in sizes])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x[: x.shape[0] >> 1] * (x.shape[0] & 3) * (2 if x.shape[0] & 1 else 3),
        lambda _, x: F.interpolate(x[None, None], scale_factor=0.7),
        lambda _, x: x * (x.shape[0] / 4 if x.shape[0] ** 0.5 > 2.5 else 1),
        lambda _, x: x.view(3, -1)[:, : max(x.shape[0] // 4, 2)],
    ],
)
def test_guards_and_arithmetic_on_sizes(files, function, strict):
    path = files.export(
        Calling(function), torch.randn(9), dynamic_shapes=[{0: AUTO}], strict=strict
    )
    agrees_with_the_loader(files, path, [torch.randn(size) for size in range(1, 16)])


def test_declared_ranges(files):
    for least in 2, 4:
        shapes = [{0: Dim("n", min=least, max=6)}]
        path = files.export(nn.ReLU(), torch.randn(5), dynamic_shapes=shapes)
        agrees_with_the_loader(files, path, [torch.randn(size) for size in range(9)])


def test_sizes_that_are_derived_from_one_that_no_axis_has(files):
    n, model = Dim("n", max=5), Calling(lambda _, x: x[0][::2] + x[1][1:])
    path = files.export(
        model, [torch.randn(8), torch.randn(5)], dynamic_shapes=[[{0: 2 * n}, {0: n + 1}]]
    )
    sizes = itertools.product([4, 6, 7, 10, 12], [3, 4, 5, 6, 7])
    agrees_with_the_loader(files, path, [[torch.randn(a), torch.randn(b)] for a, b in sizes])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("pack", "pick"),
    [
        (Point, lambda point: point.x),
        (lambda a, b: Batch(a, None, b), lambda batch: batch.size),
        (lambda a, b: {"x": a, "X": (3, b)}, lambda named: named["X"][1]),
        (lambda a, b: {7: a, 0: b}, lambda numbered: numbered[0]),
    ],
)
def test_guards_and_samples_in_containers(files, pack, pick, strict):
    model = Calling(lambda _, x: pick(x) * (2 if pick(x).shape[0] % 3 == 1 else 3))
    first, second, shapes = torch.randn(5), torch.randn(5), torch.export.ShapesCollection()
    shapes[first] = shapes[second] = {0: AUTO}
    path = files.export(model, pack(first, second), dynamic_shapes=shapes, strict=strict)
    assert_same(files.run(path), second * 3)
    assert_same(files.run(path, torch.ones(7), torch.ones(6)), torch.full([6], 3.0))
    files.refuses(path, torch.ones(6), torch.ones(7), saying=r"sizes with \(L\[.*% 3")


def test_a_dynamic_integer_keeps_its_example(files):
    model = Calling(lambda _, x: x[0] * x[1] * (2 if x[1] > 2 else 1))
    path = files.export(model, (X, 3), dynamic_shapes=[({0: AUTO}, Dim.DYNAMIC)])
    files.compare(path, (X[:2], 3))


def test_a_guard_that_is_not_understood_is_quoted(files):
    old = files.export(nn.ReLU(), X, dynamic_shapes=[{0: AUTO}])
    with (
        zipfile.ZipFile(old) as source,
        zipfile.ZipFile(path := files.folder / "a.pt2", "w") as copy,
    ):
        for name in source.namelist():
            data = source.read(name)
            if name.endswith("models/model.json"):
                data = json.dumps(json.loads(data) | {"guards_code": ["math.gamma(3) > 1"]})
            copy.writestr(name, data)
    files.compare(path, X)
    files.refuses(
        path, X[:2], saying=r"cannot work out the file's guard math.gamma\(3\) > 1; export"
    )


def autocast(model, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y, products = model.linear(x), torch.einsum("ij,kj->ik", x, x)
        with torch.autocast("cpu", enabled=False):
            exact = x @ x.t()
        mixed = y + x, torch.cat([y, x]), F.mse_loss(y, y * 2), torch.addmm(x, products, x)
    return y, products, exact, mixed, model.linear(x)


def cond(model, x):
    def inner(x):
        return torch.cond(x.min() < -1.5, torch.sin, torch.cos, (x,)), x.sum()

    return torch.cond(x.sum() > 0, lambda x: (model.linear(x), x.mean()), inner, (x,))


def while_loop(model, x):
    def halve(rounds, x):
        return rounds + 1, x / 2 + model.linear.bias.detach() / 100

    return torch.while_loop(lambda _, x: x.abs().max() > 0.3, halve, (torch.tensor(0), x))


def scans(model, x):
    state, steps = scan(lambda c, x: (model.linear(c) + x, c * 2), x[0].clone(), x, reverse=True)
    running = associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (x, x + 1), 0)
    return state, steps, running, map_rows(lambda row: model.linear(row).sum(), x)


def nested_results(_, x):
    def row(v):
        return torch.cond(v.sum() > 0, lambda v: v + 1, lambda v: v * 2, (v,))

    def total(carried, v):
        return carried + v, scan(lambda c, item: (c + item, item.clone()), v[0].clone(), v)[0]

    return map_rows(row, x), scan(total, x[0].clone(), x)


def items(_, x):
    at = x.sum(1).argmax().item()
    torch._check(at >= 0)
    torch._check(at < 3)
    return x * x.max().item() + (at + 1), x[at], x.sum().half() / (x.abs().max() * 1e5).item()


@torch.compiler.nested_compile_region
def region(x):
    return x.sin() * 2


@pytest.mark.parametrize(
    "function",
    [autocast, cond, while_loop, scans, nested_results, items, lambda _, x: region(region(x))],
)
def test_nested_graphs(files, function):
    path = files.export(Calling(function), X)
    loaded = torch.export.load(path)
    torch.export.save(loaded.run_decompositions(), core := files.folder / "core.pt2")
    for file, x in itertools.product([path, core], [X, -X, X / 10, X / 4 - 1]):
        files.compare(file, x)


def test_autocast_casts_the_mask_of_attention(files):
    def attend(_, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            q = x.bfloat16()
            return F.scaled_dot_product_attention(q, q, q, attn_mask=300 + x[:, :3] / 2)

    files.compare(files.export(Calling(attend), X), X)


def test_squeeze_and_a_tensor_of_sizes_at_batch_1(files):
    model = Calling(lambda model, x: (model.linear(x).squeeze(), torch.tensor([x.shape[0], 2])))
    files.compare(files.export(model, X, dynamic_shapes=[{0: AUTO}]), X[:1])


def test_a_cond_on_sizes_is_decided_at_compile_time(files):
    model = Calling(lambda _, x: torch.cond(x.shape[0] > 2, torch.sin, torch.cos, (x,)))
    path = files.export(model, X, dynamic_shapes=[{0: Dim("n")}])
    for x in X, X[:2]:
        assert_same(files.run(path, x), own_result(path, x))
    assert "If(" not in files.command("show", path, "--stage", "ir")


def test_an_op_without_a_rule_is_named_within_a_branch(files):
    model = Calling(lambda _, x: torch.cond(x.sum() > 0, torch.special.airy_ai, torch.cos, (x,)))
    with pytest.raises(Refused, match="special_airy_ai"):
        files.run(files.export(model, X), X)
