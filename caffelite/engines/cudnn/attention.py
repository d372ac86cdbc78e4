"""cuDNN's fused attention, which never stores the scores."""

import ctypes
import math

import numpy as np

from ... import ops
from ...devices import cuda
from ...devices.formats import Array
from ...devices.launch import Function, Launch, by_value
from ...devices.libraries import StatusError
from ...errors import EngineError
from ..attention import AttentionOperands
from ..caffe.attention import broadcast_strides
from ..caffe.channels import WARP
from ..kernel import Operands, Setting, TunedKernel, Unsupported
from .attention_graphs import AttentionGraph, backward_graph, bias_pitch, forward_graph
from .handle import MOST_ELEMENTS
from .plans import ExecutionPlan

_FEWEST_SCORES = 1 << 20  # below this, storing them costs less than cuDNN's compiling for each new shape


def _why_not(op: ops.Attention, setting: Setting) -> str:
    capability = cuda.chip().capability
    deepest = 256 if capability[0] == 9 else 128
    reasons = {
        "is for bf16 and fp16": setting.element.size != 2,
        "needs a GPU of capability 8.0 or more": capability < (8, 0),
        f"needs embed / heads to be a multiple of 8 up to {deepest}, not {op.depth}": op.depth % 8
        or op.depth > deepest,
        "would not drop the values that the other engines do; set attn_dropout: 0": op.dropout,
        "needs more than one key": op.keys == 1,
        "adds gradients in a varying order, and this net is deterministic": setting.backward and setting.deterministic,
        f"takes blobs of at most {MOST_ELEMENTS} values": (
            op.batch * max(op.queries, op.keys) * op.heads * op.depth * (3 if op.packed else 1) > MOST_ELEMENTS
        ),
    }
    return next((f"its fused attention {reason}" for reason, holds in reasons.items() if holds), "")


class AttentionKernel(TunedKernel):
    op: ops.Attention
    note = "fused attention"

    def __init__(self, op: ops.Attention, setting: Setting) -> None:
        super().__init__(op, setting)
        if reason := _why_not(op, setting):
            raise Unsupported(reason)
        self.channels_last = False
        self.by_default = math.prod(op.scores) >= _FEWEST_SCORES
        if self.by_default:  # while another engine can still take over
            for backward in {False, setting.backward}:
                self._planned(backward)

    def _planned(self, backward: bool) -> tuple[AttentionGraph, ExecutionPlan]:
        op, element = self.op, self.element
        try:
            graph = backward_graph(op, element) if backward else forward_graph(op, element, self.setting.backward)
            return graph, graph.operations.plan(0)
        except (StatusError, Unsupported):
            reason = f"cuDNN has no fused attention for scores of shape {op.scores} with these settings"
            raise (Unsupported if self.by_default else EngineError)(reason) from None

    def _run(self, io: Operands, given: AttentionOperands, backward: bool, **arrays: Array) -> list[Launch]:
        op, (graph, plan), launches = self.op, self._planned(backward), []
        arrays |= {name: heads.buffer for name, heads in zip("qkv", given.inputs())}
        arrays |= {name: ctypes.addressof(scalar) for name, scalar in graph.scalars.items()}
        io.owned.append(graph)
        if op.mask:
            count = math.prod(op.mask[:3]) * bias_pitch(op)
            arrays["b"], function = (
                io.scratch(count, self.element.storage),
                Function(__file__, "mask_to_bias", self.element),
            )
            launches.append(function.over(count, op.keys, bias_pitch(op), given.mask(), arrays["b"]))
        return [*launches, plan.bind(plan.workspace(io), **arrays)]

    def forward(self, io: Operands) -> list[Launch]:
        op, given, y = self.op, AttentionOperands(self, io), io.write(io.top[0].data, self.plain)
        saved = {"l": io.write(io.saved[0].data, self.wide)} if self.setting.backward else {}
        launches = self._run(io, given, False, y=y, **saved)
        if op.mask:
            masking = by_value([*op.scores[1:], op.depth, op.causal, *broadcast_strides(op.mask)], np.int64)
            function, threads = Function(__file__, "clear_blind_rows", self.element), math.prod(op.scores[:3]) * WARP
            launches.append(function.over(threads, masking, given.mask(), y, saved.get("l"), op.BLIND))
        return launches

    def backward(self, io: Operands) -> list[Launch]:
        given, (top,) = AttentionOperands(self, io), io.top
        arrays = {
            name: heads.buffer if heads else io.scratch(io.bottom[at].count, self.element.storage)
            for at, (name, heads) in enumerate(zip("QKV", given.gradients()))
        }
        arrays |= {"y": io.read(top.data, self.plain), "Y": io.read(top.diff, self.plain)}
        arrays |= {"m": io.scratch(io.saved[0].count, "float32"), "a": io.scratch(top.count, "float32")}
        return self._run(io, given, True, l=io.read(io.saved[0].data, self.wide), **arrays)
