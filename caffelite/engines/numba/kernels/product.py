"""Matrix products. The left operand is read through two tables of offsets, so a convolution needs no unfolding."""

from .arguments import LANES, Finish
from .compiler import inlined
from .conv_arguments import Dots, Pack, Product
from .geometry import next_tiles, tiles
from .memory import entry, fetch, load, present, skip, store
from .registers import UNROLLED, multiply_column
from .vectors import full, multiply_add, sum_of_lanes

_HEIGHTS, _WIDTHS = zip(*tiles())
_DOTS_BLOCK = 4096  # adding in two levels keeps a long sum accurate


@inlined
def _next_block(given: Product, group: int, end_row: int, end_column: int) -> int:
    """Where in b the next unit starts, which this thread will most likely take."""
    if end_column < given.columns:
        return end_column // LANES * given.b_panel
    return given.b_group if end_row == given.rows and group + 1 < given.groups else 0


@inlined
def multiply(given: Product, unit: int) -> None:
    """A block of b serves all of a unit's rows. Meanwhile the next block, often from main memory, is prefetched."""
    unit, column_unit = divmod(unit, (given.columns - 1) // given.unit_columns + 1)
    unit, row_unit = divmod(unit, (given.rows - 1) // given.unit_rows + 1)
    span, group = divmod(unit, given.groups)
    first_row, first_column, k = row_unit * given.unit_rows, column_unit * given.unit_columns, span * given.span
    rows, finish, adds = min(given.unit_rows, given.rows - first_row), given.finish, given.adds
    end_column, end = min(first_column + given.unit_columns, given.columns), min(k + given.span, given.depth)
    a, b = skip(given.a, group * given.a_group), skip(given.b, group * given.b_group)
    afterwards = _next_block(given, group, first_row + rows, end_column) + k * given.b_step
    coming, share = skip(given.coming, group * given.coming_group), 2 if given.paired else 1
    while k < end:
        depth, n, m = min(given.block, end - k), first_column, 0
        while n < end_column:
            shape, count = next_tiles(rows, end_column - n, len(_WIDTHS))
            width, height = _WIDTHS[shape], _HEIGHTS[shape]
            ahead = (n + width) // LANES * given.b_panel + k * given.b_step
            if n + width >= end_column:
                ahead = first_column // LANES * given.b_panel + (k + depth) * given.b_step
                ahead = ahead if k + depth < end else afterwards
            # The tiles share out the prefetching.
            pace = UNROLLED * LANES * height // rows + 1 if given.is_packed else given.b_step
            if m or not count:
                shape, count, ahead = shape - 1, rows - m, ahead + m // height * (depth // UNROLLED) * pace
            row, height = first_row + m, _HEIGHTS[shape]
            if present(given.coming):
                values, their_pace = coming, given.coming_pace * height * width // (LANES * LANES)
                coming = skip(coming, (count + height - 1) // height * (depth // UNROLLED) * their_pace // 4)
            else:  # the rows after the first tile's, on the guess that they lie end to end
                values = skip(a, entry(given.a_rows, row + min(height, count - 1)) + entry(given.a_depths, k))
                their_pace = 4 * UNROLLED * share * height if n == first_column else 0
            at = span * given.y_span + group * given.y_group + n // share
            columns, channel = min(end_column - n, width) // share, (group * given.columns + n) // share
            addend = skip(finish.addend, at if present(finish.addend) else 0)
            multiply_column(
                given.is_packed,
                given.paired,
                shape,
                (a, skip(given.a_rows, row), count, skip(given.a_depths, k), depth),
                (skip(b, n // LANES * given.b_panel + k * given.b_step), 4 * given.b_step, given.b_panel),
                (skip(given.y, at), skip(given.y_rows, row), columns, channel, adds, k + depth == end),
                (skip(b, ahead), 4 * pace, values, their_pace, given.is_far),
                Finish(finish.factors, finish.biases, addend, finish.slopes, finish.lowest, finish.highest),
            )
            n, m = (n, m + count) if m + count < rows else (n + width, 0)
        k, adds = k + depth, True


@inlined
def pack(given: Pack, unit: int) -> None:
    """A unit is part of a panel. Columns past the last keep whatever they held."""
    panels = (given.columns - 1) // LANES + 1
    unit, panel = divmod(unit, panels)
    group, part = divmod(unit, (given.depth - 1) // given.unit_depth + 1)
    x, y = skip(given.x, group * given.x_group), skip(given.y, (group * panels + panel) * given.depth * LANES)
    across, count = skip(given.across, panel * LANES), min(LANES, given.columns - panel * LANES)
    for k in range(part * given.unit_depth, min((part + 1) * given.unit_depth, given.depth)):
        source = skip(x, entry(given.depths, k))
        if given.contiguous:
            store(y, k * LANES, count, fetch(source, entry(across, 0)))
        else:
            for lane in range(count):
                y[k * LANES + lane] = source[entry(across, lane)]


@inlined
def dots(given: Dots, unit: int) -> None:
    """Four rows of weights stream in side by side. The last four may repeat one."""
    depth, end = given.depth, min((unit + 1) * given.unit_columns, given.columns)
    for n in range(unit * given.unit_columns, end, 4):
        columns = n, min(n + 1, end - 1), min(n + 2, end - 1), min(n + 3, end - 1)
        for m in range(given.rows):
            y = skip(given.y, m * given.columns)
            for block in range(0, depth, _DOTS_BLOCK):
                a = b = c = d = full(y, 0)
                for k in range(block, min(block + _DOTS_BLOCK, depth), LANES):
                    x, weights, count = load(given.x, m * depth + k, depth - k, 0), skip(given.weights, k), depth - k
                    a = multiply_add(x, load(weights, columns[0] * depth, count, 0), a)
                    b = multiply_add(x, load(weights, columns[1] * depth, count, 0), b)
                    c = multiply_add(x, load(weights, columns[2] * depth, count, 0), c)
                    d = multiply_add(x, load(weights, columns[3] * depth, count, 0), d)
                totals = sum_of_lanes(a), sum_of_lanes(b), sum_of_lanes(c), sum_of_lanes(d)
                for j in range(min(4, end - n)):
                    y[n + j] = y[n + j] + totals[j] if block else totals[j]
