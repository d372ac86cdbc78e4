"""Solver: training as a solver file describes it, with tests, log lines and snapshots."""

import logging
import math
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

from .. import ops, randomness, ranks
from ..debug_info import log_magnitudes
from ..devices.mode import gpu_mode, synchronize
from ..errors import ModelError, logger
from ..net import Net
from ..plan.node import blame
from ..proto.files import FilePath
from . import checkpoint, nets, progress, settings, snapshots
from .parallel import NCCL, Team
from .scores import TestResult, output_lines, outputs, score
from .trainer import Trainer

STOP, SNAPSHOT = 2, 1  # what may be asked of a running solver


class Display(NamedTuple):
    iteration: int
    loss: float
    lr: float


class Solver:
    """`Solver(path)` follows the file's `type`; its subclasses each have their own.

    `precision`, `keep` and `allow_python` are as in Net. With an mpi4py communicator as `comm`, its ranks train
    together: all must make the same calls, and rank 0 tests, logs and writes the snapshots.
    """

    _type: ClassVar[str | None] = None

    def __init__(
        self,
        solver_file: FilePath,
        *,
        precision: str | None = None,
        keep: Sequence[str] | None = None,
        allow_python: bool = True,
        comm: Any = None,
    ) -> None:
        self._start(settings.read_solver(solver_file), str(solver_file), comm, precision, keep, allow_python)

    def _start(
        self, param: Any, path: str, comm: Any, precision: str | None, keep: Sequence[str] | None, allow_python: bool
    ) -> None:
        self.param, self._path = param, path
        param.type = self._type or param.type
        self._team = None if comm is None else Team(comm)
        self._rank, self._ranks = ranks.solver_rank(), ranks.solver_count()
        with blame(path):
            settings.check_settings(param)
            if param.snapshot and self._rank == 0:
                snapshots.check_writable(snapshots.snapshot_prefix(param, path))
        self._build_nets({"precision": precision, "keep": keep, "allow_python": allow_python})
        op = ops.Update(param.type, l1=param.regularization_type == "L1")
        self._trainer = Trainer(self.net, op, param.iter_size, param.average_loss)
        assert self._trainer.watch
        self._watch = self._trainer.watch
        self._iter = 0
        self._fixed_lr: float | None = None
        self._on_start: list[Callable[[], object]] = []
        self._on_gradients: list[Callable[[], object]] = [self._team.average_gradients] if self._team else []
        self._requested: Callable[[], int] = lambda: 0
        self._stopped, self._sharing, self._snapshot_at = False, False, -1
        self.displays: list[Display] = []
        self.test_results: list[TestResult] = []
        if param.debug_info:
            log_magnitudes(self.net, lambda: self._due(param.display))
        if self._team:
            self._team.join(self)

    def _build_nets(self, options: dict[str, Any]) -> None:
        """Ranks build theirs from one seed, so that they divide one stream of data. Then each goes its own way."""
        seed = self.param.random_seed if self.param.random_seed >= 0 else None
        if seed is None and self._team:
            seed = self._team.comm.bcast(int(randomness.generator().integers(2**62)))
        if seed is not None:
            randomness.set_random_seed(seed)
        self.net = nets.train_net(self.param, self._path, options)
        for_tests = options | {"keep": None if options["keep"] is None else ()}
        self.test_nets = nets.test_nets(self.param, self._path, for_tests) if self._rank == 0 else []
        if seed is not None and self._rank:
            randomness.set_random_seed(seed + self._rank)
        nets.load_weights([self.net, *self.test_nets], self.param.weights)

    @property
    def iter(self) -> int:
        return self._iter

    @property
    def lr(self) -> float:
        """The next step's learning rate. Setting it replaces the policy, until it is set to None."""
        with blame(self._path):
            return settings.learning_rate(self.param, self._iter) if self._fixed_lr is None else self._fixed_lr

    @lr.setter
    def lr(self, rate: float | None) -> None:
        if rate is not None and not 0 <= rate < math.inf:
            raise ModelError(f"the learning rate must be finite and not negative, not {rate}")
        self._fixed_lr = None if rate is None else float(rate)

    @property
    def loss(self) -> float:
        """This rank's mean loss over the last `average_loss` iterations. Reading it waits for the GPU."""
        with self._going_back():
            return self._watch.mean()

    def add_callback(
        self, on_start: Callable[..., object], on_gradients_ready: Callable[[], object] | None = None
    ) -> None:
        """Call one before each iteration's passes and the other before its update. Or give an NCCL alone."""
        if isinstance(on_start, NCCL):
            self._on_gradients.append(on_start._average)
            return
        self._on_start.append(on_start)
        self._on_gradients += [on_gradients_ready] if on_gradients_ready else []

    def share_weights(self, net: Net) -> None:
        net.share_with(self.net)

    def apply_update(self) -> None:
        """Update from the gradients that the net holds now, and count an iteration."""
        self._trainer.apply_update(settings.rates(self.param, self.lr, self._iter))
        self._iter += 1
        self._watch.restart(self._iter)

    def step(self, iters: int) -> None:
        """Train, testing, logging and snapshotting on the file's schedule."""
        param, end = self.param, self._iter + operator.index(iters)
        self._stopped, self._last_display = False, (self._iter, time.perf_counter())
        if self._team and not self._sharing:
            self._team.share_weights()
            self._sharing = True
        with self._going_back():
            while self._iter < end and not self._stopped:
                if self._due(param.test_interval) and (self._iter or param.test_initialization):
                    self.test()
                for callback in self._on_start:
                    callback()
                rate = self.lr
                self._trainer.step(settings.rates(param, rate, self._iter), self._on_gradients)
                if self._due(param.display):
                    self._display(rate)
                self._iter += 1
                request = self._requested()
                if self._due(param.snapshot) or request == SNAPSHOT:
                    self.snapshot()
                self._stopped = request == STOP

    def solve(self, resume_file: FilePath | None = None) -> None:
        """Train to `max_iter`, then snapshot and test once more."""
        param = self.param
        if param.snapshot_after_train and self._rank == 0:
            with blame(self._path):
                snapshots.check_writable(snapshots.snapshot_prefix(param, self._path))
        self._log("Solving %s", self.net._net_name)
        self._log("Learning Rate Policy: %s", param.lr_policy)
        if resume_file is not None:
            self.restore(resume_file)
        self.step(max(param.max_iter - self._iter, 0))
        if (param.snapshot_after_train or self._stopped) and self._snapshot_at != self._iter:
            self.snapshot()
        if self._stopped:
            self._log("Optimization stopped early.")
            return
        if self._due(param.display):
            self.net.forward_pass()
            self._log("Iteration %d, loss = %g", self._iter, self._watch.mean(self.net._plan.graph.loss()))
        if self._due(param.test_interval):
            self.test()
        with self._going_back():
            self._settle()
        self._log("Optimization Done.")

    def test(self) -> list[TestResult]:
        """Score each test net over its `test_iter` batches now. The results are added to `test_results` too."""
        results = []
        for number, (net, batches) in enumerate(zip(self.test_nets, self.param.test_iter)):
            self._log("Iteration %d, Testing net (#%d)", self._iter, number)
            net.share_with(self.net)
            results.append(TestResult(self._iter, number, *score(net, batches)))
            if self.param.test_compute_loss:
                self._log("Test loss: %g", results[-1].loss)
            self._log_outputs("Test", net, results[-1].scores)
        self.test_results += results
        return results

    def snapshot(self) -> None:
        """Write the weights and then the state, each in one step. Weights that are not finite are refused."""
        with self._going_back():
            self._settle()
        own = progress.capture([self.net, *self.test_nets])
        of_ranks = self._team.comm.gather(own) if self._team else [own]
        if self._rank == 0:
            stem = f"{snapshots.snapshot_prefix(self.param, self._path)}_iter_{self._iter}"
            ours = progress.Progress(of_ranks, self._fixed_lr, self._trainer.state.loss_scale)
            checkpoint.save(stem, self.param, self._iter, self.net, self._trainer.state, ours)
        self._snapshot_at = self._iter

    def restore(self, path: FilePath) -> None:
        """Continue from a `.solverstate`. If it does not fit, nothing changes."""
        every_net = [self.net, *self.test_nets]
        self._iter, ours = checkpoint.load(path, every_net, self._trainer.state, self._rank)
        self._fixed_lr, self._snapshot_at = ours.lr if ours else self._fixed_lr, -1
        self._watch.restart(self._iter)

    def _due(self, interval: int) -> bool:
        return bool(interval) and self._iter % interval == 0

    def _settle(self) -> None:
        if gpu_mode():
            synchronize()

    @contextmanager
    def _going_back(self) -> Iterator[None]:
        """A GPU reports a bad loss some steps late, and made no update in them."""
        try:
            yield
        finally:
            if self._watch.failed_at is not None:
                self._iter = self._watch.failed_at
                self._watch.restart(self._iter)

    def _log(self, message: str, *values: object) -> None:
        if self._rank == 0:
            logger.info(message, *values, stacklevel=2)

    def _log_outputs(self, kind: str, net: Net, values: dict[str, Any]) -> None:
        for number, line in enumerate(output_lines(net, values) if logger.isEnabledFor(logging.INFO) else ()):
            self._log("    %s net output #%d: %s", kind, number, line)

    def _display(self, rate: float) -> None:
        loss, now = self.loss, time.perf_counter()
        if self._team:
            loss = self._team.comm.allreduce(loss) / self._ranks
        done, seconds = self._iter - self._last_display[0], now - self._last_display[1]
        self._last_display = self._iter, now
        self.displays.append(Display(self._iter, loss, rate))
        speed = done / seconds, seconds, self.param.display
        self._log("Iteration %d (%g iter/s, %gs/%d iters), loss = %g", self._iter, *speed, loss)
        self._log_outputs("Train", self.net, outputs(self.net))
        self._log("Iteration %d, lr = %g", self._iter, rate)


class SGDSolver(Solver):
    _type = "SGD"


class NesterovSolver(Solver):
    _type = "Nesterov"


class AdaGradSolver(Solver):
    _type = "AdaGrad"


class RMSPropSolver(Solver):
    _type = "RMSProp"


class AdaDeltaSolver(Solver):
    _type = "AdaDelta"


class AdamSolver(Solver):
    _type = "Adam"


def get_solver(solver_file: FilePath, **options: Any) -> Solver:
    """The solver of the file's `type`. The options are Solver's."""
    kind = settings.read_solver(solver_file).type
    named = (each for each in Solver.__subclasses__() if each._type == kind)
    return next(named, Solver)(solver_file, **options)
