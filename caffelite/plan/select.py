"""Choosing each layer's engine."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..blob import Value
from ..devices.formats import PRECISIONS
from ..engines import CPU_ENGINES, ENGINES, GPU_ENGINES, offer
from ..engines.kernel import Kernel, Setting, Unsupported
from ..errors import EngineError, logger
from .fusion import Fusion
from .node import Node
from .plain import PlainKernel


class Choice(NamedTuple):
    engine: str
    kernel: Kernel | None  # None for a layer that runs itself
    fallback: str = ""  # why the engine that the file prefers does not run
    fusion: Fusion | None = None


class Selector:
    def __init__(self, precision: str, fusions: Mapping[Node, Fusion]) -> None:
        self._fusions = fusions
        self.precision = precision
        self._channels_last: set[Value] = set()
        self._noticed: set[str] = set()

    def choose(self, node: Node, gpu: bool) -> Choice:
        """Call this in the net's order: a kernel follows the layout in which its first bottom arrives."""
        if not gpu and self.precision not in ("fp32", "fp64"):
            self._notice(self.precision, f"precision {self.precision} needs the GPU; the CPU computes in fp32")
        fused = self._fused(self._fusions[node], gpu) if node in self._fusions else None
        choice = fused or self._first_able(node, self._setting(node, node.bottom), gpu)
        self._channels_last.difference_update(node.top)
        if choice.kernel and choice.kernel.channels_last:
            self._channels_last.update(node.top)
        return choice

    def _setting(self, node: Node, bottom: Sequence[Value]) -> Setting:
        element = PRECISIONS[self.precision]
        return Setting(
            element.wide if node.exact else element,
            tf32=self.precision == "tf32" and not node.exact,
            channels_last=bool(bottom) and bottom[0] in self._channels_last,
            backward=node.runs_backward,
        )

    def _fused(self, fusion: Fusion, gpu: bool) -> Choice | None:
        """Unless one of the layers asks for another engine."""
        engine, nodes = "FUSED" if gpu else "NUMBA", (fusion.first, fusion.last)
        if any(node.engine not in ("DEFAULT", engine) for node in nodes) or not fusion.bottom[0].count:
            return None
        try:
            return Choice(engine, offer(engine, fusion.op(), self._setting(fusion.last, fusion.bottom)), fusion=fusion)
        except Unsupported:
            return None

    def _first_able(self, node: Node, setting: Setting, gpu: bool) -> Choice:
        fallback = ""
        if node.engine != "DEFAULT":
            try:
                return Choice(node.engine, _kernel(node.engine, node, setting, gpu))
            except Unsupported as reason:
                fallback = f"{node.engine} cannot run it: {reason}"
            if node.strict:
                raise EngineError(f"{node.place}: {fallback}")
        for engine in ENGINES if gpu else CPU_ENGINES:
            try:
                kernel = _kernel(engine, node, setting, gpu)
            except Unsupported:
                continue
            if kernel and not kernel.by_default:
                continue
            if fallback:
                self._notice(fallback, f"{node.place}: {fallback}; {engine} runs it. net.explain() lists all fallbacks")
            return Choice(engine, kernel, fallback)
        raise AssertionError("NUMPY runs every layer")

    def _notice(self, topic: str, message: str) -> None:
        if topic not in self._noticed:
            self._noticed.add(topic)
            logger.warning("%s", message)


def _kernel(engine: str, node: Node, setting: Setting, gpu: bool) -> Kernel | None:
    if engine in GPU_ENGINES and not gpu:
        raise Unsupported("it needs set_mode_gpu()")
    if node.builtin is None:
        if engine != "NUMPY":
            raise Unsupported("a user's layer runs on the host, as it is written")
        return None
    if not node.planned:
        if engine != "NUMPY" and (engine, node.traits.placement) != ("CAFFE", "either"):
            raise Unsupported("it has no kernel for this layer")
        return None
    try:
        if not all(value.count for value in node.bottom + node.top):
            raise Unsupported("a blob is empty")
        return offer(engine, node.op(), setting)
    except Unsupported:
        if engine not in ("NUMPY", "CAFFE"):
            raise
        return PlainKernel(node.builtin, setting, gpu=engine == "CAFFE")
