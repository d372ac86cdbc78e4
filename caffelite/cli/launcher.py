"""Starting the ranks of a training job, and being one of them."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from threadpoolctl import threadpool_limits

from ..devices.cores import allowed_cores, usable_cores
from ..errors import CaffeliteError, EngineError, logger
from ..solvers.parallel import mpi
from ..solvers.requests import Request, Requests

_SIZE_VARIABLES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"  # set by Open MPI, and by MPICH and its kin
_OUR_VARIABLE = "CAFFELITE_LAUNCHER_COLUMNS"  # set by `start_ranks`: its terminal's width, or 0
_BLAS_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
# Open MPI would pin each rank to one core, and refuse more ranks than cores.
_UNPINNED = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
_POLL_SECONDS = 0.1


def _announced_size() -> str | None:
    return next(filter(None, map(os.environ.get, _SIZE_VARIABLES)), None)


def under_mpi() -> bool:
    """PMIx launchers such as Slurm's tell only the rank. A lone task of theirs needs no MPI."""
    if size := _announced_size():
        return size != "1"
    return "PMIX_RANK" in os.environ and os.environ.get("SLURM_STEP_NUM_TASKS") != "1"


def warn_of_unjoined_tasks() -> None:
    """Only a warning, because tasks may be meant to train different models."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "")
    if tasks.isdecimal() and int(tasks) > 1 and not _announced_size():
        logger.warning(
            "srun started %s tasks without MPI, so each trains alone, and those with one solver overwrite each other's "
            "snapshots. To train together, use `srun --mpi=pmix`; `srun --mpi=list` shows the other choices",
            tasks,
        )


def terminal_width() -> int:
    """Under `start_ranks`, that of the terminal where stderr ends up."""
    return int(os.environ.get(_OUR_VARIABLE, 0))


@contextlib.contextmanager
def as_rank(requests: Requests) -> Iterator[Any]:
    """Gives the communicator. An error ends the whole job, whose other ranks would wait for this one for ever."""
    comm = mpi().COMM_WORLD
    try:
        if _announced_size() not in (None, str(comm.size)):
            raise EngineError(
                f"{_announced_size()} ranks were started, but mpi4py sees {comm.size}: is mpirun from another MPI?"
            )
        _share_cores(comm)
        if comm.rank == 0 and _OUR_VARIABLE in os.environ:
            threading.Thread(target=_hear_launcher, args=[requests], daemon=True).start()
        yield comm
    except BaseException as error:
        told = f"{error}\n" if isinstance(error, CaffeliteError) else traceback.format_exc()
        try:
            print(f"caffelite: rank {comm.rank}: {told}", end="", file=sys.stderr, flush=True)
        finally:
            comm.Abort(1)


def _share_cores(comm: Any) -> None:
    """Ranks that may run on the same cores divide them, unless the user has set the numbers of threads."""
    everyones = comm.Split_type(mpi().COMM_TYPE_SHARED).allgather(cores := allowed_cores())
    threads = usable_cores(sum(bool(cores & theirs) for theirs in everyones), len(everyones))
    os.environ.setdefault("NUMBA_NUM_THREADS", str(threads))
    if not any(name in os.environ for name in _BLAS_VARIABLES):
        os.environ["OMP_NUM_THREADS"] = str(threads)
        threadpool_limits(threads)  # NumPy's BLAS read the environment when it was loaded


def _hear_launcher(requests: Requests) -> None:
    """mpiexec gives rank 0 its standard input. If that ends, the launcher was killed, and no one is left to ask."""
    while digit := os.read(0, 1):
        requests.ask(Request(int(digit)))
    requests.ask(Request.STOP)


def _columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns
    except (OSError, ValueError):  # not a terminal, though on Windows NUL claims to be one
        return 0


def start_ranks(count: int, arguments: Sequence[str], requests: Requests) -> int:
    """Run this same command under mpiexec. Requests go by a pipe, where they wait for ranks that are still starting."""
    # Initialising MPI here would make the ranks think that they belong to this process's job.
    with contextlib.suppress(ImportError):
        import mpi4py

        mpi4py.rc.initialize = False
    mpi()
    program = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    if program is None:
        raise EngineError("several GPUs need MPI's mpiexec, which is not on the PATH: install Open MPI or MPICH")
    command = [program, "-n", str(count), sys.executable, "-m", "caffelite", *arguments]
    environment = {**_UNPINNED, **os.environ, _OUR_VARIABLE: str(_columns())}
    # In a session or group of its own, mpiexec does not get the terminal's Ctrl-C, at which it would kill the ranks.
    apart: dict[str, Any] = {"start_new_session": True}
    if sys.platform == "win32":
        apart = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, env=environment, **apart) as job:
        assert job.stdin
        try:
            while job.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired, OSError):  # on Windows a closed pipe is EINVAL
                    if request := requests.take():
                        job.stdin.write(b"%d" % request)
                    job.wait(_POLL_SECONDS)
        finally:
            job.terminate()
    return job.returncode if job.returncode >= 0 else 128 - job.returncode
