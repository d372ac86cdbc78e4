"""Solver: training as a solver file describes it, with tests, log lines and snapshots."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from google.protobuf.message import Message

from .. import ops
from ..devices.interrupts import Gate
from ..devices.mode import gpu_mode, synchronize
from ..errors import ModelError
from ..net import Net
from ..plan.node import blame
from ..process import randomness, ranks
from ..process.files import FilePath, path_text
from ..reports.debug_info import log_magnitudes
from . import checkpoint, nets, progress, settings, snapshots
from .parallel import NCCL, Team, average_over
from .plateau import Plateau
from .report import Display, Report
from .requests import Interrupted, Request, Requests
from .scores import TestResult, verdict_outputs
from .trainer import Trainer


class Solver:
    """`Solver(path)` follows the file's `type`; its subclasses each have their own. A SolverParameter will do too.

    `precision`, `keep` and `allow_python` are as in Net. With an mpi4py communicator as `comm`, its ranks train
    together: all must make the same calls, and rank 0 tests, logs and writes the snapshots.
    """

    _type: ClassVar[str | None] = None

    def __init__(
        self,
        solver_file: FilePath | Message,
        *,
        precision: str | None = None,
        keep: Sequence[str] | None = None,
        allow_python: bool = True,
        comm: Any = None,
    ) -> None:
        path = settings.source_name(solver_file)
        self._start(settings.read_solver(solver_file, allow_python), path, comm, precision, keep, allow_python)

    def _start(
        self, param: Any, path: str, comm: Any, precision: str | None, keep: Sequence[str] | None, allow_python: bool
    ) -> None:
        self.param, self._path = param, path
        param.type = self._type or param.type
        self._team = None if comm is None else Team(comm)
        self._rank, _ = self.rank_of_count = ranks.solver_rank(), ranks.solver_count()
        self._report = Report(logs=self._rank == 0)
        with blame(path):
            self._settings = settings.Checked(param)
        if param.snapshot:
            self._check_writable()
        keep = None if param.debug_info else keep  # it reads every blob
        self._build_nets({"precision": precision, "keep": keep, "allow_python": allow_python})
        op = ops.Update(param.type, l1=param.regularization_type == "L1")
        self._trainer = Trainer(self.net, op, param.iter_size, param.average_loss)
        assert self._trainer.watch
        self._watch = self._trainer.watch
        self._iter = 0
        self._fixed_lr: float | None = None
        self._plateau = Plateau()
        self._on_start: list[Callable[[], object]] = []
        self._on_gradients: list[Callable[[], object]] = [self._team.average_gradients] if self._team else []
        self._on_display: list[Callable[[Display], object]] = []
        self._on_test: list[Callable[[TestResult], object]] = []
        self._requests: Requests | None = None
        self._stopped, self._snapshot_at = False, -1
        self.displays: list[Display] = []
        self.test_results: list[TestResult] = []
        if param.debug_info:
            log_magnitudes(self.net.plan, lambda: self._rank == 0 and self._due(param.display))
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
        nets.load_weights([self.net, *self.test_nets], self.param.weights, self._report.log)
        self._check_eval_type()

    def _check_eval_type(self) -> None:
        wants_map, has_map = self.param.eval_type == "detection", any(map(verdict_outputs, self.test_nets))
        if has_map and not wants_map:
            raise ModelError(f'{self._path}: a test net ends in DetectionEvaluate, which needs eval_type: "detection"')
        if wants_map and self.test_nets and not has_map:
            raise ModelError(f"{self._path}: eval_type is 'detection', but no test net ends in DetectionEvaluate")

    def _check_writable(self) -> None:
        if self._rank == 0:
            with blame(self._path):
                snapshots.check_writable(snapshots.snapshot_prefix(self.param, self._path))

    @property
    def iter(self) -> int:
        """The next iteration's number: after a loss that was not finite, that of the iteration that failed."""
        self._go_back()
        return self._iter

    @property
    def lr(self) -> float:
        """The next step's learning rate. Setting it replaces the policy, until it is set to None."""
        if self._fixed_lr is not None:
            return self._fixed_lr
        with blame(self._path):
            return settings.learning_rate(self.param, self.iter, self._plateau.drops)

    @lr.setter
    def lr(self, rate: float | None) -> None:
        if rate is not None and not 0 <= rate < math.inf:
            raise ModelError(f"the learning rate must be finite and not negative, not {rate}")
        self._fixed_lr = None if rate is None else float(rate)

    @property
    def loss(self) -> float:
        """This rank's mean loss over the last `average_loss` iterations. Reading it waits for the GPU."""
        return self._watch.mean()

    def add_callback(
        self, on_start: Callable[..., object], on_gradients_ready: Callable[[], object] | None = None
    ) -> None:
        """Call one before each iteration's passes and the other before its update. Or give an NCCL alone."""
        if isinstance(on_start, NCCL):
            self._on_gradients.append(functools.partial(average_over, on_start))
            return
        self._on_start.append(on_start)
        self._on_gradients += [on_gradients_ready] if on_gradients_ready else []

    def after_display(self, callback: Callable[[Display], object]) -> None:
        """Call this with each new entry of `displays`, on every rank, once its iteration is done."""
        self._on_display.append(callback)

    def after_test(self, callback: Callable[[TestResult], object]) -> None:
        """Call this with each new entry of `test_results`, which only rank 0 has."""
        self._on_test.append(callback)

    def share_weights(self, net: Net) -> None:
        net.share_with(self.net)

    def apply_update(self) -> None:
        """Update from the gradients that the net holds now, and count an iteration."""
        self._prepare()
        self._settle()
        if self._team:
            self._team.average_gradients()
        with self.net.plan.turns.lock, Gate() as gate, gate.closed():
            if self.param.lr_policy == "plateau":
                self._follow_loss(self.net.graph.loss())
            self._trainer.apply_update(settings.rates(self.param, self.lr, self._iter))
            self._iter += 1
            self._watch.restart(self._iter)

    def step(self, iters: int) -> None:
        """Train, testing, logging and snapshotting on the file's schedule. Ctrl-C waits for the iteration's end."""
        self._prepare()
        with Gate() as gate:
            self._step_until(self._iter + operator.index(iters), gate)

    def _step_until(self, end: int, gate: Gate) -> None:
        param = self.param
        self._stopped, self._snapshot_at = False, -1  # the weights may have been edited since
        self._report.start_clock(self._iter)
        while self._iter < end and not self._stopped:
            if self._due(param.test_interval) and (self._iter or param.test_initialization):
                self._test_unless_stopped()
                if self._stopped:
                    break
            for callback in self._on_start:
                callback()
            shown = len(self.displays)
            with self.net.plan.turns.lock, gate.closed():
                self._iterate()
            if self._due(param.snapshot):
                self.snapshot()
            for display, listener in itertools.product(self.displays[shown:], self._on_display):
                listener(display)
            self._obey_requests()

    def _iterate(self) -> None:
        param, rate = self.param, self.lr

        def follow_plateau() -> None:
            """This very update's rate depends on the loss, so the host waits for it."""
            nonlocal rate
            self._follow_loss(self._watch.latest())
            rate = self.lr
            self._trainer.state.set_rates(settings.rates(param, rate, self._iter))

        before_update = [*self._on_gradients, *[follow_plateau] * (param.lr_policy == "plateau")]
        self._trainer.step(settings.rates(param, rate, self._iter), before_update)
        if self._due(param.display):
            self.displays.append(Display(self._iter, self._team.mean(self.loss) if self._team else self.loss, rate))
            self._report.display(self.displays[-1], self.net, param.display)
        self._iter += 1

    def _follow_loss(self, loss: float) -> None:
        drops = self._plateau.drops
        self._plateau = self._plateau.after(self.param, self._iter, self._team.mean(loss) if self._team else loss)
        if self._plateau.drops != drops:
            self._report.log("Plateau Status: Iteration %d, step = %d", self._iter, self._plateau.drops)

    def solve(self, resume_file: FilePath | None = None) -> None:
        """Train to `max_iter`, then snapshot and test once more."""
        param, log = self.param, self._report.log
        if param.snapshot_after_train:
            self._check_writable()
        log("Solving %s", self.net.graph.name)
        log("Learning Rate Policy: %s", param.lr_policy)
        if resume_file is not None:
            self.restore(resume_file)
        self.step(max(param.max_iter - self.iter, 0))
        self._settle()
        if (param.snapshot_after_train or self._stopped) and self._snapshot_at != self._iter:
            self.snapshot()
        if self._stopped:
            log("Optimization stopped early.")
            return
        if self._due(param.display):
            self.net.forward_pass()
            loss = self._watch.mean(self.net.graph.loss())
            log("Iteration %d, loss = %g", self._iter, self._team.mean(loss) if self._team else loss)
        if self._due(param.test_interval):
            self._test_unless_stopped()
        log("Optimization Done.")

    def test(self) -> list[TestResult]:
        """Score each test net over its `test_iter` batches now. The results are added to `test_results` too."""
        self._settle()
        for net in self.test_nets:
            net.share_with(self.net)
        after_batch = self._requests.interrupt_if_stopping if self._requests else None
        results = self._report.test(self._iter, self.param, self.test_nets, after_batch)
        self.test_results += results
        for result, listener in itertools.product(results, self._on_test):
            listener(result)
        return results

    def snapshot(self) -> None:
        """Write the weights and then the state, each in one step. Weights that are not finite are refused."""
        self._settle()
        own = progress.capture([self.net, *self.test_nets])
        of_ranks = self._team.comm.gather(own) if self._team else [own]
        if self._rank == 0:
            stem = f"{snapshots.snapshot_prefix(self.param, self._path)}_iter_{self._iter}"
            ours = progress.Progress(of_ranks, self._fixed_lr, self._trainer.state.loss_scale)
            checkpoint.save(stem, self.param, self._iter, self.net, self._trainer.state, ours, self._plateau)
        if self._team:
            self._team.comm.Barrier()  # so that any rank may read the files at once
        self._snapshot_at = self._iter

    def restore(self, path: FilePath) -> None:
        """Continue from a `.solverstate`. If it does not fit, nothing changes."""
        self._settle()
        with Gate() as gate, gate.closed():
            every_net = [self.net, *self.test_nets]
            loaded = checkpoint.load(path_text(path), every_net, self._trainer.state, self._rank)
            self._iter, ours, self._plateau = loaded
            self._fixed_lr, self._snapshot_at = ours.lr if ours else self._fixed_lr, -1
            self._watch.restart(self._iter)
        self._report.stop_clock()

    def _prepare(self) -> None:
        self._go_back()
        with blame(self._path):
            self._settings.check_edits(self.param)
        if self._team:
            self._team.share_weights_once()

    def _test_unless_stopped(self) -> None:
        """A test may take longer than a scheduler waits. One cut short is undone, for the resumed run to repeat."""
        every_net = [self.net, *self.test_nets]
        before = [progress.capture(every_net)] if self._requests else []
        try:
            self.test()
        except Interrupted:
            progress.resume(every_net, before)
            self._report.log("Test interrupted.")
            self._stopped = True
        if self._requests and self._team:
            self._stopped = self._team.comm.bcast(self._stopped)

    def _obey_requests(self) -> None:
        request = self._requests.take(self._team) if self._requests else Request.NONE
        self._stopped = request == Request.STOP
        if request == Request.SNAPSHOT and self._snapshot_at != self._iter:
            self.snapshot()

    def _due(self, interval: int) -> bool:
        return bool(interval) and self._iter % interval == 0

    def _settle(self) -> None:
        """Hear of any bad loss in the steps that the GPU has yet to run."""
        self._go_back()
        if gpu_mode():
            synchronize()

    def _go_back(self) -> None:
        """A GPU reports a bad loss some steps late, perhaps to a call that is not ours. It made no update in them."""
        if self._watch.failed_at is not None:
            self._iter = self._watch.failed_at
            self._watch.restart(self._iter)
            self._report.stop_clock()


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


def get_solver(solver_file: FilePath | Message, **options: Any) -> Solver:
    """The solver of the file's `type`. The options are Solver's."""
    kind = settings.read_solver(solver_file, options.get("allow_python", True)).type
    named = (
        each for each in Solver.__subclasses__() if each.__name__ == f"{kind}Solver" and each.__module__ == __name__
    )
    return next(named, Solver)(solver_file, **options)


def solver_for_command(param: Any, path: str, comm: Any, requests: Requests, **options: Any) -> Solver:
    """From settings that flags have edited, obeying signals."""
    solver = Solver.__new__(Solver)
    solver._start(param, path, comm, keep=(), **options)  # noqa: SLF001
    solver._requests = requests  # noqa: SLF001
    return solver
