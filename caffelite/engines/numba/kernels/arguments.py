"""What each kernel is given. Arrays arrive as pointers, and None as a null pointer. This module does not need Numba.

Offsets, steps and lengths count elements. Images are channels-last.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .job import Job

Floats = Any
Offsets = Any  # of int64

LANES = 16  # float32 values in a vector

_Class = TypeVar("_Class")


def _for(kernel: str, fixed: tuple[str, ...] = ()) -> Callable[[_Class], _Class]:
    """Name the function that takes a tuple, and the fields that are constants when it is compiled."""

    def mark(arguments: Any) -> Any:
        arguments.kernel, arguments.fixed = kernel, fixed
        return arguments

    return mark


@_for("team.take_part")
class Board(NamedTuple):
    """Where a team's threads meet."""

    words: Offsets
    seats: int
    give_way: int  # this and the next two are the addresses of C functions
    acquire: int
    release: int
    grace: int  # pauses before a thread takes the others' work
    spins: int  # pauses before it starts to offer its core to other threads
    patience: int  # pauses before a helper goes to sleep


SLEEPERS, BEDS, SEATS, WORDS_APART = 1, 49, 48, 16  # places on a board


class Finish(NamedTuple):
    """What happens to each result before it is stored, in this order. The tables have a value for each channel."""

    factors: Floats = None
    biases: Floats = None  # given whenever the factors are
    addend: Floats = None  # laid out as the output is
    slopes: Floats = None  # for negative values
    lowest: float = -math.inf
    highest: float = math.inf


@_for("channels.affine")
class Affine(NamedTuple):
    """y = finish(x - centres) + others * other_factors, where the tables repeat after `period`."""

    x: Floats
    gap: int  # in x, after each period
    y: Floats
    centres: Floats
    others: Floats
    other_factors: Floats
    finish: Finish
    period: int
    size: int
    unit_size: int


@_for("channels.gate")
class Gate(NamedTuple):
    """The gradient of a ReLU of any kind. It is 0 from `highest` on, which may be NaN for never."""

    signed: Floats
    dy: Floats
    dx: Floats
    slopes: Floats
    highest: float
    period: int
    size: int
    unit_size: int


@_for("channels.squash")
class Squash(NamedTuple):
    """TanH or Sigmoid. With dy, x is the output and y takes the gradient."""

    is_tanh: bool
    x: Floats
    dy: Floats
    y: Floats
    size: int
    unit_size: int


@_for("channels.sums")
class Sums(NamedTuple):
    """Sums over a unit's rows: plain[unit] of b, and products[unit, tap] of b * min(a, highest), less any centres."""

    a: Floats
    a_rows: Offsets
    a_taps: Offsets
    b: Floats
    centres: Floats
    highest: float
    plain: Floats
    products: Floats
    rows: int
    taps: int
    channels: int
    unit_rows: int


@_for("channels.unit_rows")
class UnitRows(NamedTuple):
    """y = x * scales / sqrt(sum(x ** 2 over a row) + epsilon)."""

    x: Floats
    scales: Floats
    y: Floats
    epsilon: float
    channels: int
    rows: int
    unit_rows: int


NORMALISE, SPLIT_GRADIENT, JOIN_GRADIENT = range(3)


@_for("channels.neighbours", fixed=("step",))
class Neighbours(NamedTuple):
    """LRN, or one of the two steps of its gradient, which hand `ratios` from one to the other."""

    step: int
    x: Floats
    y: Floats  # or dx
    dy: Floats
    ratios: Floats
    reach: int
    weight: float
    beta: float
    k: float
    rows: int
    channels: int
    unit_rows: int


@_for("moves.copy_rows")
class Rows(NamedTuple):
    """Each row of y takes `lead` zeros, `length` values and `lead` zeros. It is all zeros if its source is negative."""

    x: Floats
    x_rows: Offsets
    y: Floats
    y_step: int
    lead: int
    length: int
    rows: int
    unit_rows: int


@_for("moves.permute")
class Permutation(NamedTuple):
    """y[row, c] = x[row, sources[c]]."""

    x: Floats
    sources: Offsets
    y: Floats
    channels: int
    rows: int
    unit_rows: int


