"""Two processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import poptile
import pytest
import torch
from spread_models import LanguageModel, batches, trained_on_cpu
from torch.testing import assert_close

WORKER = str(Path(__file__).with_name("distributed_worker.py"))
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def assert_trained(path, steps):
    torch.manual_seed(0)
    expected, _ = trained_on_cpu(LanguageModel(), batches(5, 20)[:steps])
    assert_close(dict(torch.load(path)), dict(expected.state_dict()), rtol=1e-4, atol=1e-6)


def test_two_processes_of_torchrun_give_the_weights_of_one_device(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*torchrun, *place, WORKER, str(tmp_path), "none"]
    subprocess.run(command, env=os.environ | LOOPBACK, check=True, timeout=200)
    assert not list(tmp_path.glob("*.error"))
    for rank in range(2):
        assert_trained(tmp_path / f"{rank}.pt", 5)


@pytest.mark.parametrize("fate", ["dies", "hangs"])
def test_a_lost_peer_is_an_error_that_leaves_the_last_whole_step(fate, tmp_path):
    # torchrun would stop the survivor itself.
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    command, shared = [sys.executable, WORKER, str(tmp_path), fate], os.environ | LOOPBACK | meeting
    first, second = (subprocess.Popen(command, env=shared | {"RANK": rank}) for rank in "01")
    try:
        assert first.wait(100) == 0
    finally:
        for process in first, second:
            process.kill()
            process.wait()
    assert "process 0 of 2 cannot reach the others" in (tmp_path / "0.error").read_text()
    assert_trained(tmp_path / "0.pt", 1)


def test_two_processes_of_mpirun_train_on_through_new_process_groups(tmp_path):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "OMPI_COMM_WORLD_SIZE": "2"}
    command = [sys.executable, WORKER, str(tmp_path), "regroups"]
    shared = os.environ | LOOPBACK | meeting
    processes = [subprocess.Popen(command, env=shared | {"OMPI_COMM_WORLD_RANK": r}) for r in "01"]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert not list(tmp_path.glob("*.error"))
    for rank in range(2):
        assert_trained(tmp_path / f"{rank}.pt", 5)


def test_a_process_with_no_place_to_meet_does_not_train_alone(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    executor = poptile.trainingModel(LanguageModel())
    with pytest.raises(poptile.Error, match=r"process 1 of 2 cannot reach .* set MASTER_ADDR"):
        executor(*batches(1, 2)[0])


def test_torchrun_within_mpirun_gives_the_rank(monkeypatch):
    variables = {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 2, "RANK": 5, "WORLD_SIZE": 8}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    group = poptile.Options().Distributed
    assert (group.processId, group.numProcesses) == (5, 8)


def loader(rank, dataset, **kwargs):
    options = poptile.Options().deviceIterations(2)
    options.Distributed.configureProcessId(rank, 3)
    return poptile.DataLoader(options, dataset, **kwargs)


def test_the_loader_gives_each_process_its_own_share_in_each_epoch():
    loaders = [loader(rank, range(13), shuffle=True) for rank in range(3)]
    epochs = [[torch.cat(list(own)).tolist() for own in loaders] for _ in range(2)]
    for shares in epochs:
        assert [len(share) for share in shares] == [4] * 3
        assert len({sample for share in shares for sample in share}) == 12
    assert epochs[0] != epochs[1]
    assert len(loader(1, range(12), auto_distributed_partitioning=False)) == 6
    with pytest.raises(poptile.Error, match="cannot be shared out"):
        loader(0, range(12), sampler=range(12))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("count", [2, 7, 10, 12])
def test_without_drop_last_every_sample_is_seen_once(count, shuffle, warnings_logged):
    loaders = [loader(rank, range(count), shuffle=shuffle, drop_last=False) for rank in range(3)]
    for _ in range(2):
        shares = [list(own) for own in loaders]
        assert sorted(torch.cat([b for share in shares for b in share])) == list(range(count))
        assert [len(share) for share in shares] == [len(own) for own in loaders]
    assert bool(warnings_logged()) == (len({len(own) for own in loaders}) > 1)


def test_the_samples_that_no_process_gets_are_counted(warnings_logged):
    loader(0, range(7))
    (warning,) = warnings_logged()
    assert warning.startswith("1 of the 7 samples are dropped")
