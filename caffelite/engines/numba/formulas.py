"""The members of the softmax family, as scalar functions for the traversals in reduction.py.

A traversal finds each distribution's maximum and three sums of `terms`, hands them to `finish`, and then writes
`output` for each value. The job is a compile-time constant, so every test of it and every unused sum folds away.
"""

from typing import Any

import numba

from .job import DIVERGENCE, INPUT_GRADIENT, LOSS, SOFTMAX, SOFTMAX_GRADIENT, Job
from .maths import exp, log

inlined = numba.njit(forceinline=True, error_model="numpy", _nrt=False)


@inlined
def read_label(label: Any, class_weights: Any, ignored: Any, smoothing: Any) -> Any:
    """Returns whether the label counts, whether it is bad, the target at it, and the share that every class gets."""
    real, classes = type(label), len(class_weights)
    if label == ignored or not (0 <= label < classes and label == int(label)):
        return False, label != ignored, real(0), real(0)
    return True, False, real(1 - smoothing) * class_weights[int(label)], real(smoothing / classes)


@inlined
def dense_target(job: Job, t: Any) -> Any:
    return type(t)(0) if job.targets == DIVERGENCE and t <= 0 else t


@inlined
def terms(job: Job, x: Any, t: Any, highest: Any) -> Any:
    """Nothing ever adds the maximum back, so a large common offset costs no accuracy."""
    zero, shifted = type(x)(0), x - highest
    if job.result == SOFTMAX_GRADIENT:
        return (t if job.log else x * t), zero, zero
    power = exp(shifted) if job.has_max else zero
    if job.result == SOFTMAX:
        return power, zero, zero
    weighted = t * (shifted - log(t) if job.targets == DIVERGENCE else shifted)
    # A target of 0 adds nothing, even where log p is -inf.
    return power, t, (weighted if job.result == LOSS and t != zero else zero)


@inlined
def finish(job: Job, total: Any, mass: Any, weighted: Any) -> Any:
    """Returns the distribution's loss, or else the number that `output` needs."""
    real = type(total)
    if job.result == SOFTMAX_GRADIENT:
        return total
    if job.result == SOFTMAX and not job.log:
        return real(1) / total
    if job.result == INPUT_GRADIENT:
        return mass / total
    log_sum = log(total) if job.has_max else real(0)
    if job.result == LOSS:
        return (real(0) if mass == real(0) else mass * log_sum) - weighted
    return log_sum


@inlined
def output(job: Job, x: Any, t: Any, highest: Any, finished: Any, factor: Any) -> Any:
    zero = type(x)(0)
    if job.result == SOFTMAX_GRADIENT:
        return t - exp(x) * finished if job.log else x * (t - finished)
    if job.result == INPUT_GRADIENT:
        gradient = (exp(x - highest) * finished if job.has_max else zero) - t
        return zero if factor == zero else factor * gradient
    log_p = x - highest - finished
    if job.result == SOFTMAX:
        return log_p if job.log else exp(x - highest) * finished
    if job.targets == DIVERGENCE:
        return zero if t == zero else factor * (log(t) + type(x)(1) - log_p)
    return -factor * log_p
