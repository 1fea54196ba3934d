"""The processes that share a `fit`: one alone, or those of an MPI communicator."""

import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import accumulator
from stridewise.core.messages import quoted
from stridewise.core.settings import config, current_settings
from stridewise.core.threads import default_threads
from stridewise.core.values import to_host

Result = TypeVar("Result")

# Before MPI 4, which Open MPI lacks, a message's count is a C int. Reducing also takes scratch of a message's size.
MAX_MESSAGE_BYTES = 1 << 28


class Ranks:
    """One process, which has nobody to wait for."""

    rank, size = 0, 1

    def working(self) -> AbstractContextManager[None]:
        """The block in which the ranks depend on each other."""
        return nullcontext()

    def from_first(self, make: Callable[[], Result]) -> Result:
        """What `make` gives on rank 0, the only rank to call it."""
        return make()

    def gathered(self, value: Result) -> list[Result]:
        return [value]

    def summed(self, arrays: Sequence[Array], weight: float = 1) -> Sequence[Array]:
        """The sum over the ranks of `weight` times each array."""
        return arrays

    def share(self, count: int) -> slice:
        """This rank's part of a batch of `count`. The first ranks take what is left over."""
        each, extra = divmod(count, self.size)
        start = self.rank * each + min(self.rank, extra)
        return slice(start, start + each + (self.rank < extra))


class MpiRanks(Ranks):
    def __init__(self, comm: Any) -> None:
        self.comm, self.rank, self.size = comm, comm.Get_rank(), comm.Get_size()

    @contextmanager
    def working(self) -> Iterator[None]:
        try:
            with config(threads=self._threads()):
                yield
        except BaseException:
            # The other ranks would wait for this one for ever.
            print(f"fit: rank {self.rank} of {self.size} failed, which ends the job", file=sys.stderr)
            traceback.print_exc()
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(0.5)  # The launcher drops output that it has not passed on when the abort arrives.
            self.comm.Abort(1)
            raise

    def from_first(self, make: Callable[[], Result]) -> Result:
        parts: list[Any] = []
        if self.rank == 0:
            # Arrays stay out of the pickle, and are sent from their own memory.
            result = make()
            pickled = pickle.dumps(result, 5, buffer_callback=lambda buffer: parts.append(buffer.raw()))
            parts = [np.frombuffer(part, np.uint8) for part in (pickled, *parts)]
        sizes = self.comm.bcast([part.size for part in parts])
        parts = parts or [np.empty(size, np.uint8) for size in sizes]
        for part in parts:
            for message in _messages(part):
                self.comm.Bcast(message)
        return result if self.rank == 0 else pickle.loads(parts[0], buffers=parts[1:])

    def gathered(self, value: Result) -> list[Result]:
        return self.comm.allgather(value)

    def summed(self, arrays: Sequence[Array], weight: float = 1) -> Sequence[Array]:
        from mpi4py import MPI

        sums = list(arrays)
        # One buffer for each float type, since latency outweighs size.
        for dtype in sorted({accumulator(array.dtype) for array in arrays}, key=str):
            numbers = [number for number, array in enumerate(arrays) if accumulator(array.dtype) == dtype]
            buffer = np.concatenate([to_host(arrays[number]).astype(dtype, copy=False).ravel() for number in numbers])
            if weight:
                buffer *= weight
            else:
                buffer.fill(0)  # Even where it is NaN.
            for message in _messages(buffer):
                self.comm.Allreduce(MPI.IN_PLACE, message)
            pieces = np.split(buffer, np.cumsum([arrays[number].size for number in numbers[:-1]], dtype=int))
            for number, piece in zip(numbers, pieces, strict=True):
                sums[number] = np.asarray(piece.reshape(arrays[number].shape), like=arrays[number])
        return sums

    def _threads(self) -> int:
        """This rank's share of the cores that it has in common with other ranks on its machine."""
        from mpi4py import MPI

        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        machine = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        sharers = sum(not cores.isdisjoint(others) for others in machine.allgather(cores))
        machine.Free()
        # Whoever sets a count has already set it for one rank.
        per_rank = default_threads() // (1 if "OMP_NUM_THREADS" in os.environ else sharers)
        return current_settings().threads or max(per_rank, 1)


def _messages(flat: Array) -> list[Array]:
    length = MAX_MESSAGE_BYTES // flat.itemsize
    return [flat[start : start + length] for start in range(0, flat.size, length)]


def ranks_of(comm: Any) -> Ranks:
    if comm is not None and not hasattr(comm, "Allreduce"):
        raise TypeError(f"fit: comm must be an mpi4py communicator, such as MPI.COMM_WORLD, but got {quoted(comm)}")
    return Ranks() if comm is None or comm.Get_size() == 1 else MpiRanks(comm)
