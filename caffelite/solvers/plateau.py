"""SSD's "plateau" policy, whose rate follows from the losses so far."""

import math
from typing import Any, NamedTuple

from ..errors import ModelError


class Plateau(NamedTuple):
    drops: int = 0
    lowest: float = 1e38  # of the smoothed losses; it starts as in the fork
    since: int = 0  # the iteration of the last drop or new lowest loss
    recent: tuple[float, ...] = ()  # the losses that are smoothed, which a resumed run needs too

    def after(self, param: Any, iteration: int, loss: float) -> "Plateau":
        recent = (*self.recent, loss)[-param.average_loss :]
        if (smoothed := sum(recent) / len(recent)) < self.lowest:
            return Plateau(self.drops, smoothed, iteration, recent)
        if self.drops < len(param.plateau_winsize) and iteration >= self.since + param.plateau_winsize[self.drops]:
            return Plateau(self.drops + 1, self.lowest, iteration, recent)
        return self._replace(recent=recent)


def restored_plateau(fields: Any, iteration: int) -> Plateau:
    """From a snapshot. If that has none, the clock starts now."""
    if fields is None:
        return Plateau(since=iteration)
    try:
        drops, lowest, since, recent = fields
        plateau = Plateau(int(drops), float(lowest), int(since), tuple(map(float, recent)))
        if plateau.drops < 0 or math.isnan(plateau.lowest):
            raise ValueError(f"step {drops}, lowest loss {lowest}")
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ModelError(f"its state of the plateau policy is damaged ({error!r})") from None
    return plateau
