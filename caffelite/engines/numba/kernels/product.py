"""Matrix products. The left operand is read through two tables of offsets, so a convolution needs no unfolding."""

from .arguments import LANES, Dots, Pack, Product
from .compiler import inlined
from .finish import bounded, finished
from .memory import entry, fetch, load, on_stack, prefetch, present, skip, store
from .registers import COLUMNS, ROWS, UNROLLED, multiply_tile
from .vectors import full, multiply_add, sum_of_lanes

_TILE = ROWS * COLUMNS
_DOTS_BLOCK = 4096  # adding in two levels keeps a long sum accurate


@inlined
def multiply(given: Product, unit: int) -> None:
    """A block of b serves all of a unit's rows. Meanwhile the next block, often from main memory, is prefetched."""
    unit, column_unit = divmod(unit, (given.columns - 1) // given.unit_columns + 1)
    unit, row_unit = divmod(unit, (given.rows - 1) // given.unit_rows + 1)
    span, group = divmod(unit, given.groups)
    first_row, first_column, k = row_unit * given.unit_rows, column_unit * given.unit_columns, span * given.span
    end_row = min(first_row + given.unit_rows, given.rows)
    end_column, end = min(first_column + given.unit_columns, given.columns), min(k + given.span, given.depth)
    a, b = skip(given.a, group * given.a_group), skip(given.b, group * given.b_group)
    y_start, tile, adds = span * given.y_span + group * given.y_group, on_stack(_TILE), given.adds
    # The tiles share out the prefetching: runs of a packed block, or else every so many rows.
    is_packed, pace = given.b_step == COLUMNS, 4 * UNROLLED * given.b_step
    pace = pace // ((end_row - first_row - 1) // ROWS + 1) + 1 if is_packed else pace
    while k < end:
        depth = min(given.block, end - k)
        is_last = k + depth == end
        is_plain = is_last and not (adds or present(given.finish.addend) or present(given.finish.slopes))
        for n in range(first_column, end_column, COLUMNS):
            panel = n // COLUMNS * given.b_panel
            ahead = panel + given.b_panel + (0 if is_last and n + COLUMNS >= end_column else k * given.b_step)
            if n + COLUMNS >= end_column and not is_last:
                ahead = first_column // COLUMNS * given.b_panel + (k + depth) * given.b_step
            for m in range(first_row, end_row, ROWS):
                for i in range(min(ROWS, end_row - m)):
                    prefetch(given.y, y_start + entry(given.y_rows, m + i) + n)
                multiply_tile(
                    tile,
                    end_column - n,
                    (a, skip(given.a_rows, m), end_row - m, skip(given.a_depths, k), depth),
                    (skip(b, panel + k * given.b_step), given.b_step),
                    (skip(b, ahead), pace),
                )
                ahead += pace * depth // (4 * UNROLLED) if is_packed else given.b_step
                if is_plain and m + ROWS <= end_row and n + COLUMNS <= end_column:
                    channel = group * given.columns + n
                    factors, biases = skip(given.finish.factors, channel), skip(given.finish.biases, channel)
                    for i in range(ROWS):
                        for j in range(0, COLUMNS, LANES):
                            x = fetch(tile, i * COLUMNS + j)
                            if present(given.finish.factors):
                                x = multiply_add(x, fetch(factors, j), fetch(biases, j))
                            store(
                                given.y, y_start + entry(given.y_rows, m + i) + n + j, LANES, bounded(given.finish, x)
                            )
                    continue
                for j in range(0, min(COLUMNS, end_column - n), LANES):
                    for i in range(min(ROWS, end_row - m)):
                        x, at = fetch(tile, i * COLUMNS + j), y_start + entry(given.y_rows, m + i) + n + j
                        if adds:
                            x = x + fetch(given.y, at)
                        if is_last:
                            x = finished(given.finish, x, group * given.columns + n + j, at)
                        store(given.y, at, end_column - n - j, x)
        k, adds = k + depth, True


@inlined
def pack(given: Pack, unit: int) -> None:
    """A unit is part of a panel. Columns past the last keep whatever they held."""
    panels = (given.columns - 1) // given.width + 1
    unit, panel = divmod(unit, panels)
    group, part = divmod(unit, (given.depth - 1) // given.unit_depth + 1)
    x, y = skip(given.x, group * given.x_group), skip(given.y, (group * panels + panel) * given.depth * given.width)
    across, count = skip(given.across, panel * given.width), min(given.width, given.columns - panel * given.width)
    for k in range(part * given.unit_depth, min((part + 1) * given.unit_depth, given.depth)):
        source, target = skip(x, entry(given.depths, k)), skip(y, k * given.width)
        for j in range(0, count, LANES):
            if given.contiguous:
                store(target, j, count - j, fetch(source, entry(across, j)))
            else:
                for lane in range(j, min(j + LANES, count)):
                    target[lane] = source[entry(across, lane)]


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
                    for column in columns:
                        prefetch(weights, column * depth + 256)
                    a = multiply_add(x, load(weights, columns[0] * depth, count, 0), a)
                    b = multiply_add(x, load(weights, columns[1] * depth, count, 0), b)
                    c = multiply_add(x, load(weights, columns[2] * depth, count, 0), c)
                    d = multiply_add(x, load(weights, columns[3] * depth, count, 0), d)
                totals = sum_of_lanes(a), sum_of_lanes(b), sum_of_lanes(c), sum_of_lanes(d)
                for j in range(min(4, end - n)):
                    y[n + j] = y[n + j] + totals[j] if block else totals[j]
