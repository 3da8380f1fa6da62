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
