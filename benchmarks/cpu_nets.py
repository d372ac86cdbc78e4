"""Race whole nets on the CPU against their peers, in one run, and check the results.

    python benchmarks/cpu_nets.py --zoo DIR --threads 16 --batch 1 32 --save results.tsv

Classifiers race ONNX Runtime and OpenVINO, where installed, detectors OpenCV 4, and LeNet's training PyTorch and
BVLC Caffe. docs/performance-cpu.md has the method, and says what the zoo must hold.
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("GLOG_minloglevel", "2")

import numpy as np
from cpu_races import check, race, timed
from zoo_model import ZooModel

import caffelite
from caffelite.devices.cores import thread_count
from caffelite.engines.numba.native import machine

CLASSIFIERS = ["alexnet", "googlenet", "resnet50", "squeezenet_v1.1", "mobilenet_v1", "mobilenet_v2"]
CLASSIFIERS += ["densenet121", "inception_v3", "shufflenet_v1", "resnext50"]
DETECTORS = ["mobilenet_ssd", "res10_ssd_face", "mtcnn_pnet"]
# MTCNN's own: a 640 x 480 picture, faces from 20 pixels, and steps of 0.709.
PYRAMID = [(1, 3, round(480 * 0.6 * 0.709**step), round(640 * 0.6 * 0.709**step)) for step in range(10)]
FIRST_RESULT = "import sys, caffelite; caffelite.Net(sys.argv[1], caffelite.TEST, weights=sys.argv[2]).forward()"
IMPORT = "import time; start = time.perf_counter(); import caffelite; print(time.perf_counter() - start)"


class Files(NamedTuple):
    prototxt: Path
    weights: Path
    onnx: Path


def model(zoo, name, scratch):
    """A net with its weights, where the peers' files go, and the shapes of one job's inputs."""
    folder = zoo / ("trained" if name == "mtcnn_pnet" else "architectures") / name
    files = Files(folder / "deploy.prototxt", scratch / "net.caffemodel", scratch / "net.onnx")
    if name == "mtcnn_pnet":
        return caffelite.Net(files.prototxt, caffelite.TEST, weights=folder / "weights.caffemodel"), files, PYRAMID
    net, shape = ZooModel(zoo, name).net()
    return net, files, [(1, *shape)]


def infer(net, pictures):
    """Each input is copied in, and each output copied out."""
    (name,), results = net.inputs, []
    for picture in pictures:
        net.blobs[name].reshape(*picture.shape)
        results += [view.copy() for view in net.forward(**{name: picture}).values()]
    return results


def onnxruntime(net, files, pictures):
    """All graph optimisations are on by default. Knowing the batch lets it plan its memory."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    options.add_free_dimension_override_by_name("batch", len(pictures[0]))
    session = onnxruntime.InferenceSession(files.onnx, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(net.outputs, {net.inputs[0]: pictures[0]})


def openvino(net, files, pictures):
    import openvino

    core = openvino.Core()
    graph = core.read_model(files.onnx)
    graph.reshape({net.inputs[0]: list(pictures[0].shape)})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": thread_count()}
    request = core.compile_model(graph, "CPU", settings | {"PERFORMANCE_HINT": "LATENCY"}).create_infer_request()
    return lambda: list(map(request.infer(pictures, share_inputs=True).__getitem__, net.outputs))


def opencv(net, files, pictures):
    """It plans again at each new shape, so a net for each shape is its best setting."""
    import cv2

    cv2.setNumThreads(thread_count())
    net.save(files.weights)
    outputs = [next(layer for layer, tops in reversed(net.top_names.items()) if name in tops) for name in net.outputs]
    peers = [cv2.dnn.readNetFromCaffe(str(files.prototxt), str(files.weights)) for _ in pictures]

    def run():
        results = []
        for peer, picture in zip(peers, pictures):
            peer.setInput(picture)
            results += peer.forward(outputs)
        return results

    return run


PEERS = {"ONNXRuntime": ("onnxruntime", onnxruntime), "OpenVINO": ("openvino", openvino), "OpenCV": ("cv2", opencv)}


def inference(net, files, shapes, peers):
    """The contenders, warmed up and checked."""
    pictures = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    contenders, results = {"caffelite": timed(lambda: infer(net, pictures))}, infer(net, pictures)
    for name in peers:
        run = PEERS[name][1](net, files, pictures)
        contenders[name] = timed(run)
        for got, want in zip(results, run(), strict=True):
            if got.ndim == 4 and got.shape[:2] == (1, 1):  # detections, of which near ties may swap
                got, want = (np.sort(rows[0, 0, :, 2])[-20:] for rows in (got, want))
            check(f"{files.prototxt} against {name}", got, want)
    return contenders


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


def run_job(job, options, scratch):
    """Its batches, each with the contenders' seconds."""
    if job == "lenet":
        from cpu_training import race_training

        yield 64, race_training(scratch, options.caffe, options.rounds)
        return
    net, files, shapes = model(options.zoo, "squeezenet_v1.1" if job == "start-up" else job, scratch)
    if job == "start-up":
        net.save(files.weights)
        yield 1, start_up(files.prototxt, files.weights, scratch)
    elif job in DETECTORS:
        yield 1, race(inference(net, files, shapes, ["OpenCV"]), options.rounds)
    else:
        caffelite.export_onnx(net, files.onnx, check=False)
        for batch in options.batch:
            yield batch, race(inference(net, files, [(batch, *shapes[0][1:])], options.peers), options.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    jobs, installed = [*CLASSIFIERS, *DETECTORS, "lenet", "start-up"], [n for n in PEERS if find_spec(PEERS[n][0])]
    parser.add_argument("--jobs", nargs="+", choices=jobs, help="by default the classifiers, or LeNet without a zoo")
    parser.add_argument("--zoo", type=Path, help="a folder of models")
    parser.add_argument("--threads", type=int, default=thread_count())
    parser.add_argument("--batch", type=int, nargs="+", default=[1], help="for the classifiers")
    peers = [name for name in installed if name != "OpenCV"] or installed
    parser.add_argument("--peers", nargs="+", choices=installed, default=peers, help="for the classifiers")
    parser.add_argument("--caffe", help="a Python that can import BVLC Caffe")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save", default=os.devnull, help="a file for every time, tab-separated")
    options = parser.parse_args()
    if not options.zoo and set(options.jobs or ()) - {"lenet"}:
        parser.error("those jobs need --zoo")
    if options.zoo and not options.peers:
        parser.error("install onnxruntime, openvino or OpenCV 4 to race against")
    caffelite.set_num_threads(threads := options.threads)
    os.environ["OPENBLAS_NUM_THREADS"] = str(threads)
    versions = (f"{name} {import_module(PEERS[name][0]).__version__}" for name in options.peers)
    print(f"# {machine().cpu}, {threads} threads", *versions, "milliseconds", sep=", ")
    rows, leads = [["cpu", "threads", "job", "batch", "contender", "milliseconds"]], defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for job in options.jobs or (CLASSIFIERS if options.zoo else ["lenet"]):
            for batch, times in run_job(job, options, Path(folder)):
                rows += [[machine().cpu, threads, job, batch, who, f"{1e3 * each:.2f}"] for who, each in times.items()]
                line = [f"{job:16} batch {batch:<3}", *(f"{who} {1e3 * each:7.2f}" for who, each in times.items())]
                if ours := times.pop("caffelite", None):
                    line.append(f"lead {(lead := min(times.values()) / ours):.2f}")
                    leads["detectors" if job in DETECTORS else "training" if job == "lenet" else f"batch {batch}"] += [
                        lead
                    ]
                print(*line, sep="  ", flush=True)
    for title, each in leads.items():
        print(f"{title}: {statistics.geometric_mean(each):.2f} times the fastest peer, and at worst {min(each):.2f}")
    with open(options.save, "w", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
