"""Views, on the other device, of a tensor whose memory another library writes without telling."""

from collections.abc import Callable

from .formats import Array


class Guest:
    """A copy of the values. Only those that the user changes go back, so both sides' writes survive."""

    def __init__(self, values: Array) -> None:
        self.values, self._before = values.copy(), values.copy()

    def hand_back(self, write: Callable[[Array, Array], None]) -> None:
        """Call `write` with a mask and the values, if any have changed."""
        bits = f"u{self.values.itemsize}"  # NaN is equal to itself there
        if (changed := self.values.view(bits) != self._before.view(bits)).any():
            write(changed, self.values)
            self._before[...] = self.values
