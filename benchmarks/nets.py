"""Whole nets on one GPU: caffelite against PyTorch, eager and compiled, on the same prototxts and weights.

    python benchmarks/nets.py [--nets alexnet,vgg16] [--jobs infer-1] [--precisions bf16] [--out nets.tsv]

Each net and job has a process of its own, so that torch.compile can work on all of them at once. They take turns on
the GPU, and nothing is timed while any is compiling or checking.
"""

import argparse
import contextlib
import copy
import csv
import functools
import gc
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections import defaultdict

import numpy as np
import race_nets
from race_nets import JOBS, NETS, RATES

import caffelite

PRECISIONS = "bf16", "tf32", "fp32"
COLUMNS = "net", "job", "precision", "measure", "value"
CHECKS_AT_ONCE = 3  # as many as the GPU's memory holds


class Race:
    def __init__(self, name, job, options, report):
        import cupy
        import torch
        from torch_net import TorchNet

        caffelite.set_mode_gpu()
        caffelite.init_log(1)
        self.name, self.job, self.training, self._report = name, job, job.startswith("train"), report
        self.torch, self.pool, self.values = torch, cupy.get_default_memory_pool(), race_nets.weights(name)
        # Dropout's masks differ between the two, so the comparison of results leaves it out.
        nets = [race_nets.build(name, job, "fp32", self.values, dropout) for dropout in (True, False)]
        self.inputs, self._modules = race_nets.pictures(nets[0]), [TorchNet(net) for net in nets]
        self._nets = {each: race_nets.build(name, job, each, self.values) for each in options.precisions}
        torch.backends.cudnn.benchmark_limit = options.trials
        # Load the libraries now, and not while the others wait for their turn.
        torch.nn.Conv2d(8, 8, 3).cuda()(torch.ones(8, 8, 8, 8).cuda()).sum().backward()

    def report(self, precision, measure, value):
        self._report.put((self.name, self.job, precision, measure, value))

    def tidy(self):
        gc.collect()
        self.torch.cuda.empty_cache()
        self.pool.free_all_blocks()

    def theirs(self, precision, dropout=True, compiled=False, benchmark=True):
        """The module, what computes its result and gradients, and a whole step."""
        torch = self.torch
        torch.backends.cudnn.benchmark = benchmark
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
        module = copy.deepcopy(self._modules[not dropout]).cuda().to(memory_format=torch.channels_last)
        x, *labels = (torch.from_numpy(array).cuda() for array in self.inputs)
        x = x.to(memory_format=torch.channels_last)
        if not self.training and precision == "bf16":
            module, x = module.bfloat16(), x.bfloat16()
        run = (
            torch.compile(module.train(self.training), mode="reduce-overhead")
            if compiled
            else module.train(self.training)
        )
        rate, momentum, decay = RATES
        optimiser = torch.optim.SGD(module.parameters(), rate, momentum, weight_decay=decay, fused=True)

        def infer():
            with torch.no_grad():
                return run(x)

        def differentiate():
            optimiser.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16"):
                loss = run(x, *labels)
            loss.backward()
            return loss

        def train():
            differentiate()
            optimiser.step()

        return (module, differentiate, train) if self.training else (module, infer, infer)

    def their_results(self, precision, **options):
        """The output, and the gradients by the name and index of our parameter."""
        module, compute, _ = self.theirs(precision, dropout=False, **options)
        return {"output": compute().detach().float(), **(module.gradients() if self.training else {})}

    @functools.cached_property
    def exact(self):
        """Only after all timing: PyTorch would keep these untimed choices of algorithm under cudnn.benchmark too."""
        return self.their_results("fp32", benchmark=False)

    def check(self, precision):
        """Each side's distance from PyTorch in true float32. Ours may be three times eager's, or below a floor."""
        torch, net = self.torch, race_nets.build(self.name, self.job, precision, self.values, dropout=False)
        net.forward_pass()
        net.backward_pass()
        output = sum((net.blob_loss_weights[name] or 1) * net.blobs[name].data for name in net.outputs)
        learnt = [(name, at) for name, at in self._modules[0].gradients() if self.training]
        ours = {(name, at): torch.from_dlpack(net.params[name][at].gpu_diff).clone() for name, at in learnt}
        del net
        self.tidy()
        sides = ours | {"output": torch.tensor(output).cuda()}, self.their_results(precision), self.exact
        floors = {"output": 1e-4 if precision == "fp32" else 2e-3, "gradient": 0.02}
        for what, keys in ("output", ["output"]), ("gradient", learnt):
            if keys:
                *found, exact = (torch.cat([side[key].reshape(-1) for key in keys]) for side in sides)
                mine, peer = (float((values - exact).norm() / exact.norm()) for values in found)
                self.report(precision, f"{what} error", mine)
                self.report(precision, f"{what} error of eager", peer)
                self.report(precision, f"{what} agrees", float(mine <= max(3 * peer, floors[what])))

    def time_ours(self, precision):
        self.tidy()
        before, net = self.pool.used_bytes(), self._nets.pop(precision)
        step = race_nets.step_of(net, self.job)
        self.report(precision, "caffelite", race_nets.milliseconds(step, caffelite.synchronize))
        self.report(precision, "caffelite MiB", (self.pool.used_bytes() - before) / 2**20)

        def from_host():
            for name, array in zip(net.inputs, self.inputs):
                net.blobs[name].data[...] = array
            return step() if self.training else net.forward()

        if precision == "bf16":
            self.report(precision, "from the host", race_nets.milliseconds(from_host, caffelite.synchronize, 0.1))

    def time_eager(self, precision):
        self.tidy()
        cuda = self.torch.cuda
        before, step = cuda.memory_allocated(), self.theirs(precision)[2]
        step()  # cudnn.benchmark's trials take memory that later steps do not
        cuda.reset_peak_memory_stats()
        self.report(precision, "eager", race_nets.milliseconds(step, cuda.synchronize))
        self.report(precision, "eager MiB", (cuda.max_memory_allocated() - before) / 2**20)


