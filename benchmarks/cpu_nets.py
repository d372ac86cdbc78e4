"""Race whole nets on the CPU against OpenCV 4, PyTorch and BVLC Caffe, in one run, and check the results.

    python benchmarks/cpu_nets.py --zoo DIR --caffe PYTHON --save results.tsv

Needs OpenCV 4 and PyTorch. docs/cpu.md has the method, and says what the zoo must hold.
"""

import argparse
import csv
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("GLOG_minloglevel", "2")

import cv2
import numpy as np
import torch

import caffelite
from caffelite.devices.cores import thread_count
from caffelite.engines.numba.native import machine

CLASSIFIERS = ["alexnet", "googlenet", "resnet50", "squeezenet_v1.1", "mobilenet_v1", "mobilenet_v2"]
DETECTORS = ["mobilenet_ssd", "res10_ssd_face", "mtcnn_pnet"]
# MTCNN's own: a 640 x 480 picture, faces from 20 pixels, and steps of 0.709.
PYRAMID = [(1, 3, round(480 * 0.6 * 0.709**step), round(640 * 0.6 * 0.709**step)) for step in range(10)]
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
FIRST_RESULT = "import sys, caffelite; caffelite.Net(sys.argv[1], caffelite.TEST, weights=sys.argv[2]).forward()"
IMPORT = "import time; start = time.perf_counter(); import caffelite; print(time.perf_counter() - start)"


def timed(call):
    def seconds():
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return seconds


def race(contenders, rounds):
    """Median seconds. They take turns, so that a drift in the machine's speed touches all alike."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, seconds in contenders.items():
            time.sleep(0.15)  # lets the previous contender's threads stop spinning
            times[name] += [seconds() for _ in range(7)][2:]
    return {name: statistics.median(each) for name, each in times.items()}


def check(what, got, want, tolerance=1e-4):
    error = np.abs(np.ravel(got) - np.ravel(want)).max() / np.abs(want).max()
    if not error <= tolerance:
        raise SystemExit(f"{what}: the results differ by {error:.1e}")


def model(zoo, name, scratch):
    """A prototxt, its weights, and the shapes of one job's inputs."""
    if name == "mtcnn_pnet":
        return zoo / "trained" / name / "deploy.prototxt", zoo / "trained" / name / "weights.caffemodel", PYRAMID
    folder, weights = zoo / "architectures" / name, scratch / f"{name}.caffemodel"
    case, recipe = json.loads((folder / "case.json").read_text()), runpy.run_path(str(zoo / "check.py"))["recipe"]
    net = caffelite.Net(folder / "deploy.prototxt", caffelite.TEST)
    for layer, blobs in net.params.items():
        values = recipe(layer, net.layer_dict[layer].type, [blob.shape for blob in blobs], case["gains"].get(layer, 1))
        for blob, value in zip(blobs, values):
            blob.data[...] = value
    net.save(weights)
    (given,) = case["inputs"].values()
    return folder / "deploy.prototxt", weights, [(1, *given["shape"][1:])]


def infer(net, pictures):
    """Each input is copied in, and each output copied out."""
    (name,), results = net.inputs, []
    for picture in pictures:
        net.blobs[name].reshape(*picture.shape)
        results += [view.copy() for view in net.forward(**{name: picture}).values()]
    return results


def race_inference(prototxt, weights, shapes, rounds):
    pictures = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    net = caffelite.Net(prototxt, caffelite.TEST, weights=weights)
    outputs = [next(layer for layer, tops in reversed(net.top_names.items()) if name in tops) for name in net.outputs]
    # OpenCV plans again at each new shape, so a net for each shape is its best setting.
    peers = [cv2.dnn.readNetFromCaffe(str(prototxt), str(weights)) for _ in shapes]

    def opencv():
        results = []
        for peer, picture in zip(peers, pictures):
            peer.setInput(picture)
            results += peer.forward(outputs)
        return results

    for got, want in zip(infer(net, pictures), opencv(), strict=True):
        if got.ndim == 4 and got.shape[:2] == (1, 1):  # detections, of which near ties may swap
            got, want = (np.sort(rows[0, 0, :, 2])[-20:] for rows in (got, want))
        check(prototxt, got, want)
    return race({"caffelite": timed(lambda: infer(net, pictures)), "OpenCV": timed(opencv)}, rounds)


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


