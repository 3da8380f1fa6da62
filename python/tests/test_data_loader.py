import itertools
import multiprocessing
import random
import threading

import poptile
import pytest
import torch
from poptile import AsynchronousDataAccessor, DataLoader, DataLoaderMode, Options
from small_models import on_device
from torch.testing import assert_close
from torch.utils.data import BatchSampler, IterableDataset, get_worker_info


def loading_threads():
    return [thread for thread in threading.enumerate() if thread.name == "poptile-data"]


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("mode", DataLoaderMode)
def test_every_mode_gives_pytorchs_batches(mode, drop_last):
    dataset = [({"x": torch.randn(2), "label": i}, f"name {i}") for i in range(29)]
    options = Options().deviceIterations(3)
    options.Training.gradientAccumulation(2)
    loader = DataLoader(
        options, dataset, 2, drop_last=drop_last, mode=mode, rebatched_worker_size=5
    )
    expected = torch.utils.data.DataLoader(dataset, 12, drop_last=drop_last)
    assert (loader.combinedBatchSize, len(loader)) == (12, len(expected))
    for _ in range(2):
        assert poptile.testing.allclose(list(expected), list(loader))


def test_ten_samples_at_batch_four(warnings_logged):
    samples, model = torch.randn(10, 3), on_device(lambda x: x * 2)
    loader = DataLoader(Options(), samples, batch_size=4)
    for _ in range(2):
        assert_close(torch.cat([model(batch) for batch in loader]), samples[:8] * 2)
    (warning,) = warnings_logged()
    assert warning.startswith("2 of the 10 samples are dropped")

    loader = DataLoader(Options(), samples, batch_size=4, drop_last=False)
    ways_out = r"(?s)\[4, 3\].*\[2, 3\].*pad.*drop_last=True.*recompilePerShape"
    with pytest.raises(poptile.Error, match=ways_out):
        [model(batch) for batch in loader]
    model = on_device(lambda x: x * 2, Options().recompilePerShape())
    assert_close(torch.cat([model(batch) for batch in loader]), samples * 2)


class Shards(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, 14, worker.num_workers))


def test_rebatching_keeps_the_short_batches_of_workers():
    others = set(multiprocessing.active_children())
    loader = DataLoader(Options(), Shards(), 4, num_workers=2, mode=DataLoaderMode.AsyncRebatched)
    next(iter(loader))
    for _ in range(2):
        batches = list(loader)
        assert [len(batch) for batch in batches] == [4, 4, 4]
        assert len(torch.cat(batches).unique()) == 12
    loader.terminate()
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize("mode", DataLoaderMode)
def test_shuffling_follows_the_seed(mode):
    def epochs():
        loader = DataLoader(Options().randomSeed(1), range(12), 4, shuffle=True, mode=mode)
        return [torch.cat(list(loader)).tolist() for _ in range(2)]

    first, second = epochs()
    assert first != second and sorted(first) == sorted(second) == list(range(12))
    assert epochs() == [first, second]


def test_a_batch_sampler_gives_one_run_at_a_time():
    options = Options().deviceIterations(2)
    loader = DataLoader(options, range(10), batch_sampler=BatchSampler(range(10), 2, True))
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert len(loader) == 2
    with pytest.raises(poptile.Error, match=r"differ in shape: \[\[1\], \[3\]\]"):
        list(DataLoader(options, range(4), batch_sampler=[[0], [1, 2, 3]]))


def padded(samples):
    values = torch.tensor([*samples, 0, 0, 0][:3])
    names = [f"sample {sample}" for sample in samples]
    return {"values": values, "count": torch.tensor(len(samples)), "names": names, "mask": None}


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("mode", DataLoaderMode)
def test_collate_fn_gets_each_run_of_a_batch_sampler(mode, drop_last):
    options = Options().deviceIterations(2)
    arguments = {"batch_sampler": [[1], [2, 3, 4], [5, 6]], "collate_fn": padded}
    loader = DataLoader(options, range(7), drop_last=drop_last, mode=mode, **arguments)
    first, *rest = loader
    assert len(loader) == 1 + len(rest) == (1 if drop_last else 2)
    assert (first["names"], first["mask"]) == ([f"sample {i}" for i in (1, 2, 3, 4)], None)
    mean = on_device(lambda values, count: values.sum() / count, options)
    assert mean(first["values"], first["count"]).tolist() == [1, 3]