def work(name, job, options, turn, room, everyone, report):
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4" if job.startswith("train") else "1")
    started = time.perf_counter()

    def phase(title, action, lock=turn):
        """One that fails is reported, and keeps nobody waiting."""
        try:
            with lock or contextlib.nullcontext():
                return action()
        except Exception:
            traceback.print_exc()
            report.put((name, job, "", "failed", 1.0))
        finally:
            if everyone.wait() == 0:
                print(f"{time.perf_counter() - started:4.0f} s: {title}", file=sys.stderr, flush=True)

    def against_eager(precision):
        race.time_eager(precision)  # also lets cudnn.benchmark choose on a quiet GPU for the compiled model
        race.time_ours(precision)
        race.tidy()

    def check_all():
        for precision in options.precisions:
            race.check(precision)
            race.tidy()

    def compile_model():
        step = race.theirs("bf16", compiled=True)[2]
        step()
        race.tidy()
        return [step]

    def time_compiled():
        race.report("bf16", "compiled", race_nets.milliseconds(compiled.pop(), race.torch.cuda.synchronize))
        race.torch.compiler.reset()
        race.tidy()

    race = phase("built the models", lambda: Race(name, job, options, report), lock=None)
    for precision in options.precisions:
        phase(f"timed {precision}", functools.partial(against_eager, precision))
    phase("checked the results", check_all, lock=room)
    if "bf16" in options.precisions:
        compiled = phase("compiled", compile_model, lock=None)
        phase("timed the compiled models", time_compiled)
    report.put(None)


def summarise(rows):
    cells = defaultdict(dict)
    for name, job, precision, measure, value in rows:
        cells[job, precision].setdefault(name, {})[measure] = value
    for (job, precision), nets in sorted(cells.items()):
        print(f"\n{job} {precision}: ms for caffelite, compiled, eager, from the host; MiB for caffelite, eager")
        for name, found in nets.items():
            times = "".join(
                f"{found.get(key, np.nan):9.3f}" for key in ("caffelite", "compiled", "eager", "from the host")
            )
            wrong = [key for key, value in found.items() if key == "failed" or (key.endswith("agrees") and not value)]
            print(
                f"  {name:13}{times}{found.get('caffelite MiB', np.nan):8.0f}{found.get('eager MiB', np.nan):8.0f}",
                *wrong and ["WRONG:", *wrong],
            )
        for peer in "compiled", "eager":
            if ratios := [
                found[peer] / found["caffelite"] for found in nets.values() if {peer, "caffelite"} <= set(found)
            ]:
                print(f"  {statistics.geometric_mean(ratios):.2f} times {peer}; at worst {min(ratios):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, default in ("--nets", NETS), ("--jobs", JOBS), ("--precisions", PRECISIONS):
        parser.add_argument(flag, type=lambda text: text.split(","), default=list(default))
    parser.add_argument("--trials", type=int, default=10, help="engines that cudnn.benchmark times for a layer")
    parser.add_argument("--show", action="store_true", help="only print the results that are in --out")
    parser.add_argument("--out", default="nets.tsv")
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    if options.show:
        with open(options.out, newline="") as file:
            return summarise((*row[:-1], float(row[-1])) for row in list(csv.reader(file, delimiter="\t"))[1:])
    cells = [(name, job) for name in options.nets for job in options.jobs]
    shared = context.Lock(), context.Semaphore(CHECKS_AT_ONCE), context.Barrier(len(cells)), context.Queue()
    for cell in cells:
        context.Process(target=work, args=(*cell, options, *shared)).start()
    rows = []
    with open(options.out, "w", newline="", buffering=1) as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(COLUMNS)
        for _ in cells:
            for row in iter(shared[-1].get, None):
                rows.append(row)
                writer.writerow([*row[:-1], f"{row[-1]:.5g}"])
    summarise(rows)
    return any(row[3] == "failed" or (row[3].endswith("agrees") and not row[4]) for row in rows)


if __name__ == "__main__":
    raise SystemExit(main())
