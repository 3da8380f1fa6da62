"""`torch.distributions`, with its default validation."""

import contextlib
import copy

import poptile
import pytest
import torch
import torch.distributions as D
from capturing import check, plain, refusal
from torch import nn
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def _validating(monkeypatch):
    """`torch.compile` switches validation off for the whole process."""
    monkeypatch.setattr(D.Distribution, "_validate_args", True)


def definite(x):
    return x.mT @ x + torch.eye(x.shape[-1])


# Each takes two tensors of numbers between 0 and 1.
FAMILIES = {
    "Bernoulli": lambda a, b: D.Bernoulli(a),
    "Beta": lambda a, b: D.Beta(a * 3, b * 3),
    "Binomial": lambda a, b: D.Binomial(40, a),
    "Categorical": lambda a, b: D.Categorical(logits=a),
    "Cauchy": D.Cauchy,
    "Chi2": lambda a, b: D.Chi2(a * 5),
    "ContinuousBernoulli": lambda a, b: D.ContinuousBernoulli(a),
    "Dirichlet": lambda a, b: D.Dirichlet(a * 4),
    "Exponential": lambda a, b: D.Exponential(a),
    "FisherSnedecor": lambda a, b: D.FisherSnedecor(a * 9, b * 9),
    "Gamma": lambda a, b: D.Gamma(a * 3, b),
    "GeneralizedPareto": lambda a, b: D.GeneralizedPareto(a, b, a / 2),
    "Geometric": lambda a, b: D.Geometric(a),
    "Gumbel": D.Gumbel,
    "HalfCauchy": lambda a, b: D.HalfCauchy(a),
    "HalfNormal": lambda a, b: D.HalfNormal(a),
    "Independent": lambda a, b: D.Independent(D.Normal(a, b), 1),
    "InverseGamma": lambda a, b: D.InverseGamma(a * 3, b),
    "Kumaraswamy": lambda a, b: D.Kumaraswamy(a + 1, b + 1),
    "Laplace": D.Laplace,
    "LKJCholesky": lambda a, b: D.LKJCholesky(3, a + 1),
    "LogNormal": D.LogNormal,
    "LogisticNormal": D.LogisticNormal,
    "LowRankMultivariateNormal": lambda a, b: D.LowRankMultivariateNormal(a, a[..., None], b),
    "MixtureSameFamily": lambda a, b: D.MixtureSameFamily(D.Categorical(a), D.Normal(a, b)),
    "Multinomial": lambda a, b: D.Multinomial(5, a),
    "MultivariateNormal": lambda a, b: D.MultivariateNormal(a, definite(b)),
    "MultivariateNormal by precision": lambda a, b: D.MultivariateNormal(a, None, definite(b)),
    "NegativeBinomial": lambda a, b: D.NegativeBinomial(a * 9, b),
    "Normal": D.Normal,
    "OneHotCategorical": lambda a, b: D.OneHotCategoricalStraightThrough(a),
    "Pareto": lambda a, b: D.Pareto(a, b + 2),
    "Poisson": lambda a, b: D.Poisson(a * 20),
    "RelaxedBernoulli": lambda a, b: D.RelaxedBernoulli(b[0, 0] + 1, a),
    "RelaxedOneHotCategorical": lambda a, b: D.RelaxedOneHotCategorical(b[0, 0] + 1, a),
    "StudentT": lambda a, b: D.StudentT(a * 9, a, b),
    "Transformed": lambda a, b: D.TransformedDistribution(D.Normal(a, b), D.TanhTransform()),
    "Uniform": lambda a, b: D.Uniform(-a, b),
    "Weibull": lambda a, b: D.Weibull(a, b + 1),
}


MEASURES = [
    lambda p, q, x: p.log_prob(x),
    lambda p, q, x: p.entropy(),
    lambda p, q, x: D.kl_divergence(p, q),
]


