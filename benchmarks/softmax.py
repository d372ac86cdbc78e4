"""Time the softmax family against its peers in one run, and check every result against float64.

    python benchmarks/softmax.py --device cuda --precision fp32 bf16 --save results.tsv
    python benchmarks/softmax.py --device cpu [--random 100]

Needs PyTorch. docs/performance.md and docs/performance-cpu.md have the method.
"""

import argparse
import csv
import functools
import itertools
import math
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor

# Inductor's choice among its kernels' settings must be made on an idle GPU, not recalled from the warm-up.
os.environ.setdefault("TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE", "0")

import timing
import torch
from contenders import ACTIVATIONS, BLOBS_MOVED, LOSSES, Problem
from random_shapes import random_shapes
from shapes import SHAPES

import caffelite

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2}
CPU_VALUES = 20_000_000


def check(name, results, expected, precision):
    for got, want in zip(results, expected, strict=True):
        error = float(torch.linalg.vector_norm(got.float() - want) / torch.linalg.vector_norm(want))
        if not error <= TOLERANCES[precision]:
            if name == "caffelite":
                raise SystemExit(f"caffelite is off by {error:.1e}")
            print(f"# {name} is off by {error:.1e} on the next line")


def reference(problem):
    tensors = [tensor.double() if tensor.is_floating_point() else tensor for tensor in problem.tensors]
    return [result.float() for result in problem.eager(*tensors)]


def race_on_gpu(job, shape, precision):
    problem = Problem.random(job, shape, DTYPES[precision], "cuda")
    expected, spare = reference(problem), torch.empty_like(problem.x)
    # A kernel, because a captured memcpy is slower and less steady.
    copy = timing.on_gpu(lambda: torch.neg(problem.x, out=spare))
    seconds = {"at copy speed": copy * BLOBS_MOVED[job] / 2}
    for name, engine in [("caffelite", "DEFAULT"), ("cuDNN", "CUDNN")][: 1 if job in LOSSES else 2]:
        call, results = problem.ours(problem.net(engine))
        seconds[name] = timing.on_gpu(call, calls=10 if engine == "DEFAULT" else 4)
        check(name, results(), expected, precision)
    for name, function in ("eager", problem.eager), ("compiled", problem.compiled()):
        replay, results = timing.as_graph(functools.partial(function, *problem.tensors))
        check(name, results, expected, precision)
        once = timing.on_gpu(replay, calls=1, repeats=1) if name == "eager" else 0
        seconds[name] = once if once > 0.01 else timing.on_gpu(replay, calls=5)
    return seconds


def race_on_cpu(job, shape, precision):
    shape = max(1, round(shape[0] * CPU_VALUES / math.prod(shape))), *shape[1:]
    problem = Problem.random(job, shape, DTYPES[precision], "cpu")
    (call, results), expected, spare = (
        problem.ours(problem.net("DEFAULT")),
        reference(problem),
        torch.empty_like(problem.x),
    )
    peers = {"eager": functools.partial(problem.eager, *problem.tensors)}
    if job in ACTIVATIONS:  # most of eager's time goes to the fresh pages of its result
        peers["eager with out="] = functools.partial(problem.eager, *problem.tensors, out=spare)
    seconds = timing.on_cpu({"at copy speed": lambda: torch.neg(problem.x, out=spare), "caffelite": call} | peers)
    seconds["at copy speed"] *= BLOBS_MOVED[job] / 2
    for name, run in {"caffelite": results, **peers}.items():
        check(name, run(), expected, precision)
    return seconds


def warm_compile_caches(precision, job, name):
    caffelite.set_mode_gpu()
    problem = Problem.random(job, SHAPES[name], DTYPES[precision], "cuda")
    problem.compiled()(*problem.tensors)
    del problem
    torch.cuda.empty_cache()


def summarise(precision, job, rows):
    """Shares of copy speed, and how many times as fast as each peer caffelite is."""
    peers = [name for name in rows[0] if name not in ("at copy speed", "caffelite")]
    shares = [row["at copy speed"] / row["caffelite"] for row in rows]
    leads = {name: [row[name] / row["caffelite"] for row in rows] for name in peers}
    leads["best peer"] = [min(each) for each in zip(*leads.values())]
    figures = [f"{name} {statistics.geometric_mean(lead):.2f}x ({min(lead):.2f})" for name, lead in leads.items()]
    return (
        f"{precision} {job}: {statistics.geometric_mean(shares):.3f} of copy speed ({min(shares):.2f}); "
        + ", ".join(figures)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", nargs="+", choices=list(DTYPES), default=["fp32"])
    parser.add_argument("--jobs", nargs="+", choices=ACTIVATIONS + LOSSES)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--random", type=int, metavar="COUNT", help="on the CPU, so many drawn shapes instead")
    parser.add_argument("--compilers", type=int, default=0, help="processes that fill torch.compile's cache first")
    parser.add_argument("--save", default=os.devnull, help="a file for every time, tab-separated")
    options = parser.parse_args()
    gpu = options.device == "cuda"
    jobs = options.jobs or ACTIVATIONS + LOSSES * gpu
    shapes = {name: SHAPES[name] for name in options.shapes}
    if options.random:
        drawn = random_shapes(0, options.random, least_bytes=4 * CPU_VALUES, largest_slab=CPU_VALUES)
        shapes = {f"{shape[1]}x{shape[2]}": shape for shape in drawn}
    if options.compilers:
        with ProcessPoolExecutor(options.compilers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(warm_compile_caches, *zip(*itertools.product(options.precision, jobs, options.shapes))))
    if gpu:
        caffelite.set_mode_gpu()
    machine = torch.cuda.get_device_name() if gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"# {machine}, PyTorch {torch.__version__}")
    summaries = []
    with open(options.save, "w", newline="", buffering=1) as file:
        saved = csv.writer(file, delimiter="\t", lineterminator="\n")
        saved.writerow(["machine", "precision", "job", "shape", "contender", "microseconds"])
        for precision, job in itertools.product(options.precision, jobs):
            rows = []
            for name, shape in shapes.items():
                rows.append(row := (race_on_gpu if gpu else race_on_cpu)(job, shape, precision))
                saved.writerows([machine, precision, job, name, who, f"{time * 1e6:.1f}"] for who, time in row.items())
                shares = "  ".join(f"{who} {row['at copy speed'] / time:.2f}" for who, time in list(row.items())[1:])
                print(f"{precision} {job:22} {name:17} {shares}", flush=True)
            summaries.append(summarise(precision, job, rows))
    print("\nGeometric means, with the worst shape in brackets:", *summaries, sep="\n")


if __name__ == "__main__":
    main()
