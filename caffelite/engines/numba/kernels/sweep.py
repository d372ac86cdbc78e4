"""A kernel that runs other kernels."""

from typing import Any

from .compiler import inlined
from .conv_arguments import Sweep
from .memory import entry, position
from .team import run_units, words_at


@inlined
def run_stages(given: Sweep, unit: int, own: Any) -> None:
    address = 4 * position(own)
    words = words_at(address)
    for at in range(given.word_count):
        words[at] = entry(given.words, at)
    for at in range(given.owned_count):
        words[entry(given.owned, at)] += address
    for at in range(given.place_count):
        words[entry(given.places, at)] += entry(given.changes, unit * given.place_count + at)
    start = 0
    while words[start]:
        run_units(address + 8 * (start + 1), 0, words[start + 2], own)
        start += words[start]
