"""Follow a run: with callbacks in Python, and as CSV and TensorBoard events from the command."""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import caffelite
from caffelite import layers
from caffelite.proto import caffe_pb2

spec = caffelite.NetSpec()  # it learns to copy its input
spec.x = layers.DummyData(shape={"dim": [32, 4]}, data_filler={"type": "gaussian"})
spec.guess = layers.InnerProduct(spec.x, num_output=4)
spec.loss = layers.EuclideanLoss(spec.guess, spec.x)
settings = caffe_pb2.SolverParameter(
    net_param=spec.to_proto(), base_lr=0.1, lr_policy="fixed", max_iter=40, display=10, test_iter=[2], test_interval=20
)
settings.snapshot_after_train, settings.solver_mode = False, settings.CPU

solver = caffelite.get_solver(settings)
solver.after_display(lambda shown: print(f"Iteration {shown.iteration}: loss {shown.loss:.4f}"))
solver.after_test(lambda result: print(f"Test at {result.iteration}: loss {result.scores['loss']:.4f}"))
solver.solve()

with tempfile.TemporaryDirectory() as folder:
    solver_file, table = Path(folder, "solver.prototxt"), Path(folder, "run.csv")
    solver_file.write_text(str(settings))
    command = [sys.executable, "-m", "caffelite", "train", "--solver", solver_file, "--csv", table]
    if importlib.util.find_spec("tensorboardX"):  # the tensorboard extra
        command += ["--tensorboard", Path(folder, "events")]
    subprocess.run(command, check=True)
    print(table.read_text())
