"""Whole nets on one GPU: caffelite against PyTorch, eager and compiled, on the same prototxts and weights.

    python benchmarks/nets.py [--zoo DIR] [--nets alexnet,vgg16] [--jobs infer-1] [--precisions bf16] [--out nets.tsv]

Workers on all cores compile the nets and let both sides choose their kernels. Then, on a quiet machine, they time one
net after another. Only training in tf32 and fp32, whose steps are long, is timed while others compile, with the GPU
to itself. Each figure is saved as it comes. docs/performance-cpu.md says what the zoo must hold.
"""

import argparse
import contextlib
import csv
import functools
import multiprocessing
import os
import signal
import statistics
import sys
import time
import traceback
from collections import defaultdict
from pathlib import Path

import numpy as np
from race_nets import JOBS, MODELS, NETS, Model, milliseconds

import caffelite
from caffelite.devices.cores import thread_count

PRECISIONS = "bf16", "tf32", "fp32"
COLUMNS = "net", "job", "precision", "measure", "value"
SHOWN = "caffelite", "compiled", "eager", "caffelite from NumPy", "compiled from NumPy", "eager from NumPy"
SHOWN += "compiled from pinned", "default keep", "default keep from NumPy", "with NMS", "caffelite MiB", "eager MiB"
SEATS = 4  # nets at batch 1 that may choose their kernels at once: those leave the GPU nearly idle
WIDE_WORKERS = 2  # one builds while the other has the GPU


class OutOfTime(BaseException):
    """Not an Exception, which the compiler would catch."""


def _give_up(*_):
    raise OutOfTime


@contextlib.contextmanager
def reported(report, name, job):
    """One that fails keeps nobody waiting."""
    try:
        yield
    except OutOfTime:
        pass
    except Exception:
        traceback.print_exc()
        report.put((name, job, "", "failed", 1.0))


class Gpu:
    def __init__(self, context):
        self._door, self._seats = context.Lock(), context.Semaphore(SEATS)

    @contextlib.contextmanager
    def taken(self, whole=True):
        with contextlib.ExitStack() as held:
            with self._door:
                for _ in range(SEATS if whole else 1):
                    held.enter_context(self._seats)
            yield