# PyTorch's divergence of this one compares the tensors of two transforms in Python.
WITHOUT_DIVERGENCE = ("InverseGamma",)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family(name):
    family = FAMILIES[name]
    a, b = torch.rand(2, 2, 3, generator=torch.Generator().manual_seed(0)) * 0.8 + 0.1
    implemented = []
    for measure in MEASURES[:2] if name in WITHOUT_DIVERGENCE else MEASURES:
        with contextlib.suppress(NotImplementedError):
            measure(family(a, b), family(b, a), family(a, b).sample())
            implemented.append(measure)

    def forward(a, b, x=None):
        p, q = family(a, b), family(b, a)
        x = p.sample() if x is None else x
        return x, [measure(p, q, x) for measure in implemented]

    x, found = poptile.inferenceModel(plain(forward))(a, b)
    assert found
    assert_close(found, forward(a, b, x)[1], rtol=1e-4, atol=1e-4)


def test_arguments_and_values_are_validated():
    def forward(scale, x):
        return D.HalfNormal(scale).log_prob(x)

    ones = torch.ones(3)
    executor = check(forward, (ones, ones))
    with pytest.raises(poptile.Error, match=r"parameter scale .*\(3,\).* HalfNormal .*GreaterThan"):
        executor(-ones, ones)
    with pytest.raises(poptile.Error, match="within the support") as caught:
        executor(ones, -ones)
    assert f"test_distributions.py:{forward.__code__.co_firstlineno + 1}" in caught.value.location


def test_a_distribution_of_selected_elements():
    def forward(x, scale):
        return D.Normal(0.0, scale[x > 0]).log_prob(x[x > 0])

    x, scale = torch.tensor([1.0, -2.0, 3.0]), torch.tensor([1.0, 2.0, 0.5])
    executor = check(forward, (x, scale * x.sign()), (-x, scale))
    with pytest.raises(poptile.Error, match="parameter scale"):
        executor(x, -scale)


def test_a_covariance_is_validated():
    good = definite(torch.ones(1, 2))
    executor = check(lambda matrix: D.MultivariateNormal(torch.zeros(2), matrix).entropy(), good)
    for matrix in good.tril(), -good:
        with pytest.raises(poptile.Error, match=r"covariance_matrix.*PositiveDefinite"):
            executor(matrix)


def test_a_sampler_that_loops_in_python_is_refused():
    check(lambda x: D.VonMises(x, x).log_prob(x / 2), torch.rand(3) + 0.1)
    assert "reads a tensor's value" in refusal(lambda x: D.VonMises(x, x).sample(), torch.ones(3))


DRAWS = 4000
# Kolmogorov's bound, which right draws pass all but once in a million times.
LARGEST_GAP = 2.7 / DRAWS**0.5


def draws(function, *parameters):
    """One row for each item of the parameters, sorted."""
    columns = [each[:, None].expand(-1, DRAWS).contiguous() for each in parameters]
    return poptile.inferenceModel(plain(function))(*columns).double().sort().values


def test_gamma_draws_follow_their_distribution():
    shapes = torch.tensor([0.1, 0.9, 1.0, 2.5, 40.0, 1e4])
    quantiles = torch.special.gammainc(
        shapes[:, None].double(), draws(torch._standard_gamma, shapes)
    )
    assert (quantiles - torch.linspace(0, 1, DRAWS)).abs().max() < LARGEST_GAP


@pytest.mark.parametrize(
    ("family", "parameters"),
    [
        (D.Poisson, [[0.0, 0.3, 9.9, 10.0, 37.5, 2000.0]]),
        (D.Binomial, [[0.0, 1, 19, 20, 900, 900, 3000], [0.5, 0.3, 0.5, 0.5, 0.004, 0.97, 0.4]]),
    ],
)
def test_counts_follow_their_distribution(family, parameters):
    parameters = torch.tensor(parameters)
    found = draws(lambda *given: family(*given).sample(), *parameters)
    counts = torch.arange(2500.0).double().repeat(len(found), 1)
    exact = family(*parameters.double()[..., None], validate_args=False).log_prob(counts).exp()
    shares = torch.searchsorted(found, counts, right=True) / DRAWS
    assert (shares - exact.cumsum(1)).abs().max() < LARGEST_GAP