@_for("moves.transpose")
class Transposition(NamedTuple):
    """From (outer, rows, columns) to (outer, columns, rows). With `terms`, so many such arrays are added to y."""

    x: Floats
    y: Floats
    outer: int
    rows: int
    columns: int
    terms: int
    unit_rows: int
    unit_columns: int


CORNER, CENTER_SIZE, CORNER_SIZE = range(3)
DETECTION = 6  # values in a row: the label, the score and the box


@_for("boxes.detect")
class Boxes(NamedTuple):
    """One image's detections. Each class has a heap and `most_kept` rows, of which it fills `counts`."""

    priors: Floats
    offsets: Floats
    scores: Floats
    heaps: Offsets
    rows: Floats
    counts: Offsets
    prior_count: int
    classes: int
    box_classes: int
    most_tried: int
    most_kept: int
    code: int
    clips: bool
    background: int
    least_score: float
    threshold: float
    eta: float


@_for("multibox.image_loss")
class Matching(NamedTuple):
    """ops.MultiBox. Image i has the rows of `boxes` from starts[i] to starts[i + 1]."""

    offsets: Floats
    scores: Floats
    priors: Floats
    boxes: Floats
    starts: Offsets
    box_overlaps: Floats  # with each box's best free prior
    box_priors: Offsets
    matches: Offsets  # this and the next two are scratch, with a value for each prior of each image
    marks: Offsets
    hardness: Floats
    offset_gradients: Floats
    score_gradients: Floats
    sums: Floats  # in float64, for each image: the loss and the positives
    prior_count: int
    classes: int
    background: int
    object_class: int
    bars_crossing: bool
    match_overlap: float
    negative_overlap: float
    negatives_per_positive: float
    code: int
    variance_in_target: bool
    inside_only: bool
    smooth: bool
    logistic: bool
    location_weight: float
    scores_count: bool


SGD, NESTEROV, ADAGRAD, RMSPROP, ADADELTA, ADAM, ADAMW = range(7)


@_for("update.step")
class Step(NamedTuple):
    """A solver's update of one parameter."""

    rule: int
    l1: bool
    weights: Floats
    diff: Floats
    history: Floats
    second_history: Floats
    rates: Floats  # ops.Rates, in float64
    rate_factor: float
    decay_factor: float
    size: int
    unit_size: int


class Streams(NamedTuple):
    """The rows that a recurrent cell works on. engines/recurrent.py describes the arrays."""

    rows: int
    width: int
    unit_rows: int


@_for("recurrent.feed")
class CellFeed(NamedTuple):
    streams: Streams
    state: Floats
    marks: Floats
    fed: Floats


@_for("recurrent.advance", fixed=("lstm",))
class CellAdvance(NamedTuple):
    streams: Streams
    lstm: bool
    gates: Floats
    bias: Floats
    y: Floats
    static: Floats
    marks: Floats
    next_marks: Floats
    cell_before: Floats
    cell: Floats
    hidden: Floats
    fed: Floats


@_for("recurrent.retreat", fixed=("lstm",))
class CellRetreat(NamedTuple):
    streams: Streams
    lstm: bool
    clip: float
    saved: Floats
    dy: Floats
    of_gates: Floats
    of_fed: Floats
    marks: Floats
    next_marks: Floats
    cell_before: Floats
    cell: Floats
    of_cell: Floats


@_for("reduction.by_rows", fixed=("job", "special"))
class Distributions(NamedTuple):
    """A job of the softmax family. Each unit takes an equal share of the `size` distributions."""

    job: Job
    special: bool  # long rows, or staged planes
    first: Floats
    second: Floats  # dy, dense targets or labels
    output: Floats
    class_weights: Floats
    ignored: float
    smoothing: float
    channels: int
    inner: int
    width: int  # of a tile of columns, or of the rows that a slab is walked in
    streams: bool
    factor: float  # on a loss's gradients
    size: int
    units: int
    scratch: Floats
    scratch_size: int  # of one unit
    reports: Floats


@_for("reduction.by_columns", fixed=("turns", "tall"))
class Columns(NamedTuple):
    turns: bool  # short rows into columns
    tall: bool  # a tile of planes does not stay in the cache between its passes
    given: Distributions


@_for("reduction.by_slabs")
class Slabs(NamedTuple):
    given: Distributions


REPORT = 16  # float64 values for each unit, of which four are used: more keeps the threads off each other's lines