class Race:
    """One net at one job. `prepare` may run beside other work, and `finish` needs a quiet machine."""

    def __init__(self, name, job, precisions, options, gpu, report):
        import race_sides

        self._sides, self._gpu, self._precisions = race_sides, gpu, precisions
        self._report = lambda *fields: report.put((name, job, *fields))
        self._reported = lambda: reported(report, name, job)
        self._model, self._waiting = Model(name, job, options.zoo), []
        timed = ["bf16"] if self._model.in_zoo else options.precisions  # otherwise float32 is only the reference
        self._theirs = functools.partial(race_sides.Theirs, self._model, tuned=timed)
        self._large, self._exact, self._deadline = self._model.batch > 1, None, options.deadline

    def _check(self, precision):
        """Our distance from PyTorch in true float32 may be three times eager's, or below a floor."""
        sides, without = self._sides, ("DetectionOutput", "Dropout")[: 1 + self._model.training]  # masks would differ
        ours, eager = sides.Ours(self._model, precision, without=without), self._theirs(precision, without=without)
        exact = None if self._exact or precision == "fp32" else self._theirs("fp32", without=without)
        floors = {"output": 1e-4 if precision == "fp32" else 2e-3, "gradient": 0.02}
        with self._gpu.taken(self._large):
            theirs = eager.results()
            self._exact = self._exact or (exact.results() if exact else theirs)
            sides.tidy()
            for what, mine, peer in sides.errors(ours.results(self._exact), theirs, self._exact):
                self._report(precision, f"{what} error", mine)
                self._report(precision, f"{what} error of eager", peer)
                self._report(precision, f"{what} agrees", float(mine <= max(3 * peer, floors[what])))
            del ours, eager, theirs, exact
            sides.tidy()

    def _entrants(self, precision):
        ours, model = self._sides.Ours, self._model
        yield "caffelite", ours(model, precision)
        if model.detects:
            yield "with NMS", ours(model, precision, without=())
        if not model.training and precision != "tf32" and not model.in_zoo:
            yield "default keep", ours(model, precision, keep=None)
        if precision == "bf16" or not model.in_zoo:
            yield "eager", self._theirs(precision)

    def _warm_up(self, precision, name, side):
        mebibytes = side.warm_up()
        if name in ("caffelite", "eager"):
            self._report(precision, f"{name} MiB", mebibytes)

    def _time(self, precision, name, side):
        if isinstance(side, self._sides.Theirs):
            side.configure()
        self._report(precision, name, milliseconds(side.step, side.wait))
        training, ways = self._model.training, {}
        if f"{name} from NumPy" in SHOWN and (precision == "bf16" or (name != "caffelite" and not training)):
            ways[f"{name} from NumPy"] = side.from_numpy
        if name == "compiled" and self._large:
            ways["compiled from pinned"] = functools.partial(side.from_numpy, pinned=True)
        for measure, step in ways.items():
            for _ in range(3):
                step()
            # Training runs several steps on end, as a script does: one's copies may overlap the one before it.
            self._report(precision, measure, milliseconds(step, side.wait, 1.2 if training else 0.03))

    def _compile(self):
        """Inductor times kernels as they first run, so the GPU is taken as soon as it has compiled them."""
        from torch._dynamo.callback import callback_handler

        def claim(_):
            signal.alarm(0)
            if unclaimed:
                held.enter_context(unclaimed.pop())

        side, unclaimed = self._theirs("bf16", compiled=True), [self._gpu.taken(self._large)]
        with contextlib.ExitStack() as held:
            held.callback(callback_handler.remove_end_callback, callback_handler.register_end_callback(claim))
            held.callback(signal.alarm, 0)
            signal.signal(signal.SIGALRM, _give_up)
            signal.alarm(max(round(self._deadline - time.time()), 1))
            side.warm_up()
            self._sides.tidy()
        self._waiting.append(("bf16", "compiled", side))

    def _enter(self, precision):
        self._check(precision)  # in which both sides choose their kernels
        for name, side in self._entrants(precision):
            if not self._large:
                with self._gpu.taken(whole=False):
                    self._warm_up(precision, name, side)
            if self._model.training and precision != "bf16":
                with self._gpu.taken():
                    self._run(precision, name, side)
                    del side
                    self._sides.tidy()
            else:
                self._waiting.append((precision, name, side))

    def prepare(self):
        """Most compile first. Inference at batch 128 compiles last, so that the GPU has work meanwhile."""
        steps = [functools.partial(self._enter, precision) for precision in self._precisions]
        if "bf16" in self._precisions:
            steps.insert(len(steps) if self._large and not self._model.training else 0, self._compile)
        for step in steps:
            if time.time() < self._deadline:
                with self._reported():
                    step()
        self._exact = None

    def _run(self, precision, name, side):
        if self._large and name != "compiled":  # there is no room for all of those at once
            self._warm_up(precision, name, side)
        self._time(precision, name, side)

    def finish(self):
        while self._waiting:
            self._run(*self._waiting.pop(0))
            if self._large:
                self._sides.tidy()


