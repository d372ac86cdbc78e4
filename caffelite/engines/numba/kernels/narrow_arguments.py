"""What the bfloat16 kernels are given. Arrays of uint16 hold bfloat16. This module does not need Numba."""

from typing import Any, NamedTuple

from .arguments import Finish, Floats, Offsets

Values = Any  # float32 or bfloat16

AMX, DOT_PRODUCTS, STAND_IN = range(3)  # ways to multiply. The last needs no special instruction, and is for tests.
SIDE = 32  # of a block of results, which is four of AMX's tiles. Also the bfloat16 values in a vector.
PIECE = 4  # entries in a table: the rows down, the values across, the length, and the place in the unfolded row


class Slide(NamedTuple):
    """A window along one axis."""

    input: int
    output: int
    kernel: int
    pad: int
    stride: int
    padded: int  # with one padding between each line, or image, and the next


class NarrowProduct(NamedTuple):
    """A convolution. A row of the left operand is put together from `pieces` of the image, a chunk of it at a time.

    If it `slides`, a unit copies its part of the padded images instead, where each tap is a fixed distance on. Then
    rows count padded pixels, and `pieces` has that distance for each vector of the depth.
    """

    way: int
    slides: bool
    x: Values
    batch: int
    down: Slide
    across: Slide
    channels: int
    pieces: Offsets
    chunk_starts: Offsets  # among the pieces
    chunk: int
    pitch: int  # of the rows in scratch memory
    reach: int  # how many more of those there are than a unit has results
    depth: int  # padded to whole vectors
    weights: Values
    y: Values
    y_pixel: int
    rows: int
    columns: int  # of a group
    groups: int
    unit_rows: int
    unit_columns: int
    finish: Finish

    kernel, fixed = "narrow.multiply", ("way", "slides")  # type: ignore[misc]


class NarrowPlanes(NamedTuple):
    """From a few planes of float32 to channels-last. A unit is part of an image."""

    way: int
    channels: int
    x: Floats
    y: Values
    area: int
    unit_area: int

    kernel, fixed = "narrow.weave", ("way", "channels")  # type: ignore[misc]


class NarrowPack(NamedTuple):
    """To (groups, panels, depth / SIDE, 2, 16 pairs along the depth, 16 columns, 2), as AMX reads a right operand."""

    way: int
    x: Floats
    depths: Offsets
    column_step: int
    y: Values
    depth: int
    columns: int

    kernel, fixed = "narrow.pack", ("way",)  # type: ignore[misc]


class NarrowPool(NamedTuple):
    """A unit is a row of results."""

    way: int
    x: Values
    down: Slide
    across: Slide
    channels: int
    y: Values
    y_pixel: int

    kernel, fixed = "narrow.largest", ("way",)  # type: ignore[misc]
