"""Columns of text for a terminal."""

from collections.abc import Sequence

WIDTH = 80


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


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


def named_rows(names: Sequence[tuple[str, str]], rests: Sequence[str]) -> list[str]:
    """Each row starts with a name and a type, which share a column. A name that does not fit gets its own line."""
    pairs = [(printable(name), printable(kind)) for name, kind in names]
    room = min(max(len(name) + 1 + len(kind) for name, kind in pairs) + 1, WIDTH - max(map(len, rests)) - 1)
    lines = []
    for (name, kind), rest in zip(pairs, rests):
        above = ""
        if name and len(name) + 1 + len(kind) > room:
            above, name = f"{name}\n", ""
        lines.append(f"{above}{name}{kind:>{max(room - len(name), 0)}} {rest}".rstrip())
    return lines
