"""What a solver tells of its run: Caffe's log lines, and the same numbers as data."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..devices.formats import Array
from ..errors import logger
from ..net import Net
from .scores import TestResult, class_lines, output_lines, outputs, score


class Display(NamedTuple):
    iteration: int
    loss: float
    lr: float


class Report:
    def __init__(self, logs: bool) -> None:
        self._logs = logs
        self._clock: tuple[int, float] | None = None  # the iteration and time of the last display

    def log(self, message: str, *values: object) -> None:
        if self._logs:
            logger.info(message, *values, stacklevel=2)

    def start_clock(self, iteration: int) -> None:
        """It runs on from one call of `step` to the next."""
        self._clock = self._clock or (iteration, time.perf_counter())

    def stop_clock(self) -> None:
        self._clock = None

    def display(self, shown: Display, net: Net, interval: int) -> None:
        now = shown.iteration, time.perf_counter()
        done, seconds = (new - old for new, old in zip(now, self._clock or now))
        self._clock = now
        speed = done / seconds if seconds else 0
        self.log(
            "Iteration %d (%g iter/s, %gs/%d iters), loss = %g", shown.iteration, speed, seconds, interval, shown.loss
        )
        self._log_outputs("Train", net, lambda: outputs(net))
        self.log("Iteration %d, lr = %g", shown.iteration, shown.lr)

    def test(
        self, iteration: int, param: Any, nets: Sequence[Net], after_batch: Callable[[int], object] | None
    ) -> list[TestResult]:
        results = []
        for number, (net, batches) in enumerate(zip(nets, param.test_iter)):
            self.log("Iteration %d, Testing net (#%d)", iteration, number)
            scores = score(net, batches, after_batch, param.ap_version)
            results.append(TestResult(iteration, number, scores.loss, scores.values))
            for line in class_lines(scores) if param.show_per_class_result else ():
                self.log("%s", line)
            if param.test_compute_loss:
                self.log("Test loss: %g", results[-1].loss)
            self._log_outputs("Test", net, lambda: results[-1].scores)
        return results

    def _log_outputs(self, kind: str, net: Net, values: Callable[[], Mapping[str, Array]]) -> None:
        if self._logs and logger.isEnabledFor(logging.INFO):
            for number, line in enumerate(output_lines(net, values())):
                self.log("    %s net output #%d: %s", kind, number, line)
