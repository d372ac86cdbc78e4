"""Going on without an engine that proves unusable only after it was chosen."""

from collections.abc import Callable
from typing import TypeVar

from ..errors import EngineError

Result = TypeVar("Result")


class EngineLost(EngineError):
    """Raised before the engine has written anything. From now on its `why_absent` gives the reason."""


def again_if_lost(choose_and_bind: Callable[[], Result]) -> Result:
    try:
        return choose_and_bind()
    except EngineLost:
        return choose_and_bind()