@pytest.mark.parametrize(
    "collate", [len, lambda samples: {samples[0]: torch.ones(1)}, lambda samples: object()]
)
def test_runs_that_cannot_be_joined_are_refused(collate):
    options = Options().deviceIterations(2)
    with pytest.raises(poptile.Error, match="cannot be joined"):
        list(DataLoader(options, range(3), batch_sampler=[[0], [1, 2]], collate_fn=collate))


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random()])


@pytest.mark.parametrize(
    "load",
    [
        lambda data: DataLoader(Options(), data, 2, True, mode=DataLoaderMode.Async),
        lambda data: DataLoader(Options(), data, 2, True, mode=DataLoaderMode.AsyncRebatched),
        lambda data: AsynchronousDataAccessor(DataLoader(Options(), data, 2, True)),
        lambda data: AsynchronousDataAccessor(torch.utils.data.DataLoader(data, 2, True)),
    ],
)
def test_loading_ahead_repeats_a_seeded_run_that_draws_too(load):
    def run(loader):
        torch.manual_seed(1)
        random.seed(1)
        return [(batch, torch.rand(1), random.random()) for _ in range(2) for batch in loader]

    expected = run(torch.utils.data.DataLoader(Noise(), 2, True, num_workers=1))
    assert_close(run(load(Noise())), expected, rtol=0, atol=0)


def test_loading_ahead_needs_no_pickling_and_copies_a_refilled_tensor():
    class Refilled(IterableDataset):
        start = 0

        def __iter__(self):
            tensor = torch.tensor(self.start)
            return (tensor.add_(1) for _ in range(3))

    loader = DataLoader(Options(), Refilled(), batch_size=None, mode=DataLoaderMode.Async)
    assert list(loader) == [1, 2, 3]
    loader.dataset.start = 10
    assert list(loader) == [11, 12, 13]


def test_no_batch_size_passes_items_through():
    items = torch.randn(3, 4)
    loader = DataLoader(Options().deviceIterations(2), items, batch_size=None)
    assert loader.combinedBatchSize is None
    assert_close(list(loader), list(items))


def test_the_accessor_loads_ahead_and_copies():
    loaded = threading.Event()

    def refill_one_tensor():
        tensor = torch.zeros(1)
        for _ in range(3):
            yield tensor.add_(1)
        loaded.set()

    accessor = iter(AsynchronousDataAccessor(refill_one_tensor()))
    assert loaded.wait(10)
    assert [item.item() for item in accessor] == [1, 2, 3]


def test_an_abandoned_epoch_stops_its_thread():
    accessor = AsynchronousDataAccessor(itertools.count())
    assert next(iter(accessor)) == 0
    accessor.terminate()
    assert not loading_threads()


def test_an_abandoned_epoch_stops_its_worker():
    others = set(multiprocessing.active_children())
    loader = DataLoader(Options(), range(100), mode=DataLoaderMode.Async)
    assert next(iter(loader)) == 0
    assert set(multiprocessing.active_children()) <= others
    epoch = iter(loader)
    loader.terminate()
    assert set(multiprocessing.active_children()) <= others
    assert not list(epoch)


def test_an_error_of_the_dataset_reaches_the_reader():
    accessor = AsynchronousDataAccessor(1 // n for n in (1, 0))
    assert next(accessor) == 1
    with pytest.raises(ZeroDivisionError):
        next(accessor)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"mode": "async"}, "DataLoaderMode.Async"),
        ({"async_options": {"size": 2}}, "`size` is not one of"),
        ({"batch_size": 2, "batch_sampler": [[0]]}, "excludes"),
        ({"mode": DataLoaderMode.AsyncRebatched, "rebatched_worker_size": 2}, "from 1 to 1"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(poptile.Error, match=message):
        DataLoader(Options(), range(4), **arguments)
