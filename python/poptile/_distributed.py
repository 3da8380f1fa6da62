"""Training in several processes, over `torch.distributed` with gloo."""

import itertools
import os
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import Dataset, DistributedSampler

from poptile import _native
from poptile._errors import Error, error_context
from poptile._option_group import OptionGroup, checked_integer
from poptile._tensors import from_native, to_native, write

_MOST_PROCESSES = 4096
# The variables with a process's rank and the number of processes, from `torchrun` and `mpirun`.
# The first pair wins, because `mpirun` may start one `torchrun` on each host.
_LAUNCHER_VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))


class DistributedOptions(OptionGroup):
    """`Options.Distributed`. It starts with the rank and size from `torchrun` or `mpirun`."""

    process_id = 0
    num_processes = 1
    timeout_seconds = 300

    def __init__(self) -> None:
        for names in _LAUNCHER_VARIABLES:
            rank, size = (os.environ.get(name, "").strip() for name in names)
            if rank.isdecimal() and size.isdecimal():
                with error_context(f"the variables {' and '.join(names)}"):
                    self.configureProcessId(int(rank), int(size))
                return

    @property
    def processId(self) -> int:
        """This process's rank."""
        return self.process_id

    @property
    def numProcesses(self) -> int:
        """How many processes share the work."""
        return self.num_processes

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        """Makes this one of so many processes, each with `replicationFactor` replicas."""
        count = checked_integer("num_processes", num_processes, 1, _MOST_PROCESSES)
        process_id = checked_integer("process_id", process_id, 0, count - 1)
        return self._set(process_id=process_id, num_processes=count)

    def disable(self) -> Self:
        """Makes this the only process."""
        return self.configureProcessId(0, 1)

    def setTimeout(self, seconds: int) -> Self:
        """How long to wait for the other processes before raising an error."""
        return self._set(timeout_seconds=checked_integer("the timeout", seconds))


class Peers:
    """The other processes of a training model."""

    def __init__(self, options: DistributedOptions) -> None:
        self._options = options

    def host_functions(self) -> dict[str, "_native._HostFunction"]:
        """What the compiled program calls."""

        def of_arrays(collective: Callable[[Tensor], Tensor]) -> "_native._HostFunction":
            return lambda arrays: [to_native(collective(from_native(arrays[0])))]

        return {
            "poptile.all_reduce": of_arrays(self._sum),
            "poptile.from_first": of_arrays(self._from_first),
        }

    def agree(self, form: str, module: nn.Module) -> None:
        """Gives the module the first process's weights.

        All must have the same `form`, or they would add tensors that do not belong together.
        """
        codes = torch.zeros(self._options.num_processes, dtype=torch.float64)
        codes[self._options.process_id] = zlib.crc32(form.encode())
        if len(set(self._sum(codes).tolist())) > 1:
            raise Error("the processes differ in their models, optimizers or numbers of batches")
        for tensor in itertools.chain(module.parameters(), module.buffers()):
            self.follow_first(tensor)

    def follow_first(self, tensor: Tensor) -> None:
        """Gives `tensor` the values that it has in the first process."""
        write(tensor, self._from_first(tensor.detach().clone()))

    def _sum(self, tensor: Tensor) -> Tensor:
        with self._group() as group:
            dist.all_reduce(tensor, group=group)
        return tensor

    def _from_first(self, tensor: Tensor) -> Tensor:
        # Gloo has no kernels for some dtypes, and bytes are all that is needed.
        data = tensor.contiguous().flatten().view(torch.uint8)
        with self._group() as group:
            dist.broadcast(data, 0, group=group)
        return data.view(tensor.dtype).view(tensor.shape)

    @contextmanager
    def _group(self) -> Iterator[dist.ProcessGroup]:
        rank, size = self._options.process_id, self._options.num_processes
        seconds = self._options.timeout_seconds
        try:
            yield _gloo_group(rank, size, seconds)
        except (RuntimeError, ValueError) as error:
            raise Error(
                f"process {rank} of {size} cannot reach the others: one has ended, has not "
                f"answered within {seconds} s, or does not know where to meet. torchrun says "
                "where; with any other launcher, set MASTER_ADDR and MASTER_PORT. "
                f"torch.distributed says: {error}"
            ) from error


# Poptile's groups by their time limit, for each default group. They end when that one is destroyed.
_GROUPS: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, dist.ProcessGroup]]
_GROUPS = weakref.WeakKeyDictionary()


def _gloo_group(rank: int, size: int, seconds: int) -> dist.ProcessGroup:
    """A group of Poptile's own, so that its time limit and its order of calls are its own."""
    timeout = timedelta(seconds=seconds)
    if not dist.is_initialized():
        dist.init_process_group("gloo", rank=rank, world_size=size, timeout=timeout)
    if (found := (dist.get_rank(), dist.get_world_size())) != (rank, size):
        raise Error(
            f"the options make this process {rank} of {size}, but torch.distributed makes it "
            f"{found[0]} of {found[1]}"
        )
    assert dist.group.WORLD is not None, "the default group exists"
    groups = _GROUPS.setdefault(dist.group.WORLD, {})
    if seconds not in groups:
        group = dist.new_group(backend="gloo", timeout=timeout)
        assert isinstance(group, dist.ProcessGroup), "every process is a member"
        groups[seconds] = group
    return groups[seconds]


class ProcessSampler(DistributedSampler[Any]):
    """One process's share of a dataset. All shuffle alike, and no sample is in two shares.

    With `drop_last` the shares are equal. Without it they hold every sample, so the first
    processes may have one more than the others.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        options: DistributedOptions,
        shuffle: bool,
        seed: int,
        drop_last: bool,
    ) -> None:
        size, rank = options.num_processes, options.process_id
        super().__init__(dataset, size, rank, shuffle, seed % 2**63, drop_last)
        self._shared = min(self.total_size, len(dataset))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        # PyTorch fills up a short share with a repeated sample, which is cut off here.
        indices = itertools.islice(super().__iter__(), len(self))
        self.epoch += 1
        return indices

    def __len__(self) -> int:
        return self.share_of(self.rank)

    def share_of(self, rank: int) -> int:
        """How many samples that process gets."""
        return len(range(rank, self._shared, self.num_replicas))
