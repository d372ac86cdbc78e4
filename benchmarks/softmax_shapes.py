"""Time the softmax family on seeded random shapes, as a share of copy speed, and check every result against float64.

    python benchmarks/softmax_shapes.py --seed 2 --compilers 14 --save results.tsv

Needs a GPU and PyTorch. The kernels were tuned on seed 1. docs/performance.md has the method.
"""

import argparse
import csv
import itertools
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor

import timing
import torch
from contenders import ACTIVATIONS, BLOBS_MOVED, Problem
from random_shapes import random_shapes

import caffelite

JOBS = [*ACTIVATIONS, "SoftmaxWithLoss"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2}


def problem_for(job, shape, precision):
    """As Problem.random, without PyTorch's own softmax, which takes seconds on some of these shapes."""
    x, other = (torch.randn(shape, device="cuda", dtype=DTYPES[precision]) for _ in range(2))
    log_p = x.double()
    log_p -= log_p.exp().sum(1, keepdim=True).log()
    if job == "SoftmaxWithLoss":
        labels = torch.randint(min(shape[1], 2**24), (shape[0], 1, shape[2]), device="cuda")
        loss, ones = -log_p.gather(1, labels).mean(), torch.ones(labels.shape, device="cuda", dtype=torch.float64)
        return Problem(job, x, [x, labels[:, 0]]), [loss, log_p.exp_().scatter_add_(1, labels, -ones) / labels.numel()]
    y = log_p if "log" in job else log_p.exp_()
    if "forward" in job:
        return Problem(job, x, [x]), [y]
    y, dy = y.to(x.dtype), other.double()
    if "log" in job:
        return Problem(job, x, [y, other]), [dy - y.double().exp_() * dy.sum(1, keepdim=True)]
    return Problem(job, x, [y, other]), [(dy - (y * dy).sum(1, keepdim=True)) * y]


def share_of_copy(job, shape, precision):
    problem, expected = problem_for(job, shape, precision)
    (call, results), spare = problem.ours("FUSED"), torch.empty_like(problem.x)
    copy = timing.on_gpu(lambda: torch.neg(problem.x, out=spare), calls=3, repeats=3)
    seconds = timing.on_gpu(call, calls=3, repeats=3)
    for got, want in zip(results(), expected, strict=True):
        if not (error := float((want - got).norm() / want.norm())) <= TOLERANCES[precision]:
            raise SystemExit(f"{precision} {job} on {shape} is off by {error:.1e}")
    return copy * BLOBS_MOVED[job] / 2 / seconds


def compile_kernels(precision, shape):
    """Into CuPy's cache on disk."""
    from caffelite import ops
    from caffelite.devices.formats import PRECISIONS, Extent
    from caffelite.devices.launch import template
    from caffelite.engines.fused import reduction, regimes, softmax

    element = PRECISIONS[precision]
    jobs = [softmax.loss_job(element, ops.Labels(2), True, result) for result in ("LOSS", "INPUT_GRADIENT")]
    for (name, inputs), log in itertools.product([("SoftmaxForward", 1), ("SoftmaxBackward", 2)], (False, True)):
        jobs.append(regimes.Job(template(name, element, log), element, inputs))
    for job in jobs:
        reduction._function(job, regimes.choose(job, Extent(*shape), caffelite.devices.cuda.chip()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--precision", nargs="+", choices=list(DTYPES), default=list(DTYPES))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--compilers", type=int, default=0, help="processes that compile the kernels first")
    parser.add_argument("--save", default=os.devnull, help="a file for every share, tab-separated")
    options = parser.parse_args()
    shapes = {name: random_shapes(options.seed, options.count, DTYPES[name].itemsize) for name in options.precision}
    if options.compilers:
        with ProcessPoolExecutor(options.compilers, multiprocessing.get_context("fork")) as pool:
            list(pool.map(compile_kernels, *zip(*((name, shape) for name in shapes for shape in shapes[name]))))
    caffelite.set_mode_gpu()
    print(f"# {torch.cuda.get_device_name()}: geometric means, with the worst shape in brackets")
    with open(options.save, "w", newline="", buffering=1) as file:
        saved = csv.writer(file, delimiter="\t", lineterminator="\n")
        saved.writerow(["precision", "outer", "channels", "inner", *options.jobs])
        for precision, drawn in shapes.items():
            rows = []
            for shape in drawn:
                rows.append([share_of_copy(job, shape, precision) for job in options.jobs])
                saved.writerow([precision, *shape, *(f"{share:.3f}" for share in rows[-1])])
                caffelite.devices.cuda.cupy().get_default_memory_pool().free_all_blocks()
            for job, shares in zip(options.jobs, zip(*rows)):
                print(f"{precision} {job}: {statistics.geometric_mean(shares):.2f} ({min(shares):.2f})", flush=True)


if __name__ == "__main__":
    main()
