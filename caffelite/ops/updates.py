"""A solver's step."""

from dataclasses import dataclass
from typing import NamedTuple

from .base import Op


@dataclass(frozen=True)
class Update(Op):
    """A solver's step over all of a net's parameters."""

    rule: str  # a solver's `type`
    l1: bool = False  # the decay follows each weight's sign, not its size
    clips: bool = False
    scaled: bool = False  # the gradients carry the loss scale
    larc: bool = False  # each parameter's rate follows from its norms

    @property
    def histories(self) -> int:
        return 2 if self.rule in ("AdaDelta", "Adam", "AdamW") else 1


class Rates(NamedTuple):
    """What may change from one Update to the next."""

    rate: float
    momentum: float = 0.0
    second_momentum: float = 0.0  # Adam's momentum2, or RMSProp's rms_decay
    delta: float = 0.0
    decay: float = 0.0
    clip: float = -1.0  # the largest norm of all gradients together, unless negative
    share: float = 1.0  # a factor on the gradients, after clipping
    trust: float = -1.0  # unless negative, LARC puts trust * |weights| / |gradient| in the place of lr_mult
    trust_caps: float = 0.0  # if 1, that is a limit on the rate, and not a factor


class Status(NamedTuple):
    """What a training step keeps on its device."""

    halted: float = 0  # a loss was not finite, so the weights are frozen
    scanning: float = 0  # and that was in this very pass
    culprit: float = 0  # the index of the first layer whose top was not finite then
    loss: float = 0
    losses: float = 0  # how many have been recorded
    loss_scale: float = 1
    clean_steps: float = 0  # since the loss scale changed
    factor: float = 1  # on this step's gradients, for clipping and the loss scale
    skips: float = 0  # this step's gradients overflowed
