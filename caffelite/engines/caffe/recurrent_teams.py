"""All the steps of a recurrent layer in one launch, by teams of blocks that keep its weights in their registers."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.formats import Array, Element
from ...devices.launch import Function, Launch, blocks_for, by_value, power_of_two, template
from ..kernel import Operands, Setting

_WARPS, _LANES, _PACK_BYTES, _LINE_BYTES, _SHARED_BYTES = 8, 32, 16, 128, 48 << 10
_MOST_WEIGHT_PACKS = {False: 32, True: 36}  # of a thread; more if its block waits for no mail and has few streams
_MOST_ITEMS, _MOST_STREAMS = 512, 32  # of a block, whose sums must fit its shared memory
_MOST_PACKS = {False: 4, True: 16}  # that a thread waits for at once for one stream, without and with tensor cores
_MOST_PLAIN_STREAMS = {True: 2, False: 16}  # with more, TF32 is quicker: in our kernel if that fits, or else in cuBLAS
_MOST_MAIL = 40 << 10  # bytes of a team's states; past it, a launch for each step is quicker on tensor cores


class Teams(NamedTuple):
    """How a layer's units and streams are shared out."""

    op: ops.Recurrent
    element: Element
    tensor_cores: bool
    units: int  # of a block
    across: int  # the lanes that share a unit
    packs: int  # of each of them, for that unit
    streams: int  # of a team

    @property
    def blocks(self) -> int:
        """Of a team."""
        return blocks_for(self.op.width, self.units)

    @property
    def rows(self) -> int:
        return self.units * self.across // _LANES

    @property
    def room(self) -> int:
        """The streams that the kernel is compiled for."""
        return self.streams if self.streams <= 4 else power_of_two(self.streams)

    @property
    def gates(self) -> int:
        return 4 if self.op.lstm else 1

    @property
    def depth(self) -> int:
        """The width, padded for a gate's warps."""
        return _WARPS // self.gates * self.across * self.packs * _PACK_BYTES // self.element.size

    def mail(self, backward: bool) -> str:
        if self.blocks == 1:
            return "OWN"
        shared = self.room * (self.depth * self.element.size + 4 * _PACK_BYTES + _WARPS * (self.units + 4) * 4)
        return "STAGED" if self.op.lstm and not backward and shared <= _SHARED_BYTES else "DIRECT"

    def launches(self, io: Operands, backward: bool, weights: Array, *arguments: Any) -> list[Launch]:
        op, element, mail = self.op, self.element, self.mail(backward)
        padded = self.blocks * self.units, self.depth
        matrices = io.scratch(count := self.gates * math.prod(padded), element.storage)
        kernel = Function(__file__, "team_weights", element, self.tensor_cores)
        launches = [kernel.over(count, op.width, *padded, backward, weights, matrices)]
        pitch, mailbox = blocks_for(op.width * element.size, _LINE_BYTES) * _LINE_BYTES // element.size, None
        if mail != "OWN":
            count = op.steps * op.streams * (self.gates if backward else 1) * pitch
            mailbox = io.scratch(count, element.storage)[:count]
            launches.append(functools.partial(cuda.fill_bytes, mailbox, 0xFF))
        layout = template(
            "Layout", element, self.gates, self.tensor_cores, self.rows, self.across, self.packs, self.room, mail
        )
        kernel = Function(__file__, "team_retreat" if backward else "team_advance", layout)
        sizes = by_value((op.steps, op.streams, op.width, self.streams, self.blocks, pitch), np.int32)
        grid = blocks_for(op.streams, self.streams) * self.blocks, _WARPS * _LANES
        return [*launches, kernel.bind(*grid, sizes, matrices, mailbox, *arguments, cooperative=mail != "OWN")]


def possible_teams(op: ops.Recurrent, setting: Setting) -> Iterator[Teams]:
    element, chip = setting.element, cuda.chip()
    depth = blocks_for(op.width * element.size * (4 if op.lstm else 1), _WARPS * _PACK_BYTES)  # a warp's, in packs
    kinds = [True] * (setting.tensor_cores and chip.capability >= (8, 0)) + [False] * (element.size == 4)
    for tensor_cores in kinds if element.size <= 4 else ():
        for units in (8, 16, 32, 64, 96 if op.width <= 96 else 128)[tensor_cores:]:
            fewest_lanes = max(power_of_two(blocks_for(depth, _MOST_PACKS[False])), _LANES // units)
            across = 4 if tensor_cores else min(fewest_lanes, _LANES)
            count = chip.multiprocessors // blocks_for(op.width, units)
            streams = blocks_for(op.streams, max(count, 1))
            teams = Teams(op, element, tensor_cores, units, across, blocks_for(depth, across), streams)
            if (
                count
                and teams.packs <= _MOST_PACKS[tensor_cores]
                and teams.rows * teams.packs <= _MOST_WEIGHT_PACKS[teams.blocks == 1 and streams <= 2]
                and teams.room <= min(_MOST_ITEMS // units, _MOST_STREAMS)
            ):
                yield teams
            if units >= op.width:
                break


def best_teams(op: ops.Recurrent, setting: Setting) -> Teams | None:
    """The smallest teams have the least mail. None if the weights or the streams do not fit."""
    largest = {teams.tensor_cores: teams for teams in possible_teams(op, setting)}
    plain, tensor = largest.get(False), largest.get(True)
    if tensor and tensor.streams * op.width * setting.element.size > _MOST_MAIL:
        tensor = None
    if plain and setting.tf32 and plain.streams > _MOST_PLAIN_STREAMS[bool(tensor)]:
        return tensor
    return plain or tensor
