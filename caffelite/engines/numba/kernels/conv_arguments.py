"""What the kernels for products, windows and sweeps are given, as in arguments.py. This module does not need Numba."""

import math
from typing import NamedTuple

from .arguments import Finish, Floats, Offsets


class Product(NamedTuple):
    """y[y_rows[m] + n] = sum over k of a[a_rows[m] + a_depths[k]] * b[k, n], for each group and each span of k."""

    a: Floats
    a_rows: Offsets
    a_depths: Offsets
    a_group: int
    b: Floats
    b_step: int  # from one k to the next
    b_panel: int  # from one vector of columns to the next
    b_group: int
    y: Floats
    y_rows: Offsets
    y_group: int
    y_span: int
    rows: int
    depth: int
    columns: int
    groups: int
    span: int  # each so many values of k give a result of their own
    block: int  # so many are summed in registers
    unit_rows: int
    unit_columns: int
    adds: bool
    finish: Finish
    is_packed: bool = False  # b_step is LANES
    paired: bool = False  # each k is two neighbours in a, and each two columns of b give one of y
    is_far: bool = True  # y, or its addend, is not in the cache
    coming: Floats = None  # what the thread will read afterwards, if a is in its cache
    coming_group: int = 0
    coming_pace: int = 0  # bytes of that to prefetch during 4 * LANES multiplications of a vector

    kernel, fixed = "product.multiply", ("is_packed", "paired")  # type: ignore[misc]


class Pack(NamedTuple):
    """y[group, panel, k, j] = x[group * x_group + depths[k] + across[panel * LANES + j]]."""

    x: Floats
    depths: Offsets
    across: Offsets
    x_group: int
    y: Floats
    depth: int
    columns: int
    unit_depth: int
    contiguous: bool  # `across` counts up in ones

    kernel, fixed = "product.pack", ()  # type: ignore[misc]


class Dots(NamedTuple):
    """y = x @ weights.T, for so few rows that packing the weights would not pay."""

    x: Floats
    weights: Floats
    y: Floats
    rows: int
    depth: int
    columns: int
    unit_columns: int

    kernel, fixed = "product.dots", ()  # type: ignore[misc]


class Taps(NamedTuple):
    """Along one axis, result i draws on the entries from starts[i] to starts[i + 1] of the other tables."""

    starts: Offsets
    sources: Offsets
    numbers: Offsets  # the place in the kernel, or in the weights
    shares: Floats
    results: int


SHARED, WEIGHTED, LARGEST, LARGEST_AND_WINNER, WON = range(5)


class Windows(NamedTuple):
    """Each pixel of y from some pixels of x, channel by channel. `way` says how they are combined."""

    way: int
    x: Floats
    x_image: int
    x_group: int
    y: Floats
    extra: Floats  # the weights, or the winners
    down: Taps
    across: Taps
    groups: int
    channels: int  # of a group
    first_row: int  # of all images
    end_row: int
    unit_rows: int
    unit_channels: int
    finish: Finish

    kernel, fixed = "windows.combine", ("way",)  # type: ignore[misc]


class Strips(NamedTuple):
    """A convolution whose groups have `depth` channels and filters, a power of two that fits a vector.

    The weights are (vectors, kernel height, r, kernel width, lanes). Those at r are for the channel in lane ^ r.
    With a depth of 0 there are none, and each result is the largest in its window.
    """

    kernel_height: int
    kernel_width: int
    stride_down: int
    stride_across: int
    depth: int
    top: int  # padding
    left: int
    x: Floats
    height: int
    width: int
    x_pixel: int
    weights: Floats
    y: Floats
    y_height: int
    y_width: int
    y_pixel: int
    channels: int
    first_row: int  # of all images
    end_row: int
    unit_rows: int
    unit_channels: int
    finish: Finish
    is_far: bool  # x and y are not in the cache, and units are whole rows

    kernel, fixed = "strips.slide", ("kernel_width", "stride_across", "depth")  # type: ignore[misc]


class Sweep(NamedTuple):
    """Each unit runs several calls, whole. It works on a copy of their words, in its thread's own memory."""

    words: Offsets  # of each call: their number, the kernel, its units and its arguments. Then 0.
    word_count: int
    owned: Offsets  # the places of the words that are offsets into that memory
    owned_count: int
    places: Offsets  # of the words that differ from unit to unit
    place_count: int
    changes: Offsets  # (units, places), to be added

    kernel, fixed = "sweep.run_stages", ()  # type: ignore[misc]


TILE_INPUTS, TILE_OUTPUTS = 6, 4  # along each axis, in Winograd's F(4 x 4, 3 x 3)
NEAR, FAR = math.sqrt(0.5), math.sqrt(2)  # it samples at 0, these and their negatives, and infinity


class Tiles(NamedTuple):
    """Winograd's transform from images to (points, tiles, channels), or the one `back`."""

    back: bool
    tile_height: int  # of the results: TILE_OUTPUTS or half of that
    images: Floats
    height: int
    width: int
    pixel: int
    channels: int
    top: int  # padding
    left: int
    tiles: Floats
    tile_step: int
    point_step: int
    down: int  # tiles in an image
    across: int
    first: int
    size: int
    unit_tiles: int
    finish: Finish

    kernel, fixed = "tiles.transform", ("back",)  # type: ignore[misc]
