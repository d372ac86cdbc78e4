"""Data-parallel training: ranks that start from the same weights, and average their gradients.

MPI carries everything but GPU gradients, which go through NCCL where each rank has a card of its own.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..devices import cuda
from ..devices.formats import Array
from ..devices.mode import gpu_mode
from ..devices.tensor import Arena, Tensor
from ..errors import EngineError, logger
from ..plan.parameters import Parameters
from ..process import ranks

if TYPE_CHECKING:
    from .solver import Solver

_MPI_CHUNK = 1 << 28  # values: older MPIs count in 32 bits
_NCCL_TYPES = {"float32": 7, "float64": 8}
_NCCL_AVERAGE = 4


def mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise EngineError(
            f"several processes need MPI ({str(error).partition(chr(10))[0]}): install Open MPI or MPICH, "
            'and caffelite with its mpi extra (in a clone: pip install ".[mpi]")'
        ) from None
    return MPI


def _nccl() -> Any:
    cuda.cupy()
    try:
        from cupy.cuda import nccl

        nccl.get_version()
    except (ImportError, RuntimeError, AttributeError) as error:
        raise EngineError(
            f"NCCL cannot be loaded ({error}): pip install nvidia-nccl-cu12, or nvidia-nccl-cu13"
        ) from None
    return nccl


def has_nccl() -> bool:
    try:
        return bool(_nccl())
    except EngineError:
        return False


def _whole(arena: Arena, tensors: Sequence[Tensor], gpu: bool) -> Array:
    """The arena's memory, up to date on one side and about to be changed there."""
    for tensor in tensors:
        if tensor.arena is not arena or (tensor.count and not tensor.lies_in_arena(gpu)):
            raise EngineError(
                "a parameter that was shared, grown or held by a Python layer cannot be sent to other ranks"
            )
        tensor.notice_edits()
        tensor.read(tensor.plain(gpu))
        tensor.written(tensor.plain(gpu))
    return arena.buffer(gpu)[: arena.size]


def _weights(parameters: Parameters) -> Array:
    return _whole(parameters.data, [each.value.data for each in parameters.distinct], gpu=False)


def _gradients(parameters: Parameters, gpu: bool) -> Array:
    return _whole(parameters.diff, [each.value.diff for each in parameters.distinct], gpu)


class NCCL:
    """pycaffe's way to train on several GPUs: one of these in each process, given to `solver.add_callback`.

    Call `set_solver_count` and `set_solver_rank` first, and give every process the same `new_uid()`.
    """

    def __init__(self, solver: "Solver", uid: Any) -> None:
        cuda.activate()
        self._parameters = solver.net.graph.parameters
        self._type = _NCCL_TYPES[self._parameters.data.element.name]
        rank, count = solver.rank_of_count
        self._communicator = _nccl().NcclCommunicator(count, uid, rank)

    @staticmethod
    def new_uid() -> Any:
        return _nccl().get_unique_id()

    def bcast(self) -> None:
        """Give every rank the weights of rank 0."""
        for tensor in (each.value.data for each in self._parameters.distinct if each.value.count):
            tensor.notice_edits()
            weights = tensor.read(tensor.plain(gpu=True))
            tensor.written(tensor.plain(gpu=True))
            self._communicator.bcast(cuda.address(weights), tensor.count, self._type, 0, cuda.stream())

    def _average(self) -> None:
        diffs = _gradients(self._parameters, gpu=True)
        address = cuda.address(diffs)
        self._communicator.allReduce(address, address, diffs.size, self._type, _NCCL_AVERAGE, cuda.stream())

    def __call__(self, layer: int) -> None:
        """Scripts also pass it to `after_backward`. All layers' gradients travel together, so this does nothing."""


def average_over(nccl: NCCL) -> None:
    nccl._average()  # noqa: SLF001


class Team:
    """The ranks of an MPI communicator."""

    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self._nccl: NCCL | None = None
        self._sharing = False
        ranks.set_solver_count(comm.size)
        ranks.set_solver_rank(comm.rank)

    def join(self, solver: "Solver") -> None:
        self._parameters = solver.net.graph.parameters
        cards = self.comm.allgather(cuda.card_identity() if gpu_mode() else None)
        if all(cards):
            if len(set(cards)) == len(cards) and all(self.comm.allgather(has_nccl())):
                self._nccl = NCCL(solver, self.comm.bcast(NCCL.new_uid() if self.comm.rank == 0 else None))
            elif self.comm.rank == 0:
                logger.warning("Ranks share a GPU, or NCCL is not installed, so gradients go through the host and MPI")
        if self.comm.rank == 0:
            logger.info("Training on %d ranks, over %s", self.comm.size, "NCCL" if self._nccl else "MPI")

    def _chunks(self, array: Array) -> list[Array]:
        return [array[first : first + _MPI_CHUNK] for first in range(0, array.size, _MPI_CHUNK)]

    def mean(self, value: float) -> float:
        return self.comm.allreduce(value) / self.comm.size

    def share_weights_once(self) -> None:
        """Those that rank 0 has at the first step. Equal updates keep them equal."""
        if not self._sharing:
            for chunk in self._chunks(_weights(self._parameters)):
                self.comm.Bcast(chunk)
            self._sharing = True

    def average_gradients(self) -> None:
        if self._nccl and gpu_mode():
            average_over(self._nccl)
            return
        for chunk in self._chunks(_gradients(self._parameters, gpu=False)):
            self.comm.Allreduce(mpi().IN_PLACE, chunk)
            with np.errstate(all="ignore"):
                chunk /= self.comm.size


def set_multiprocess(enabled: bool) -> None:
    """pycaffe's switch between threads and processes. Here every rank is a process, so it changes nothing."""
