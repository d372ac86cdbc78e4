"""Small training jobs in the working directory, and processes that run them."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import caffelite
from caffelite.proto.weights import read_weights

from ..data.sets import datum, feed, pictures, write_list, write_records
from ..nets import ROOT, conv, dense, layer, noise

CAFFELITE = sys.executable, "-m", "caffelite"
TRAIN = "train", "-solver", "solver.prototxt", "-engine", "NUMPY"  # which has nothing to compile
ENVIRONMENT = {  # taken before any test starts MPI, which adds to it
    **os.environ,
    "PYTHONPATH": os.pathsep.join([str(ROOT), ".", *filter(None, [os.environ.get("PYTHONPATH")])]),
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
PATIENCE = 120  # seconds
ENDLESS = 10**8

ROWS, TARGETS = noise(12, 5, 1, 1), noise(12, seed=1)
MEMORY = layer("feed", "MemoryData", "", "x y", "memory_data_param { batch_size: 4 channels: 5 height: 1 width: 1 }")
SQUARES = layer("loss", "EuclideanLoss", "fit y", "loss")
SCORES = layer("accuracy", "Accuracy", "fc label", "accuracy", "include { phase: TEST }")
SCORES += layer("loss", "SoftmaxWithLoss", "fc label", "loss")


def write_solver(more="", **settings):
    """None leaves a setting out, and a list repeats it."""
    defaults = {"net": "net.prototxt", "base_lr": 0.0625, "lr_policy": "fixed", "snapshot_prefix": "s"}
    lines = [
        f"{name}: {value!r}" if isinstance(value, str) else f"{name}: {str(value).lower()}"
        for name, given in (defaults | {"random_seed": 1} | settings).items()
        for value in (given if isinstance(given, list) else [given])
        if value is not None
    ]
    Path("solver.prototxt").write_text("\n".join([*lines, more, "solver_mode: CPU" * ("solver_mode" not in more)]))
    return "solver.prototxt"


def write_net(*layers):
    Path("net.prototxt").write_text('name: "small"\n' + "".join(layers))


def regression(more="", layers=None, options=None, **settings):
    """Fits TARGETS from ROWS, four at a time."""
    write_net(MEMORY, layers or dense("fit", "x", 1), SQUARES)
    solver = caffelite.get_solver(write_solver(more, **settings), **options or {})
    for net in solver.net, *solver.test_nets:
        net.set_input_arrays(ROWS.copy(), TARGETS)
    return solver


def write_classifier(batch=4, *more):
    """Its only randomness is in the data, so it gives the same on any number of ranks."""
    if not Path("db").exists():
        write_records([datum(image, at % 3) for at, image in enumerate(pictures(70))])
    source = feed("Data", batch, transform="scale: 0.004 mirror: true crop_size: 5")
    write_net(
        source, conv("conv", "x", 2), layer("tanh", "TanH", "conv", "conv"), dense("fc", "conv", 3), SCORES, *more
    )


def write_net_with_every_state():
    write_list(pictures(7))
    lstm = 'recurrent_param { num_output: 3 weight_filler { type: "xavier" } }'
    write_net(
        feed("ImageData", 4, "shuffle: true", "scale: 0.004 mirror: true crop_size: 5"),
        layer("ones", "DummyData", "", "on", "dummy_data_param { shape { dim: 4 dim: 2 } data_filler { value: 1 } }"),
        conv("conv", "x", 2),
        layer("norm", "BatchNorm", "conv", "conv"),
        layer("drop", "Dropout", "conv", "conv"),
        layer("lstm", "LSTM", "conv on", "lstm", lstm),
        dense("fc", "lstm", 7),
        SCORES,
    )


def parameters(net):
    return np.concatenate([blob.data.ravel() for blobs in net.params.values() for blob in blobs])


def saved(path):
    return np.concatenate([blob.read() for each in read_weights(path) for blob in each.blobs])


def snapshots(prefix="s"):
    return sorted(int(path.stem.rpartition("_")[2]) for path in Path().glob(f"{prefix}_iter_*.solverstate"))


def mpirun(ranks=2):
    pytest.importorskip("mpi4py")
    if not shutil.which("mpiexec"):
        pytest.skip("mpiexec is not installed")
    return "mpiexec", "-n", str(ranks)


def finish(*command, status=0):
    done = subprocess.run(command, env=ENVIRONMENT, input="", capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == status, done.stderr
    return done


def log():
    return Path("log.txt").read_text()


@contextlib.contextmanager
def running(*command):
    with (
        open("log.txt", "w") as file,
        subprocess.Popen(command, env=ENVIRONMENT, stdin=subprocess.DEVNULL, stderr=file) as job,
    ):
        try:
            yield job
        finally:
            job.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(10)
            job.kill()


def wait_until(condition, job=None):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline and (job is None or job.poll() is None or condition()), log()
        time.sleep(0.01)
