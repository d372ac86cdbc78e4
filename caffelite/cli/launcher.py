"""Starting the ranks of a training job, and ending it when one of them fails."""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from ..errors import CaffeliteError, EngineError
from ..solvers.parallel import mpi
from .signals import RELAYS, Requests

# Set by Open MPI, by MPICH and its kin, and by PMIx launchers such as Slurm's.
_LAUNCH_VARIABLES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"
_POLL_SECONDS = 0.1


def under_mpi() -> bool:
    return any(name in os.environ for name in _LAUNCH_VARIABLES)


@contextlib.contextmanager
def ending_the_job(comm: Any) -> Iterator[None]:
    """Otherwise the other ranks would wait for this one for ever."""
    try:
        yield
    except BaseException as error:
        told = f"{error}\n" if isinstance(error, CaffeliteError) else traceback.format_exc()
        print(f"caffelite: rank {comm.rank}: {told}", end="", file=sys.stderr, flush=True)
        comm.Abort(1)


def start_ranks(count: int, options: argparse.Namespace) -> int:
    """Run this same command under mpiexec, and pass on requests to stop or snapshot."""
    # Initialising MPI here would make the ranks think that they belong to this process's job.
    with contextlib.suppress(ImportError):
        import mpi4py

        mpi4py.rc.initialize = False
    mpi()
    program = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    if program is None:
        raise EngineError("several GPUs need MPI's mpiexec, which is not on the PATH: install Open MPI or MPICH")
    command = [program, "-n", str(count), sys.executable, "-m", "caffelite", *options.arguments]
    # Open MPI would pin each rank to one core, and refuse more ranks than cores.
    environment = {
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    } | dict(os.environ)
    with (
        Requests(options.sigint_effect, options.sighup_effect) as requests,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, start_new_session=True) as job,
    ):
        try:
            while job.poll() is None:
                if request := requests.take():
                    job.send_signal(getattr(signal, RELAYS[request]))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(_POLL_SECONDS)
        finally:
            job.terminate()
    return job.returncode
