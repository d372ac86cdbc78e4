"""The frozen descriptions through which layers ask engines for work. Only `Op` is public.

An op holds settings and shapes, never arrays or protobuf messages. Its operands are its layer's bottoms, tops,
parameters and saved values, in the layer's order. Every engine fills the saved values alike, so the engine may
change between a forward pass and its backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from .devices.formats import Array, Extent, Shape
from .errors import DataError


@dataclass(frozen=True)
class Op:
    pass


@dataclass(frozen=True)
class AxisOp(Op):
    """An op that sees its first bottom as (outer, channels, inner)."""

    shape: Shape
    axis: int

    @property
    def extent(self) -> Extent:
        return Extent.around(self.shape, self.axis)


@dataclass(frozen=True)
class Softmax(AxisOp):
    algorithm: Literal["FAST", "ACCURATE", "LOG"]


@dataclass(frozen=True)
class Labels:
    """Targets given as one class index for each distribution."""

    classes: int
    ignored: int | None = None
    smoothing: float = 0.0  # this share of each target is spread evenly over the classes
    class_weights: tuple[float, ...] = ()  # factors on the targets, after smoothing
    noun: str = "label"
    settings: str = ""  # the block of the layer's settings that takes an ignore_label, if any does

    def complaint(self, label: float) -> str:
        text = f"{self.noun} {label:.9g} is not a whole number from 0 to {self.classes - 1}"
        if self.ignored is not None:
            return f"{text} or the ignore_label {self.ignored}"
        if self.settings and float(label).is_integer():
            return f"{text}; if it marks what should not count, add {self.settings} {{ ignore_label: {label:.0f} }}"
        return text


@dataclass(frozen=True)
class SoftmaxLoss(AxisOp):
    """-sum(t * log p) / divisor, for targets t in the second bottom. Saves the divisor, and statistics.

    Those are optional: a pair for each distribution, after a first pair that starts with 0 if the engine left none.
    The "divergence" adds t * log t, and counts only t > 0. A second top takes the probabilities.
    """

    targets: Labels | Literal["dense", "divergence"]
    divisor: float | None  # None: the number of labels that are not ignored, or 1
    from_logits: bool = True  # log p is log_softmax(x); otherwise it is x itself


@dataclass(frozen=True)
class Accuracy(AxisOp):
    labels: Labels
    top_k: int


@dataclass(frozen=True)
class Norm(AxisOp):
    """Batch normalisation. Saves 1 / deviation, and the mean."""

    batch_statistics: bool
    decay: float
    epsilon: float


@dataclass(frozen=True)
class Scale(AxisOp):
    """A learnt factor, and optionally a bias, for each channel."""


@dataclass(frozen=True)
class StoredNorm(AxisOp):
    """Batch normalisation whose parameters are a factor, a bias, and the mean and variance that it uses."""

    epsilon: float


@dataclass(frozen=True)
class PReLU(AxisOp):
    """A learnt negative slope for each channel."""


@dataclass(frozen=True)
class Pointwise(Op):
    """A function whose gradient follows from its output."""

    function: Literal["ReLU", "ReLU6", "TanH", "Sigmoid"]
    slope: float = 0.0


@dataclass(frozen=True)
class Function(Op):
    """A function of one value, whose gradient follows from its input. Its name is its layer's, with these constants:

    Affine, Square, Power: a * x + b, to the power 1, 2 or c. Exp: exp(a * x + b). Log: c * log(a * x + b).
    Clip: from a to b. The ReLUs, ELU, Swish and Threshold have their one setting in a. TanhGELU approximates GELU.
    """

    name: str
    a: float = 0.0
    b: float = 0.0
    c: float = 0.0


@dataclass(frozen=True)
class Composition(Op):
    """One function after another. If it is `gated`, the input multiplies the result."""

    functions: tuple[Function, ...]
    gated: bool = False


@dataclass(frozen=True)
class Epilogue:
    """Layers that a kernel does on the way, in this order. Their channel axis is 1.

    Their parameters and saved values are in the operands' `parts`, under these names. If a backward pass may follow,
    the activation is no PReLU, and after a Conv or Gemm it is all there is.
    """

    norm: Norm | None = None  # uses the batch's statistics only in a Chain
    scale: bool = False
    add: bool = False  # the second bottom
    activation: Pointwise | PReLU | None = None  # ReLU, ReLU6 or PReLU
    fork: bool = False  # there are two tops, which share their data; backward sums their diffs


@dataclass(frozen=True)
class Chain(AxisOp):
    """An Epilogue by itself. Its backward pass may read the first bottom, and the top if there is an activation."""

    epilogue: Epilogue


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes."""

    input: Shape
    output: Shape
    kernel: Shape
    pad: Shape
    stride: Shape
    dilation: Shape


