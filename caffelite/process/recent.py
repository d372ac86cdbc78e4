"""A cache that forgets what was used longest ago."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Recent(Generic[Item]):
    """It holds `most` items, or items that weigh so much together. The newest always stays."""

    def __init__(self, most: float, weigh: Callable[[Item], float] = lambda _: 1) -> None:
        self.most, self._weigh = most, weigh
        self._items: OrderedDict[Hashable, Item] = OrderedDict()
        self._weight = 0.0

    def get(self, key: Hashable, make: Callable[[], Item]) -> Item:
        if key in self._items:
            self._items.move_to_end(key)
            return self._items[key]
        item = self._items[key] = make()
        self._weight += self._weigh(item)
        while self._weight > self.most and len(self._items) > 1:
            self._weight -= self._weigh(self._items.popitem(last=False)[1])
        return item

    def find(self, key: Hashable) -> Item | None:
        return self._items.get(key)

    def keep_only(self, wanted: Callable[[Item], bool]) -> None:
        self._items = OrderedDict(pair for pair in self._items.items() if wanted(pair[1]))
        self._weight = sum(map(self._weigh, self._items.values()))

    def clear(self) -> None:
        self._items, self._weight = OrderedDict(), 0.0