def start_up(prototxt, weights, scratch):
    """With Python's bytecode on disk, as after `pip install`."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(scratch), "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def python(*arguments, **variables):
        return subprocess.check_output([sys.executable, "-c", *arguments], env=environment | variables)

    python(FIRST_RESULT, prototxt, weights)
    cold = (
        timed(lambda n=n: python(FIRST_RESULT, prototxt, weights, NUMBA_CACHE_DIR=f"{scratch}/{n}")) for n in range(3)
    )
    return {
        "import": statistics.median(float(python(IMPORT)) for _ in range(7)),
        "first result, cold": statistics.median(seconds() for seconds in cold),
        "first result, warm": statistics.median(
            timed(lambda: python(FIRST_RESULT, prototxt, weights))() for _ in range(7)
        ),
    }


def batches(prototxt, weights, rounds):
    contenders = {}
    for size in 1, 10:
        net = caffelite.Net(prototxt, caffelite.TEST, weights=weights)
        pictures = [np.ones((size, *net.blobs[net.inputs[0]].shape[1:]), np.float32)]
        contenders[f"batch {size}"] = timed(lambda net=net, pictures=pictures: infer(net, pictures))
    return race(contenders, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    jobs = [*CLASSIFIERS, *DETECTORS, "lenet", "batches", "start-up"]
    parser.add_argument("--jobs", nargs="+", choices=jobs, help="by default all that the other options allow")
    parser.add_argument("--zoo", type=Path, help="a folder of models; without it only LeNet is trained")
    parser.add_argument("--caffe", help="a Python that can import BVLC Caffe")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--save", default=os.devnull, help="a file for every time, tab-separated")
    options = parser.parse_args()
    if not options.zoo and set(options.jobs or ()) - {"lenet"}:
        parser.error("those jobs need --zoo")
    cv2.setNumThreads(threads := thread_count())
    torch.set_num_threads(threads)
    os.environ["OPENBLAS_NUM_THREADS"] = str(threads)
    print(f"# {machine().cpu}, {threads} threads, OpenCV {cv2.__version__}, PyTorch {torch.__version__}; milliseconds")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for job in options.jobs or (jobs if options.zoo else ["lenet"]):
            scratch = Path(folder)
            if job == "lenet":
                results[job] = race_training(scratch, options.caffe, options.rounds)
            elif job == "batches":
                results[job] = batches(*model(options.zoo, "resnet50", scratch)[:2], options.rounds // 3 + 1)
            elif job == "start-up":
                results[job] = start_up(*model(options.zoo, "squeezenet_v1.1", scratch)[:2], scratch)
            else:
                results[job] = race_inference(*model(options.zoo, job, scratch), options.rounds)
            print(f"{job:16}", *(f"{who} {1e3 * each:.2f}" for who, each in results[job].items()), sep="  ", flush=True)
    for title, names in ("classifiers", CLASSIFIERS), ("detectors", DETECTORS):
        if leads := [results[name]["OpenCV"] / results[name]["caffelite"] for name in names if name in results]:
            print(f"{title}: {statistics.geometric_mean(leads):.2f} times OpenCV, and at worst {min(leads):.2f}")
    with open(options.save, "w", newline="") as file:
        saved = csv.writer(file, delimiter="\t", lineterminator="\n")
        saved.writerow(["cpu", "threads", "job", "contender", "milliseconds"])
        for job, times in results.items():
            saved.writerows([machine().cpu, threads, job, who, f"{1e3 * each:.2f}"] for who, each in times.items())


if __name__ == "__main__":
    main()