def work(number, cells, options, gpu, everyone, report):
    """Without `everyone`, its cells need no quiet machine."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3" if number < 6 else "1")  # those start on the longest
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # every worker's PyTorch has a thread for each core
    import torch
    import torch._dynamo
    import torch._functorch.config

    torch._functorch.config.force_non_lazy_backward_lowering = True  # or it would compile while it has the GPU
    torch._dynamo.config.recompile_limit = 100  # a worker's nets may all count as one function
    caffelite.set_mode_gpu()
    caffelite.init_log(1)

    races = []
    for name, job, precisions in iter(cells.get, None):
        if time.time() > options.deadline:
            continue
        with reported(report, name, job):
            races.append((name, job, Race(name, job, precisions, options, gpu, report)))
            races[-1][-1].prepare()
            report.put(f"{name} {job} is ready in {', '.join(precisions)}")
    if everyone:
        everyone.wait()
        with gpu.taken():
            torch.compiler.set_stance("fail_on_recompile")  # it would be without freezing, and flatter us
            for name, job, race in races:
                with reported(report, name, job):
                    race.finish()
    report.put(None)


def summarise(rows):
    cells = defaultdict(dict)
    for name, job, precision, measure, value in rows:
        cells[job, precision].setdefault(name, {})[measure] = value
    for (job, precision), nets in sorted(cells.items()):
        shown = [key for key in SHOWN if any(key in found for found in nets.values())]
        print(f"\n{job} {precision}, in ms: {'; '.join(shown)}")
        for name, found in sorted(nets.items()):
            wrong = [key for key, value in found.items() if key == "failed" or (key.endswith("agrees") and not value)]
            figures = (f"{found.get(key, np.nan):9.{0 if 'MiB' in key else 3}f}" for key in shown)
            print(f"  {name:16}{''.join(figures)}", *wrong and ["WRONG:", *wrong])
        pairs = [("caffelite", "compiled"), ("caffelite", "eager"), ("caffelite from NumPy", "compiled from NumPy")]
        pairs += [("caffelite from NumPy", "compiled from pinned"), ("default keep from NumPy", "eager from NumPy")]
        for ours, peer in pairs:
            if ratios := [found[peer] / found[ours] for found in nets.values() if {ours, peer} <= set(found)]:
                mean, over = statistics.geometric_mean(ratios), f"over {len(ratios)} of {len(nets)} nets"
                print(f"  {ours}: {mean:.2f} times {peer} {over}; at worst {min(ratios):.2f}")


def cells_of(options):
    """Those that wait for a quiet machine, with the zoo last and the longest to compile first, and the others."""
    zoo = sorted(path.parent.name for path in options.zoo.glob("architectures/*/case.json")) if options.zoo else []
    quiet, wide = [], []
    for job in options.jobs:
        in_zoo = job.startswith("zoo")
        precisions = ["bf16", "fp32"] if in_zoo else options.precisions
        early = [each for each in precisions if each != "bf16" and job.startswith("train")]
        for name in (name for name in (zoo if in_zoo else NETS) if name in (options.nets or [name])):
            text = ((options.zoo / "architectures" if in_zoo else MODELS) / name / "deploy.prototxt").read_text()
            length = text.count("bottom") * (4 if job.startswith("train") else 1)
            quiet.append(((not in_zoo, length), name, job, [each for each in precisions if each not in early]))
            wide.append((name, job, early[::-1]))
    return [cell[1:] for cell in sorted(quiet, reverse=True) if cell[-1]], [cell for cell in wide if cell[-1]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag, default in ("--nets", ()), ("--jobs", JOBS), ("--precisions", PRECISIONS):
        parser.add_argument(flag, type=lambda text: text.split(","), default=list(default))
    parser.add_argument("--zoo", type=Path, help="a folder of models for the job zoo-1, in bf16 and fp32")
    parser.add_argument("--workers", type=int, default=max(thread_count() - WIDE_WORKERS, 1), help="that compile")
    parser.add_argument("--prepare-for", type=float, default=3600, help="seconds, after which nets are left out")
    parser.add_argument("--show", action="store_true", help="only print the results that are in --out")
    parser.add_argument("--out", default="nets.tsv")
    options, context, started = parser.parse_args(), multiprocessing.get_context("spawn"), time.perf_counter()
    if options.show:
        with open(options.out, newline="") as file:
            return summarise((*row[:-1], float(row[-1])) for row in list(csv.reader(file, delimiter="\t"))[1:])
    options.deadline = time.time() + options.prepare_for
    gpu, report, (quiet, wide), crews = Gpu(context), context.Queue(), cells_of(options), []
    for cells, count in (quiet, min(len(quiet), options.workers)), (wide, min(len(wide), WIDE_WORKERS)):
        queue, everyone = context.Queue(), context.Barrier(count) if count and cells is quiet else None
        for cell in cells + [None] * count:
            queue.put(cell)
        crews += [(queue, options, gpu, everyone, report)] * count
    for number, crew in enumerate(crews):
        context.Process(target=work, args=(number, *crew)).start()
    rows = []
    with open(options.out, "w", newline="", buffering=1) as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(COLUMNS)
        for row in (row for _ in crews for row in iter(report.get, None)):
            if isinstance(row, str):
                print(f"{time.perf_counter() - started:4.0f} s: {row}", file=sys.stderr, flush=True)
            else:
                rows.append(row)
                writer.writerow([*row[:-1], f"{row[-1]:.5g}"])
    summarise(rows)
    return any(row[3] == "failed" or (row[3].endswith("agrees") and not row[4]) for row in rows)


if __name__ == "__main__":
    raise SystemExit(main())