@dataclass(frozen=True)
class Conv(Op):
    """`transposed` is a deconvolution: the bottom is this convolution's output, and the top its input."""

    batch: int
    channels: int
    filters: int
    groups: int
    window: Window
    transposed: bool = False
    biased: bool = False
    epilogue: Epilogue = Epilogue()


@dataclass(frozen=True)
class Gemm(Op):
    rows: int
    inputs: int
    outputs: int
    transposed: bool  # the weights are (inputs, outputs), not (outputs, inputs)
    biased: bool = False
    epilogue: Epilogue = Epilogue()


@dataclass(frozen=True)
class ProjectedLoss(Op):
    """A Gemm and then a SoftmaxLoss on labels, a chunk of rows at a time, so that the logits never exist whole.

    Saves the divisor, and the gradients of the undivided loss for x, the weights and the bias: finding those in
    the backward pass would take a fourth matrix product.
    """

    gemm: Gemm
    labels: Labels
    divisor: float | None

    def chunks(self, most_logits: int) -> list[range]:
        """Chunks are about equal, tall enough for an efficient product, and start at multiples of 8 to stay aligned."""
        count = -(-self.gemm.rows // max(most_logits // self.gemm.outputs // 8 * 8, 64))
        step = max(-(-self.gemm.rows // max(8 * count, 1)) * 8, 64)
        return [range(first, min(first + step, self.gemm.rows)) for first in range(0, self.gemm.rows, step)]


@dataclass(frozen=True)
class Recurrent(Op):
    """An LSTM, or a tanh RNN with its output layer. The bottoms are x, then any markers, static input and first states.

    Saves the gates before their activations, as (steps, streams, gates * width), and the states, the hidden one first,
    as (states, steps + 1, streams, width). With markers it carries the last states, unless they are `exposed`.
    """

    lstm: bool
    steps: int
    streams: int
    inputs: int
    width: int
    static_inputs: int | None
    marked: bool  # without markers, each stream is one sequence that starts from zeros
    exposed: bool
    bias_at: int  # among the parameters. The weights for x are first, the static ones third, and the output's last.
    recurrent_at: int
    clip: float  # a bound on the gates' gradients, which may be infinite


@dataclass(frozen=True)
class Pool(Op):
    """MAX saves each winner's position within its window."""

    method: Literal["MAX", "AVE"]
    planes: Shape  # num and channels
    window: Window


@dataclass(frozen=True)
class MaskedPool(Pool):
    """MAX, with a second top for each winner's position in its plane."""


@dataclass(frozen=True)
class Unpool(Op):
    """Each value goes to the place in its plane that the second bottom names. Of two for one place, the last stays."""

    shape: Shape
    size: Shape  # of the top's planes
    settings: str  # those that set the size

    def complaint(self, place: float) -> str:
        return (
            f"the mask holds {place:.9g}, which is no place in a plane of {self.size[0]} x {self.size[1]}; "
            f"the top must have the size of the Pooling layer's bottom (see {self.settings})"
        )


@dataclass(frozen=True)
class Total(Op):
    """The factor times the sum of a term of each value, over every axis from `axis` on."""

    shape: Shape
    axis: int
    term: Literal["VALUE", "ABSOLUTE", "SQUARE"]
    factor: float


@dataclass(frozen=True)
class Maximum(Op):
    """Of two bottoms, element by element. A tie goes to the second."""


@dataclass(frozen=True)
class Sum(Op):
    coefficients: tuple[float, ...]


@dataclass(frozen=True)
class Product(Op):
    """Of two bottoms, element by element."""


@dataclass(frozen=True)
class Fork(Op):
    """The tops share the bottom's data, and backward sums their diffs."""

    reshapes: bool = False


@dataclass(frozen=True)
class LRN(AxisOp):
    """y = x * (k + alpha / size * sum(x ** 2 over `size` channels)) ** -beta."""

    size: int
    alpha: float
    beta: float
    k: float


class Operand(NamedTuple):
    learnt: bool  # it is among the parameters, or else among the bottoms
    at: int


@dataclass(frozen=True)
class Broadcast(Op):
    """y = activation(x * factor + bias + addend), where x and the addend are bottoms of this shape.

    The factor and the bias span `axes` of its axes, from `axis` on. If it is `gated` the factor passes through a
    sigmoid first. With that or an activation, no backward pass follows.
    """

    shape: Shape
    axis: int
    axes: int
    factor: Operand | None = None
    bias: Operand | None = None
    x: int = 0
    addend: int | None = None
    gated: bool = False
    activation: Pointwise | None = None  # ReLU or ReLU6


@dataclass(frozen=True)
class Standardise(Op):
    """y = scale * u / (sqrt(sum(u ** 2) + epsilon) + margin) over each set of values. Any parameter is the scale.

    If it is `centred`, u is x less its mean, and the sum is a mean too. Otherwise u is x.
    """

    shape: Shape
    over: Literal["item", "plane", "pixel"]
    centred: bool
    divides: bool = True
    epsilon: float = 0.0
    margin: float = 0.0


@dataclass(frozen=True)
class Resample(Op):
    """Each plane is multiplied by a banded matrix down, and by another across."""

    shape: Shape
    size: Shape  # of the top's planes
    terms: Callable[[int], tuple[Array, Array, Array]]  # on axis 0 or 1 of a plane: outputs, their inputs, and weights


class Cut(NamedTuple):
    """Places along one axis. A step of 0 repeats one."""

    size: int
    start: int = 0
    step: int = 1


@dataclass(frozen=True)
class Rearrange(Op):
    """The first bottom is seen in the shape `view`. Each axis is cut, and then they are put in the `order`."""

    shape: Shape
    result: Shape
    view: Shape
    cuts: tuple[Cut, ...]
    order: Shape

    @classmethod
    def sliced(cls, shape: Shape, slices: tuple[slice, ...]) -> "Rearrange":
        """For x[slices]."""
        spans = [range(size)[part] for size, part in zip(shape, slices + (slice(None),) * len(shape))]
        cuts = tuple(Cut(len(span), span.start, span.step) for span in spans)
        return cls(shape, tuple(map(len, spans)), shape, cuts, tuple(range(len(shape))))


@dataclass(frozen=True)
class PointwiseLoss(Op):
    """The sum of a term for each x in the first bottom and its target t in the second, over a divisor.

    SQUARE, ABSOLUTE and SMOOTH are of x - t. SMOOTH may have weights on that, and on the term, as two more bottoms.
    For the hinges and LOG, the second bottom has one of the `labels` for each item.
    """

    term: Literal["SQUARE", "ABSOLUTE", "SMOOTH", "LOGISTIC", "HINGE", "SQUARED_HINGE", "LOG"]
    shape: Shape  # that all the bottoms share, or else flat
    divisor: float | None  # None: the number of targets that are not ignored, or 1
    constant: float = 0.0  # SMOOTH's steepness, or the least x that LOG counts
    ignored: int | None = None
    labels: Labels | None = None
    balanced: int = 0  # of LOGISTIC: in each of so many items, a target of 0 or 1 has the other's share as its weight

    @staticmethod
    def unbalanced(target: float) -> str:
        return (
            f"class_balanced needs targets of 0 and 1, not {target:g}; "
            "pass edge maps of 0 to 255 through a Threshold layer with `threshold: 127.5`"
        )


@dataclass(frozen=True)
class Largest(AxisOp):
    """For each outer and inner index: the positions of the `count` largest values, those values, or one then the other.

    NaN is the largest value, and a tie goes to the last.
    """

    count: int
    positions: bool
    values: bool


@dataclass(frozen=True)
class RegionPool(Op):
    """Pooling over a grid of bins in each ROI of the second bottom. The methods are those of the three layers."""

    method: Literal["MAX", "POSITION_SENSITIVE", "ALIGN"]
    shape: Shape
    result: Shape
    scale: float
    samples: int = 0  # of ALIGN, along a bin's side; 0 is one for each cell

    FARTHEST: ClassVar[int] = 2**31  # the forks keep corners in ints

    def complaint(self, at: int, roi: Array) -> str:
        return (
            f"ROI {at} is ({', '.join(f'{value:g}' for value in roi.tolist())}); it needs the index of one of "
            f"the {self.shape[0]} images, then four finite corners below {self.FARTHEST}"
        )


@dataclass(frozen=True)
class PlaneLRN(Op):
    """y = x * (1 + weight * sum(x ** 2 over a square of side `size`)) ** -beta."""

    shape: Shape
    size: int
    weight: float
    beta: float


@dataclass(frozen=True)
class Join(AxisOp):
    """`shape` is the whole, which is the top of a Concat and the bottom of a Slice."""

    sizes: tuple[int, ...]  # of the parts, along the axis
    slices: bool


@dataclass(frozen=True)
class Constant(Op):
    """The top follows from the present shapes alone."""

    values: Callable[[], Array]


@dataclass(frozen=True)
class ChannelsLast(Op):
    """The top is the bottom, of this shape, with axis 1 moved to the end."""

    shape: Shape


@dataclass(frozen=True)
class Shuffle(AxisOp):
    """The top takes one channel from each of the bottom's groups in turn."""

    groups: int


@dataclass(frozen=True)
class Detection(Op):
    """Decoding and suppression within each class. Its layer is not planned, and calls the kernel for each image.

    From (priors, 4), offsets of (priors, 1 or classes, 4) and scores of (priors, classes) to rows of (label, score,
    box), by label and falling score. A GPU's kernel runs as the layer's prelude instead, and saves a table for each
    image: a row that starts with the count, or -1 if an input is not finite, and then the best `most_kept` rows.
    """

    priors: int
    classes: int
    box_classes: int
    variance_in_target: bool
    code: str  # SSD's code_type
    clips: bool
    background: int
    least_score: float
    threshold: float
    eta: float
    most_tried: int | None  # of each class
    most_kept: int | None


@dataclass(frozen=True)
class BoxLabels:
    """Targets given as rows of (image, class, instance, x1, y1, x2, y2, difficult). A row of image -1 is no box."""

    COLUMNS: ClassVar[int] = 8

    rows: int
    images: int
    classes: int
    background: int

    def bad_image(self, value: float) -> str:
        return f"a box is in image {value:.9g}, which is not a whole number from 0 to {self.images - 1}, or -1 for none"

    def bad_class(self, value: float) -> str:
        if value == self.background:
            return f"a box has class {value:.0f}, which is the background_label_id; give objects other labels"
        hint = "; num_classes counts the background too" * (value == self.classes)
        return f"a box has class {value:.9g}, which is not a whole number from 0 to {self.classes - 1}{hint}"

    def bad_side(self, value: float) -> str:
        return f"a box has a width or height of {value:.6g}; its corners must be finite, in the order x1, y1, x2, y2"

    def boxes(self, values: Array) -> Array:
        """The rows that are boxes, by image. Raises DataError if one is bad."""
        rows = values.reshape(-1, self.COLUMNS)
        rows = rows[rows[:, 0] != -1]
        with np.errstate(all="ignore"):
            images, classes, sides = rows[:, 0], rows[:, 1], rows[:, 5:7] - rows[:, 3:5]
            images_fit, classes_fit = ((v >= 0) & (v == np.floor(v)) for v in (images, classes))
        for found, fit, complaint in (
            (images, images_fit & (images < self.images), self.bad_image),
            (classes, classes_fit & (classes < self.classes) & (classes != self.background), self.bad_class),
            (sides, (sides >= 0) & (sides < np.inf), self.bad_side),
        ):
            if not fit.all():
                raise DataError(complaint(float(found[~fit][0])))
        return rows[np.argsort(images, kind="stable")]


@dataclass(frozen=True)
class MultiBox(Op):
    """SSD's loss where priors are matched, all classes share a location, and the hardest negatives are mined.

    Saves the gradients of the offsets and of the scores, before the loss weight and the divisor, and then the divisor.
    """

    labels: BoxLabels
    priors: int
    classes: int
    object_class: int  # unless negative, what every box counts as
    uses_difficult: bool
    bars_crossing: bool  # priors with a corner outside the image are neither positives nor negatives
    match_overlap: float  # a prior that overlaps a box so much is a positive, even if it is not that box's best
    negative_overlap: float
    negatives_per_positive: float
    code: str  # SSD's code_type
    variance_in_target: bool
    inside_only: bool  # a prior's corner that is outside the image learns nothing
    smooth: bool  # smooth L1, or else L2
    logistic: bool  # or else softmax
    location_weight: float  # 0 leaves that term out, whatever the offsets hold
    scores_count: bool  # or else the confidence term is left out
    divisor: int | None  # None: the positives


@dataclass(frozen=True)
class Dropout(Op):
    """Carries the process's count of masks, and saves it to draw the same mask again. See `randomness.mask_bits`."""

    threshold: int  # a value stays if its 16 random bits reach this
    factor: float  # on the values that stay


@dataclass(frozen=True)
class Attention(Op):
    """softmax(q k' / sqrt(depth)) v for each head. A query that sees no key gives zeros.

    The bottoms are q, k and v, as (batch, steps, heads * depth), and any mask. Saves log(sum(exp(scores))) for each
    query, which is BLIND if it sees no key, and then whatever a Dropout would.
    """

    BLIND: ClassVar[float] = 1e30  # so large that exp(score - BLIND) is 0

    batch: int
    heads: int
    queries: int
    keys: int
    depth: int
    causal: bool  # query i sees the keys up to i
    mask: Shape | None  # four axes that broadcast to the scores; 0 hides a key
    dropout: Dropout | None  # on the probabilities
    packed: bool = False  # q, k and v lie side by side in one bottom

    @property
    def scores(self) -> Shape:
        return self.batch, self.heads, self.queries, self.keys

    def by_head(self, values: Array) -> Array:
        """A view of q, k, v or the top as (batch, heads, steps, depth)."""
        return values.reshape(self.batch, -1, self.heads, self.depth).transpose(0, 2, 1, 3)

    def log_sums(self, xp: Any, scores: Array, shares: Array) -> Array:
        """From the scores, which are -inf where hidden, and their softmax."""
        largest = scores.max(axis=3)
        return xp.where(largest == -np.inf, self.BLIND, largest - xp.log(shares.max(axis=3)))

    def too_long(self, size: int) -> str:
        return (
            f"the sequence is too long for memory: scores of shape {self.scores}, which is (batch, heads, queries, "
            f"keys), need {size / 2**30:,.0f} GiB; use shorter sequences or a smaller batch"
        )


@dataclass(frozen=True)
class RowNorm(Op):
    """Each row over its root mean square, times any gain. One that `centres` the rows first saves 1 / deviation.

    A fusion's tops are y, the rows, and with `fork` the rows as a later layer has them, whose diff backward adds.
    """

    rows: int
    width: int
    epsilon: float
    centres: bool
    add: bool = False  # the rows are the sum of two bottoms
    fork: bool = False
    scale: bool = False  # a gain and any bias are in the operands' part of that name

    @property
    def backward_reads_top(self) -> bool:
        return self.centres and not self.scale


@dataclass(frozen=True)
class Embed(Op):
    """Each index picks a row of the weights, to which any bias is added."""

    indices: Labels
    width: int


@dataclass(frozen=True)
class Positions(Op):
    """PositionalEncoder's factor and waves, on (batch, steps, embed)."""

    shape: Shape


@dataclass(frozen=True)
class Update(Op):
    """A solver's step over all of a net's parameters."""

    rule: str  # a solver's `type`
    l1: bool = False  # the decay follows each weight's sign, not its size
    clips: bool = False
    scaled: bool = False  # the gradients carry the loss scale
    larc: bool = False  # each parameter's rate follows from its norms

    @property
    def histories(self) -> int:
        return 2 if self.rule in ("AdaDelta", "Adam", "AdamW") else 1


class Rates(NamedTuple):
    """What may change from one Update to the next."""

    rate: float
    momentum: float = 0.0
    second_momentum: float = 0.0  # Adam's momentum2, or RMSProp's rms_decay
    delta: float = 0.0
    decay: float = 0.0
    clip: float = -1.0  # the largest norm of all gradients together, unless negative
    share: float = 1.0  # a factor on the gradients, after clipping
    trust: float = -1.0  # unless negative, LARC puts trust * |weights| / |gradient| in the place of lr_mult
    trust_caps: float = 0.0  # if 1, that is a limit on the rate, and not a factor


class Status(NamedTuple):
    """What a training step keeps on its device."""

    halted: float = 0  # a loss was not finite, so the weights are frozen
    scanning: float = 0  # and that was in this very pass
    culprit: float = 0  # the index of the first layer whose top was not finite then
    loss: float = 0
    losses: float = 0  # how many have been recorded
    loss_scale: float = 1
    clean_steps: float = 0  # since the loss scale changed
    factor: float = 1  # on this step's gradients, for clipping and the loss scale
    skips: float = 0  # this step's gradients overflowed
