"""Columns of text for a terminal."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[object]], right_from: int | None = None) -> list[str]:
    """One line a row. The columns from `right_from` on are aligned to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    first_right = len(widths) if right_from is None else right_from
    return [
        "  ".join(
            cell.rjust(width) if at >= first_right else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in cells
    ]
