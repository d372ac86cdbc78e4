"""`caffelite demo`: train a small net on generated pictures, then compare the softmax engines."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tqdm import tqdm

from .. import SGD, TRAIN, EngineError, Net, set_mode_cpu, set_mode_gpu, set_random_seed, synchronize
from ..devices import cuda
from ..devices.formats import Array
from ..engines import CPU_ENGINES, ENGINES, Registry
from .flags import Parser

_STEPS = 400
_DIRECTIONS = 8
_TEST_BATCHES = 20
_ROWS, _CLASSES = 8192, 1000


def configure(parser: Parser) -> None:
    parser.switch("cpu", "stay on the CPU even if there is a GPU")


def run(options: argparse.Namespace) -> None:
    gpu = not options.cpu and _try_gpu()
    if options.cpu:
        set_mode_cpu()
        print("Running on the CPU.")
    print("A first run also compiles kernels, which later runs find in a cache.\n")
    random = np.random.default_rng(0)
    _train(random)
    engines = ENGINES if gpu else CPU_ENGINES
    _compare_softmax(random, [name for name in engines if not Registry.engines[name].why_absent()])


def _try_gpu() -> bool:
    try:
        set_mode_gpu()
    except EngineError as reason:
        print(f"Running on the CPU, because {reason}.")
        return False
    print(f"Running on the GPU: {cuda.chip().name}.")
    return True


def _load_stripes(net: Net, random: np.random.Generator) -> Array:
    count, _, height, width = net.blobs["data"].shape
    labels = random.integers(_DIRECTIONS, size=count)
    angle, phase = np.pi / _DIRECTIONS * labels[:, None, None], random.uniform(0, 2 * np.pi, (count, 1, 1))
    rows, columns = np.indices((height, width))
    stripes = np.sin(1.2 * (np.cos(angle) * columns + np.sin(angle) * rows) + phase)
    net.blobs["data"].data[:, 0] = stripes + random.normal(0, 1.2, stripes.shape)
    net.blobs["label"].data[...] = labels
    return labels


def _train(random: np.random.Generator) -> None:
    set_random_seed(0)
    net = Net(Path(__file__).with_name("demo.prototxt"), TRAIN)
    sgd = SGD(net, learning_rate=0.1, momentum=0.9, weight_decay=1e-4)
    print(f"Training a residual net to tell {_DIRECTIONS} directions of noisy stripes.", flush=True)
    with tqdm(range(_STEPS), unit="step", ncols=79) as progress:
        for step in progress:
            _load_stripes(net, random)
            sgd.learning_rate = 0.1 * (1 - step / _STEPS)
            sgd.step()
            if step % 20 == 19:
                progress.set_postfix_str(f"loss {sgd.loss:.3f}")
    hits = []
    for _ in range(_TEST_BATCHES):
        labels = _load_stripes(net, random)
        hits.append(net.forward(["scores"])["scores"].argmax(axis=1) == labels)
    print(f"Accuracy on {np.size(hits)} new pictures: {np.mean(hits):.1%} (chance is {1 / _DIRECTIONS:.1%})\n")
    print(net.explain())


def _milliseconds(run: Callable[[], None], calls: int) -> float:
    times = []
    for _ in range(7):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        synchronize()
        times.append((time.perf_counter() - start) / calls * 1e3)
    return statistics.median(times)


def _compare_softmax(random: np.random.Generator, engines: list[str]) -> None:
    x, dy = (random.standard_normal((_ROWS, _CLASSES), np.float32) * scale for scale in (3, 1))
    y = np.exp(x.astype(np.float64))
    y /= y.sum(axis=1, keepdims=True)
    dx = y * (dy - (dy * y).sum(axis=1, keepdims=True))
    net = Net.from_string(f"""
        force_backward: true
        layer {{ name: "x" type: "Input" top: "x" input_param {{ shape {{ dim: {_ROWS} dim: {_CLASSES} }} }} }}
        layer {{ name: "prob" type: "Softmax" bottom: "x" top: "prob" }}""")
    default = net.engines["prob"]
    print(f"\nSoftmax over {_ROWS} x {_CLASSES} in float32, with the relative error against float64:\n")
    print(f"{'engine':16}{'forward ms':>12}{'error':>10}{'backward ms':>14}{'error':>10}")
    for engine in engines:
        net.set_engine("prob", engine)
        results = net.forward(x=x)["prob"].copy(), net.backward(prob=dy)["x"].copy()
        errors = [np.abs(got - want).max() / np.abs(want).max() for got, want in zip(results, (y, dx))]
        timer = functools.partial(_milliseconds, calls=1 if engine in CPU_ENGINES else 50)
        name = f"{engine} (default)" if engine == default else engine
        forward, backward = timer(net.forward_pass), timer(net.backward_pass)
        print(f"{name:16}{forward:12.3f}{errors[0]:10.1e}{backward:14.3f}{errors[1]:10.1e}", flush=True)
