"""Time the softmax family on seeded random shapes, as a share of copy speed, and check every result against float64.

    python benchmarks/softmax_shapes.py --seed 2 --save results.tsv

Needs a GPU and PyTorch. The kernels were tuned on seed 1. docs/performance.md has the method.
"""

import argparse
import csv
import math
import os
import statistics
from concurrent.futures import ThreadPoolExecutor

import timing
import torch
from contenders import ACTIVATIONS, BLOBS_MOVED, Problem
from random_shapes import random_shapes

import caffelite
from caffelite import ops
from caffelite.devices import cuda
from caffelite.devices.formats import PRECISIONS, Extent
from caffelite.engines.fused import jobs, reduction, regimes, softmax

JOBS = [*ACTIVATIONS, "SoftmaxWithLoss"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2}
ON_CHIP = 64e6  # bytes in the registers and shared memory of an H100 or an H200
CACHE_LINE = 128


def bound(job, shape, value_bytes):
    """The share that the least traffic allows: labels are read, and so again is what a line's width of all channels
    has beyond the chip's room. L2 is not counted."""
    _, channels, inner = shape
    moved = BLOBS_MOVED[job]
    if job == "SoftmaxWithLoss":
        return moved / (moved + 2 * 4 / (channels * value_bytes))
    summed = 2 if job == "softmax backward" else 1
    strip = summed * channels * min(inner * value_bytes, CACHE_LINE)
    return moved / (moved + summed * max(0, 1 - ON_CHIP / strip))


def problems(shape, dtype):
    """Each of JOBS with its float64 results. PyTorch's own softmax takes seconds on some of these shapes."""
    x, dy = (torch.randn(shape, device="cuda", dtype=dtype) for _ in range(2))
    p = x.double().exp_()
    sums = p.sum(1, keepdim=True)
    p /= sums
    yield Problem("softmax forward", x, [x]), [p]
    y = p.to(dtype)
    wide = y.double()
    product = wide * dy
    yield Problem("softmax backward", x, [y, dy]), [product.addcmul_(wide, product.sum(1, keepdim=True), value=-1)]
    log_p = torch.sub(x, sums.log(), out=product)
    yield Problem("log-softmax forward", x, [x]), [log_p]
    y, total = log_p.to(dtype), dy.sum(1, keepdim=True, dtype=torch.float64)
    yield Problem("log-softmax backward", x, [y, dy]), [wide.copy_(y).exp_().mul_(-total).add_(dy)]
    labels = torch.randint(min(shape[1], 2**24), sums.shape, device="cuda")
    gradient = p.scatter_add_(1, labels, -torch.ones_like(sums)).div_(labels.numel())
    yield Problem("SoftmaxWithLoss", x, [x, labels[:, 0]]), [-log_p.gather(1, labels).mean(), gradient]


def seconds(call):
    return timing.on_gpu(call, calls=2, repeats=3)


def shares_of_copy(shape, precision, nets):
    copy = None
    for problem, expected in problems(shape, DTYPES[precision]):
        if copy is None:
            spare = torch.empty_like(problem.x)
            copy = seconds(lambda x=problem.x, spare=spare: torch.neg(x, out=spare))
        if problem.job not in nets:
            nets[problem.job] = problem.net("FUSED")
        call, results = problem.ours(nets[problem.job])
        share = copy * BLOBS_MOVED[problem.job] / 2 / seconds(call)
        for got, want in zip(results(), expected, strict=True):
            if not (error := float((want - got).norm() / want.norm())) <= TOLERANCES[precision]:
                raise SystemExit(f"{precision} {problem.job} on {shape} is off by {error:.1e}")
        yield share


def compile_kernels(shapes):
    """Side by side, since a net compiles one at a time."""
    wanted = {}
    for precision, drawn in shapes.items():
        element = PRECISIONS[precision]
        activations = [make(element, log) for make in (jobs.softmax_job, jobs.gradient_job) for log in (False, True)]
        results = "LOSS", "INPUT_GRADIENT", "RECALLED_GRADIENT"
        loss, gradient, recalled = (jobs.loss_job(element, ops.Labels(2), True, result) for result in results)
        for shape in drawn:
            extent = Extent(*shape)
            for job in *activations, loss, recalled if softmax.worth_recalling(loss, gradient, extent) else gradient:
                regime = regimes.choose(job, extent, cuda.chip())
                wanted[job.name, regime.kernel, regime.sizes] = job, regime
    with ThreadPoolExecutor() as pool:
        list(pool.map(reduction._function, *zip(*wanted.values())))


def summary(values):
    return f"{statistics.geometric_mean(values):.2f} ({min(values):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--precision", nargs="+", choices=list(DTYPES), default=list(DTYPES))
    parser.add_argument("--save", default=os.devnull, help="a file for every share, tab-separated")
    options = parser.parse_args()
    shapes = {name: random_shapes(options.seed, options.count, DTYPES[name].itemsize) for name in options.precision}
    caffelite.set_mode_gpu()
    compile_kernels(shapes)
    print(f"# {torch.cuda.get_device_name()}: geometric means, with the worst shape in brackets")
    with open(options.save, "w", newline="", buffering=1) as file:
        saved = csv.writer(file, delimiter="\t", lineterminator="\n")
        saved.writerow(["precision", "outer", "channels", "inner", *JOBS])
        for precision, drawn in shapes.items():
            rows, nets = [], {}
            for shape in sorted(drawn, key=math.prod, reverse=True):  # so that the first one's memory serves all
                rows.append(list(shares_of_copy(shape, precision, nets)))
                saved.writerow([precision, *shape, *(f"{share:.3f}" for share in rows[-1])])
            for job, shares in zip(JOBS, zip(*rows)):
                bounds = [bound(job, shape, DTYPES[precision].itemsize) for shape in drawn]
                print(f"{precision} {job}: {summary(shares)}, of a possible {summary(bounds)}", flush=True)


if __name__ == "__main__":
    main()
