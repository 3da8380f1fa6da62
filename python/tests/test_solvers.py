"""Factorizations and solves: matrices that go in panels, gradients, faults and precision."""

import onnxruntime
import poptile
import pytest
import torch
from capturing import check, plain, refusal
from gradient_checks import training_refusal
from half_runs import run
from torch import linalg, nn
from torch.testing import assert_close


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def positive(x):
    return x @ x.mT / x.shape[-1] + torch.eye(x.shape[-2], dtype=x.dtype)


def flat(*tensors):
    return torch.cat([x.flatten() for x in tensors])


#: Each takes square matrices.
FUNCTIONS = {
    "cholesky": lambda x: linalg.cholesky(positive(x)),
    "cholesky_solve": lambda x: torch.cholesky_solve(x[0], positive(x)),
    "triangular": lambda x: linalg.solve_triangular(positive(x), x[..., :3], upper=True),
    "lu": lambda x: flat(*linalg.lu(x[..., 1:]), *linalg.lu(x[:, 1:])),
    "solve": lambda x: linalg.solve(x, x[0, :3].cos(), left=False),
    "inverse": lambda x: flat(linalg.inv(x), linalg.det(x / 5), *linalg.slogdet(x)),
    "qr": lambda x: flat(*linalg.qr(x[..., 1:]), *linalg.qr(x[:, 1:])),
    "exponential": lambda x: linalg.matrix_exp(x * torch.tensor([0.01, 1.0]).view(2, 1, 1)),
}


class Fitted(nn.Module):
    def __init__(self, function, x):
        super().__init__()
        self.function, self.x = function, nn.Parameter(x.clone())

    def forward(self, weights):
        y = self.function(self.x)
        return y, poptile.identity_loss(y * weights, "sum")


def check_gradient(function, x, options=None):
    model, weights = Fitted(function, x), normal(*function(x).shape).to(x.dtype)
    expected, loss = model(weights)
    (gradient,) = torch.autograd.grad(loss, model.x)
    executor = poptile.trainingModel(model, options, torch.optim.SGD(model.parameters(), 1.0))
    assert_close(executor(weights)[0], expected)
    executor.copyWeightsToHost()
    assert_close(x - model.x, gradient)


def trapping():
    options = poptile.Options()
    options.Precision.enableFloatingPointExceptions(True)
    return options


@pytest.mark.parametrize("name", FUNCTIONS)
def test_padded_panels_give_values_and_gradients_and_do_not_trap(name):
    check_gradient(FUNCTIONS[name], normal(2, 67, 67), trapping())


def test_many_small_matrices():
    def forward(x):
        return linalg.cholesky(positive(x)), linalg.inv(x), linalg.qr(x), linalg.lu_factor(x)

    check(forward, normal(41, 3, 3))


def test_code_does_not_grow_with_the_matrices():
    def lines(side):
        review = poptile.inferenceModel(plain(linalg.inv)).review(torch.zeros(side, side))
        return review.stage("optimized").count("\n")

    assert lines(1024) <= 1.1 * lines(128)


def test_ties_take_the_first_row_after_earlier_swaps():
    x = torch.tensor([[1.0, 2, 0, 1], [1, -2, 1, 0], [-2, 0, 1, 4], [2, 2, 4, 2]])
    check(linalg.lu_factor, x)


SINGULAR = torch.tensor([[1.0, 2, 0], [2, 4, 0], [1, 2, 3]])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (linalg.cholesky, "not positive-definite"),
        (linalg.inv, "singular"),
        (lambda x: linalg.solve(x, x), "singular"),
        (linalg.lu_factor, "is zero"),
        (lambda x: linalg.inv_ex(x, check_errors=True), "singular"),
        (lambda x: x.matrix_power(-1), "singular"),
        (lambda x: torch.cholesky_inverse(x - 3), "singular"),
        (lambda x: linalg.lu_solve(x, x.diagonal().int(), x), "[Pp]ivots"),
    ],
)
def test_a_call_fails_where_pytorch_raises(function, words):
    executor, good = poptile.inferenceModel(plain(function), trapping()), 2 * torch.eye(3)
    with pytest.raises(RuntimeError, match=words):
        function(SINGULAR)
    with pytest.raises(poptile.Error, match=words):
        executor(SINGULAR)
    assert_close(executor(good), function(good))


@pytest.mark.parametrize("side", [3, 70])
def test_singular_matrices_have_info_and_do_not_trap(side):
    def forward(x):
        return linalg.lu_factor_ex(x), linalg.cholesky_ex(x).info, linalg.det(x), linalg.qr(x)

    x = torch.eye(side).repeat(3, 1, 1)
    x[0], x[1, -2, -2] = 0, 0
    assert_close(run(forward, x, traps=True), forward(x))


@pytest.mark.parametrize("x", [SINGULAR, torch.zeros(1, 1)])
def test_the_gradient_of_a_singular_determinant(x):
    check_gradient(linalg.det, x, trapping())


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_reflections_of_extreme_columns(scale):
    x = normal(5, 3).float() * scale
    assert_close(run(linalg.qr, x, traps=True).Q, linalg.qr(x).Q)


def test_an_ill_conditioned_factor_is_as_accurate_as_lapacks():
    points = torch.linspace(0, 1, 200)
    kernel = torch.exp(-50 * (points[:, None] - points) ** 2) + 1e-3 * torch.eye(200)
    exact = linalg.cholesky(kernel.double())
    ours, theirs = run(linalg.cholesky, kernel), linalg.cholesky(kernel)
    assert (ours - exact).norm() < 3 * (theirs - exact).norm()


def test_a_decomposed_file_keeps_its_check(files):
    program = torch.export.export(plain(linalg.inv), (torch.eye(3),)).run_decompositions()
    torch.export.save(program, path := files.folder / "core.pt2")
    assert_close(torch.from_numpy(files.run(path, 2 * torch.eye(3))[0]), torch.eye(3) / 2)
    files.refuses(path, SINGULAR, saying="singular")


def test_solvers_stay_in_f32_in_a_half_model():
    def forward(x):
        return linalg.cholesky(x + 1e-4), linalg.solve(x, x.cos()), linalg.qr(x).Q, x.logdet()

    options, x = poptile.Options(), positive(normal(6, 6)).float()
    options.Precision.setComputeType(torch.half)
    assert_close(poptile.inferenceModel(plain(forward), options)(x), forward(x))


@pytest.mark.parametrize("side", [4, 67])
def test_export_to_onnx(side, tmp_path):
    def forward(x):
        x = positive(x)
        return linalg.cholesky(x), linalg.inv(x.flip(1)), linalg.qr(x).R, linalg.matrix_exp(-x)

    executor, x = poptile.inferenceModel(plain(forward)), normal(2, side, side).float()
    executor.compile(x)
    executor.exportONNX(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close([torch.from_numpy(y) for y in found], list(forward(x)))


def test_refusals():
    x = torch.eye(2)
    assert "needs eigenvalues" in refusal(linalg.eigh, x)
    assert "needs singular values" in refusal(linalg.pinv, x)
    assert "no gradient" in training_refusal(lambda m, x: torch.geqrf(m.a(x))[0])
    assert "no gradient" in training_refusal(lambda m, x: linalg.qr(m.a(x).T, "complete").Q)
