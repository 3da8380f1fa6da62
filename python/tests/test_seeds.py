"""Without `randomSeed`, the device's generator follows PyTorch's, and `rng_state` resumes it."""

import torch
from poptile import Options
from small_models import on_device

X = torch.zeros(4)


def noisy(options=None):
    return on_device(lambda x: x + torch.rand(4), options)


def draws(model, seed=None, count=2, host_draws=0):
    if seed is not None:
        torch.manual_seed(seed)
    torch.randn(host_draws)
    return [model(X).tolist() for _ in range(count)]


def test_a_seed_repeats_the_draws_of_any_executor():
    model = noisy()
    draws(model)
    first = draws(model, 1)
    assert first[0] != first[1] and first != draws(model, 2)
    assert first == draws(model, 1) == draws(model, 1) == draws(noisy(), 1)
    assert draws(model, 1, host_draws=5) == draws(model, 1, host_draws=5)


def test_putting_pytorchs_generator_back_repeats_the_draws():
    model = noisy()
    draws(model, 1)
    with torch.random.fork_rng():
        first = draws(model)
    assert first == draws(model) != draws(model)


def test_two_executors_draw_apart():
    first, second = noisy(), noisy()
    torch.manual_seed(1)
    assert draws(first) != draws(second)


def test_rng_state_resumes_whatever_the_host_draws():
    model = noisy()
    draws(model, 1)
    state, host, expected = model.rng_state, torch.get_rng_state(), draws(model, host_draws=3)
    for resumed in model, noisy():
        torch.manual_seed(7)
        resumed.rng_state = state
        assert draws(resumed, host_draws=9) == expected
    # A checkpoint may have PyTorch's generator too, and restore it last.
    resumed = noisy()
    resumed.rng_state = state
    torch.set_rng_state(host)
    assert draws(resumed) == expected


def test_rng_state_after_a_seed_is_that_of_the_next_call():
    model = noisy()
    expected = draws(model, 1)
    torch.manual_seed(1)
    resumed = noisy()
    resumed.rng_state = model.rng_state
    assert draws(resumed) == expected


def test_a_fixed_seed_does_not_follow():
    def options():
        return Options().randomSeed(3)

    model = noisy(options())
    assert draws(model, 1) + draws(model, 1) == draws(noisy(options()), count=4)
