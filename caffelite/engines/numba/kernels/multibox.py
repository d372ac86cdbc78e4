"""SSD's matching, mining and loss. A unit is one image."""

from typing import Any

import numpy as np

from .arguments import CENTER_SIZE, CORNER_SIZE, LANES, Matching
from .boxes import overlap, sink
from .compiler import inlined
from .maths import exp, log
from .memory import load, skip, store
from .vectors import full, max_of_lanes, maximum, sum_of_lanes

_COLUMNS, _CLASS, _CORNERS = 8, 1, 3  # in a row of the labels
_NEGATIVE, _NEITHER = -1, -2  # in place of the box that a prior matches
_LEAST_OVERLAP = np.float32(1e-6)


@inlined
def _is_outside(corner: Any) -> Any:
    return corner < 0 or corner > 1


@inlined
def _log(like: Any, value: Any) -> Any:
    return max_of_lanes(log(full(like, value)))


@inlined
def _match_priors(given: Matching, first: int, end: int, matches: Any, taken: Any) -> None:
    for at in range(given.prior_count):
        prior, barred = skip(given.priors, 4 * at), False
        for corner in range(4 if given.bars_crossing else 0):
            barred |= _is_outside(prior[corner])
        best, best_box = np.float32(0), -1
        for box in range(first, first if barred else end):
            shared = overlap(prior, skip(given.boxes, box * _COLUMNS + _CORNERS))
            if shared > best and shared > _LEAST_OVERLAP:
                best, best_box = shared, box
        taken[at] = barred
        if best_box >= 0 and best >= np.float32(given.match_overlap):
            matches[at] = best_box
        else:
            matches[at] = _NEGATIVE if not barred and best < np.float32(given.negative_overlap) else _NEITHER


@inlined
def _match_boxes(given: Matching, first: int, end: int, matches: Any, taken: Any) -> None:
    """The best free pair, again and again. A box looks for another prior only once it leads and its own is gone."""
    overlaps, priors = given.box_overlaps, given.box_priors
    for box in range(first, end):
        overlaps[box], priors[box] = np.inf, -1
    while first < end:
        lead = first
        for box in range(first + 1, end):
            if overlaps[box] > overlaps[lead] or (overlaps[box] == overlaps[lead] and priors[box] < priors[lead]):
                lead = box
        if overlaps[lead] <= _LEAST_OVERLAP:
            break
        overlaps[lead] = 0
        if priors[lead] >= 0 and not taken[priors[lead]]:
            matches[priors[lead]], taken[priors[lead]] = lead, 1
            continue
        for at in range(given.prior_count):
            shared = overlap(skip(given.priors, 4 * at), skip(given.boxes, lead * _COLUMNS + _CORNERS))
            if shared > overlaps[lead] and not taken[at]:
                overlaps[lead], priors[lead] = shared, at


@inlined
def _location(given: Matching, at: int, box: Any, offsets: Any, gradients: Any) -> float:
    prior, variances, total = skip(given.priors, 4 * at), skip(given.priors, 4 * (given.prior_count + at)), 0.0
    for k in range(4):
        if given.inside_only and _is_outside(prior[k]):
            continue
        low, high = k % 2, k % 2 + 2
        size, target = prior[high] - prior[low], box[k] - prior[k]
        if given.code == CORNER_SIZE:
            target /= size
        elif given.code == CENTER_SIZE and k < 2:
            target = ((box[low] + box[high]) - (prior[low] + prior[high])) * np.float32(0.5) / size
        elif given.code == CENTER_SIZE:
            target = _log(box, (box[high] - box[low]) / size)
        slope = np.float32(1) / variances[k] if given.variance_in_target else np.float32(1)
        miss = offsets[k] * slope - target / variances[k]
        if given.smooth and abs(miss) >= 1:
            total += abs(miss) - 0.5
            gradients[k] = given.location_weight * (slope if miss > 0 else -slope)
        else:
            total += 0.5 * miss * miss
            gradients[k] = given.location_weight * slope * miss
    return total


@inlined
def _confidence(given: Matching, scores: Any, label: int, gradients: Any, counts: bool) -> float:
    """The loss of one prior, whose gradients are written if it counts. A label that is no class makes none hot."""
    classes, sums, is_hot = given.classes, full(scores, 0), 0 <= label < given.classes
    if given.logistic:
        for at in range(0, classes, LANES):
            x = load(scores, at, classes - at, -np.inf)
            flipped = full(scores, 0) - x
            sums = sums + maximum(full(scores, 0), x) + log(exp(full(scores, 0) - maximum(flipped, x)) + 1)
            if counts:
                store(gradients, at, classes - at, full(scores, 1) / (exp(flipped) + 1))
        loss = sum_of_lanes(sums) - (scores[label] if is_hot else np.float32(0))
    else:
        highest = full(scores, -np.inf)
        for at in range(0, classes, LANES):
            highest = maximum(highest, load(scores, at, classes - at, -np.inf))
        peak = max_of_lanes(highest)
        for at in range(0, classes, LANES):
            sums = sums + exp(load(scores, at, classes - at, -np.inf) - peak)
        total = sum_of_lanes(sums)
        for at in range(0, classes if counts else 0, LANES):
            store(gradients, at, classes - at, exp(load(scores, at, classes - at, -np.inf) - peak) / total)
        loss = _log(scores, total) + (peak - scores[label])
    if counts and is_hot:
        gradients[label] -= 1
    return loss


@inlined
def image_loss(given: Matching, image: int) -> None:
    """The gradients arrive as zeros."""
    count, classes, start = given.prior_count, given.classes, image * given.prior_count
    matches, marks, hardness = skip(given.matches, start), skip(given.marks, start), skip(given.hardness, start)
    scores, gradients = skip(given.scores, start * classes), skip(given.score_gradients, start * classes)
    _match_priors(given, given.starts[image], given.starts[image + 1], matches, marks)
    _match_boxes(given, given.starts[image], given.starts[image + 1], matches, marks)

    total, positives = 0.0, 0
    for at in range(count):
        if matches[at] >= 0:
            positives += 1
            row = skip(given.boxes, matches[at] * _COLUMNS)
            if given.location_weight:
                own = skip(given.offsets, 4 * (start + at)), skip(given.offset_gradients, 4 * (start + at))
                total += given.location_weight * _location(given, at, skip(row, _CORNERS), own[0], own[1])
            if given.scores_count:
                label = given.object_class if given.object_class >= 0 else np.int64(row[_CLASS])
                total += _confidence(given, skip(scores, at * classes), label, skip(gradients, at * classes), True)

    heap, candidates = marks, np.int64(0)
    for at in range(count if positives and given.scores_count else 0):
        if matches[at] == _NEGATIVE:
            loss = _confidence(given, skip(scores, at * classes), given.background, gradients, False)
            hardness[at], heap[candidates] = loss if loss == loss else np.inf, at
            candidates += 1
    for at in range(candidates // 2 - 1, -1, -1):
        sink(heap, candidates, at, hardness, np.int64(1))
    wanted = np.float32(positives) * np.float32(given.negatives_per_positive)
    for _ in range(candidates if wanted >= candidates else np.int64(wanted)):
        at = heap[0]
        total += _confidence(given, skip(scores, at * classes), given.background, skip(gradients, at * classes), True)
        candidates -= 1
        heap[0] = heap[candidates]
        sink(heap, candidates, np.int64(0), hardness, np.int64(1))
    given.sums[2 * image], given.sums[2 * image + 1] = total, positives
