"""The members of the softmax family, as functions of vectors for the traversals in reduction.py.

A traversal finds each distribution's maximum and three sums of `terms`, hands them to `finish`, and then writes
`output` for each value. The job is a compile-time constant, so every test of it and every unused sum folds away.
"""

import math
from typing import Any

from .compiler import inlined
from .job import DIVERGENCE, INPUT_GRADIENT, LOSS, SOFTMAX, SOFTMAX_GRADIENT, Job
from .maths import exp, log
from .vectors import full, where


@inlined
def read_label(label: Any, class_weights: Any, classes: int, ignored: Any, smoothing: Any) -> Any:
    """Returns whether the label counts, whether it is bad, the target at it, and the share that every class gets."""
    real = type(label)
    if label == ignored or not (0 <= label < classes and label == int(label)):
        return False, label != ignored, real(0), real(0)
    return True, False, real(1 - smoothing) * class_weights[int(label)], real(smoothing / classes)


@inlined
def padding(job: Job) -> float:
    """What the first input holds past a distribution's end. The second holds 0."""
    return 0.0 if job.result == SOFTMAX_GRADIENT else -math.inf


@inlined
def dense_target(job: Job, t: Any) -> Any:
    return where(t <= 0, 0, t) if job.targets == DIVERGENCE else t


@inlined
def terms(job: Job, x: Any, t: Any, highest: Any) -> Any:
    """Nothing ever adds the maximum back, so a large common offset costs no accuracy."""
    zero, shifted = full(x, 0), x - highest
    if job.result == SOFTMAX_GRADIENT:
        return (t if job.log else x * t), zero, zero
    power = exp(shifted) if job.has_max else zero
    if job.result != LOSS:
        return power, t, zero
    # A target of 0 adds nothing, even where log p is -inf.
    return power, t, where(t == 0, 0, t * (shifted - log(t) if job.targets == DIVERGENCE else shifted))


@inlined
def finish(job: Job, total: Any, mass: Any, weighted: Any) -> Any:
    """Returns the distribution's loss, or else the number that `output` needs."""
    if job.result == SOFTMAX_GRADIENT:
        return total
    if job.result == SOFTMAX and not job.log:
        return 1 / total
    if job.result == INPUT_GRADIENT:
        return mass / total
    log_sum = log(total) if job.has_max else full(total, 0)
    return where(mass == 0, 0, mass * log_sum) - weighted if job.result == LOSS else log_sum


@inlined
def keeps_powers(job: Job) -> bool:
    """Whether the output needs exp(x - max) and not x, so that the first term is worth keeping."""
    return (job.result == SOFTMAX and not job.log) or (job.result == INPUT_GRADIENT and job.has_max)


@inlined
def output(job: Job, x: Any, t: Any, highest: Any, finished: Any, factor: Any) -> Any:
    """If the job `keeps_powers`, x is that power."""
    if job.result == SOFTMAX_GRADIENT:
        return t - exp(x) * finished if job.log else x * (t - finished)
    if job.result == INPUT_GRADIENT:
        return where(factor == 0, 0, factor * (x * finished - t if job.has_max else 0 - t))
    log_p = x - highest - finished
    if job.result == SOFTMAX:
        return log_p if job.log else x * finished
    if job.targets == DIVERGENCE:
        return where(t == 0, 0, factor * (log(t) + 1 - log_p))
    return 0 - factor * log_p
