"""LeNet's training step against PyTorch and BVLC Caffe: the `lenet` job of cpu_nets.py."""

import runpy
import subprocess
from pathlib import Path

import numpy as np
import torch
from cpu_races import check, race, timed

import caffelite
from caffelite.devices.cores import thread_count

LENET = Path(__file__).parent.parent / "models" / "lenet"
SOLVER = 'net: "{}" base_lr: 0.01 momentum: 0.9 weight_decay: 0.0005 lr_policy: "fixed" solver_mode: CPU'

# This runs under caffelite and under Caffe's own Python.
TRAINER = """
import sys, time, numpy as np
def trainer(caffe, folder):
    solver = caffe.get_solver(folder + "/solver.prototxt")
    solver.net.copy_from(folder + "/start.caffemodel")
    for name, values in np.load(folder + "/batch.npz").items():
        solver.net.blobs[name].data[...] = values
    solver.step(3)
    return solver, float(solver.net.blobs["loss"].data)
if __name__ == "__main__":
    import caffe
    solver, loss = trainer(caffe, sys.argv[1])
    print(loss, flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        solver.step(1)
        print(time.perf_counter() - start, flush=True)
"""


def pytorch_trainer(net, batch, layout):
    nn = torch.nn
    convolutions = nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)
    module = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(800, 500), nn.ReLU(inplace=True), nn.Linear(500, 10))
    for theirs, ours in zip(module.parameters(), (blob for blobs in net.params.values() for blob in blobs)):
        theirs.data.copy_(torch.from_numpy(ours.data))
    parameters = list(module.to(memory_format=layout).parameters())
    groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "lr": 0.02}]
    optimizer = torch.optim.SGD(
        groups, lr=0.01, momentum=0.9, weight_decay=0.0005, fused=layout is torch.contiguous_format
    )
    x, labels = torch.from_numpy(batch["data"]).to(memory_format=layout), torch.from_numpy(batch["label"]).long()

    def step():
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(module(x), labels)).backward()
        optimizer.step()
        return loss.item()

    return step, [step() for _ in range(3)][-1]


def race_training(scratch, caffe, rounds):
    """Both passes and the update, on one batch that stays in memory."""
    torch.set_num_threads(thread_count())
    layers = (LENET / "train_test.prototxt").read_text().partition('layer { name: "conv1"')
    shapes = "shape { dim: 64 dim: 1 dim: 28 dim: 28 } shape { dim: 64 }"
    source = f'layer {{ name: "data" type: "Input" top: "data" top: "label" input_param {{ {shapes} }} }}'
    (scratch / "lenet.prototxt").write_text(source + "".join(layers[1:]))
    (scratch / "solver.prototxt").write_text(SOLVER.format((scratch / "lenet.prototxt").as_posix()))
    (scratch / "trainer.py").write_text(TRAINER)
    rng, net = np.random.default_rng(0), caffelite.Net(scratch / "lenet.prototxt", caffelite.TRAIN)
    batch = {"data": rng.random((64, 1, 28, 28), np.float32), "label": rng.integers(10, size=64).astype(np.float32)}
    np.savez(scratch / "batch.npz", **batch)
    net.save(scratch / "start.caffemodel")
    solver, loss = runpy.run_path(str(scratch / "trainer.py"))["trainer"](caffelite, str(scratch))
    contenders = {"caffelite": timed(lambda: solver.step(1))}
    for name, layout in ("PyTorch", torch.contiguous_format), ("PyTorch channels-last", torch.channels_last):
        step, their_loss = pytorch_trainer(net, batch, layout)
        check(name, loss, their_loss)
        contenders[name] = timed(step)
    if not caffe:
        return race(contenders, rounds)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([caffe, "-E", scratch / "trainer.py", scratch], **pipes) as process:
        check("Caffe", loss, float(process.stdout.readline()))
        contenders["Caffe"] = lambda: print(file=process.stdin, flush=True) or float(process.stdout.readline())
        return race(contenders, rounds)