def test_the_gradient_of_a_gamma_draw_keeps_its_quantile():
    torch.manual_seed(0)
    shapes = torch.tensor([0.05, 0.3, 1.0, 4.0, 15.0]).repeat(40, 1)
    x = torch._standard_gamma(shapes).clamp(min=1e-30)
    a, wide = shapes.double(), x.double()
    above, below = (torch.special.gammainc(a * (1 + step), wide) for step in (1e-5, -1e-5))
    expected = (below - above) / (2e-5 * a) / D.Gamma(a, 1.0).log_prob(wide).exp()
    for dtype, tolerance in (torch.float32, 1e-4), (torch.float64, 1e-5):
        executor = poptile.inferenceModel(plain(torch._standard_gamma_grad))
        assert_close(
            executor(shapes.to(dtype), x.to(dtype)).double(), expected, rtol=tolerance, atol=0
        )


def test_the_gradient_of_a_beta_draw_keeps_its_quantile():
    # With `b = 1` the distribution function is `x^a`.
    a = torch.tensor([0.05, 0.5, 3.0, 200.0]).repeat(9, 1)
    x = (torch.linspace(0.1, 0.98, 9)[:, None] ** (1 / a)).float()
    executor = poptile.inferenceModel(plain(torch._dirichlet_grad))
    assert_close(executor(x, a, a + 1), -x * x.log() / a / (1 - x), rtol=1e-3, atol=0)
    # PyTorch's own is an approximation.
    torch.manual_seed(0)
    a, b = torch.rand(2, 9, 4) * 8 + 0.2
    x = D.Beta(a, b).sample()
    assert_close(executor(x, a, a + b), torch._dirichlet_grad(x, a, a + b), rtol=2e-2, atol=0)


@pytest.mark.parametrize("family", [D.Gamma, D.Beta])
def test_implicit_gradients_give_that_of_the_mean(family):
    class Mean(nn.Module):
        def __init__(self):
            super().__init__()
            self.both = nn.Parameter(torch.tensor([[0.5, 3.0], [2.0, 1.5]]))

        def forward(self):
            return poptile.identity_loss(family(*self.both).rsample([DRAWS]).mean(0), "sum")

    model = Mean()
    start = model.both.detach().clone().requires_grad_()
    family(*start).mean.sum().backward()
    poptile.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0))()
    assert_close(start - model.both, start.grad, rtol=0.1, atol=0)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 6))
        self.decoder = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 12))

    def forward(self, x, noise=None):
        mean, spread = self.encoder(x).chunk(2, dim=1)
        posterior = D.Normal(mean, nn.functional.softplus(spread))
        z = posterior.rsample() if noise is None else mean + posterior.scale * noise
        likelihood = D.Independent(D.Bernoulli(logits=self.decoder(z)), 1)
        bound = likelihood.log_prob(x) - D.kl_divergence(posterior, D.Normal(0.0, 1.0)).sum(1)
        return (z - mean) / posterior.scale, poptile.identity_loss(-bound, "mean")


def test_a_variational_autoencoder_trains_as_in_pytorch():
    torch.manual_seed(0)
    model, eager = (first := Autoencoder()), copy.deepcopy(first)
    ours, theirs = (torch.optim.Adam(each.parameters(), lr=0.01) for each in (model, eager))
    executor, noises = poptile.trainingModel(model, optimizer=ours), []
    for x in torch.rand(10, 32, 12).round():
        noise, loss = executor(x)
        theirs.zero_grad()
        (expected := eager(x, noise)[1]).backward()
        theirs.step()
        assert_close(loss, expected)
        noises.append(noise)
    assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)
    noises = torch.stack(noises)
    assert noises.mean(0).abs().max() < 1.5 and abs(noises.std() - 1) < 0.1
