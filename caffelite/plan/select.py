"""Choosing each layer's engine."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..blob import Value
from ..devices.formats import PRECISIONS
from ..engines import Engine, Registry, offer, usable_engines
from ..engines.kernel import Kernel, Portion, Setting, Unsupported, has_matrix_units
from ..errors import EngineError, logger
from ..ops import Fork, Op
from .fusion import Fusion
from .graph import Graph
from .joins import portion_of
from .node import Node, blame
from .plain import PlainKernel


class Choice(NamedTuple):
    runner: Engine
    kernel: Kernel | None  # None for a layer that runs itself
    fallback: str = ""  # why the engine that the file prefers does not run
    fusion: Fusion | None = None

    @property
    def engine(self) -> str:
        return self.runner.name


class Selector:
    def __init__(self, graph: Graph, deterministic: bool) -> None:
        self._graph, self._deterministic = graph, deterministic
        self._channels_last: set[Value] = set()
        self._consumers: dict[Value, Node] = {}
        self._noticed: set[str] = set()
        self._gpu = False

    def choose(self, nodes: Sequence[Node], gpu: bool, backward: bool = False) -> dict[Node, Choice]:
        """For the layers of one stage, in the net's order: a kernel follows the layout of its first bottom."""
        for precision in sorted({node.precision for node in nodes}):
            if not gpu and precision not in ("fp32", "fp64", "bf16"):
                self._notice(precision, f"precision {precision} needs the GPU; the CPU computes in fp32")
            if gpu and not has_matrix_units(PRECISIONS[precision]):
                self._notice("units", "this GPU has no bfloat16 matrix units, so products run slowly in fp32; try fp16")
        choices: dict[Node, Choice] = {}
        present, self._gpu = set(nodes), gpu
        narrow = not gpu and any(node.precision == "bf16" for node in nodes)
        self._consumers = {value: node for node in nodes for value in node.bottom} if narrow else {}
        for node in nodes:
            if node in choices:
                continue
            parts = list(self._graph.fusions[node].parts.values()) if node in self._graph.fusions else []
            parts = [part for part in parts if part.runs_backward or not backward]
            with blame(node.place):
                whole = parts and parts[0] is node and present.issuperset(parts)
                fused = self._fused(self._graph.fusions[node], gpu) if whole else None
                choice = fused or self._first_able(node, gpu)
            for part in parts if fused else [node]:
                choices[part] = choice._replace(fallback=self._fallback(part, choice, gpu)) if fused else choice
                self._channels_last.difference_update(part.top)
                if choice.kernel and choice.kernel.channels_last:
                    self._channels_last.update(part.top)
        return {node: choices[node] for node in nodes}

    def _readers(self, value: Value) -> tuple[Op | None, ...]:
        if (node := self._consumers.get(value)) is None:
            return ()
        op = self._graph.fusions.get(node, node).op() if node.planned else None
        if isinstance(op, Fork) and not op.reshapes:
            return tuple(each for top in node.top for each in self._readers(top))
        return (op,)

    def _setting(self, node: Node, wiring: Node | Fusion, precision: str) -> Setting:
        element = PRECISIONS[precision]
        # A bottom with one pixel, such as Axpy's factors, is the same in either layout.
        leaders = [value for value in wiring.bottom if math.prod(value.shape[2:]) > 1] or wiring.bottom
        return Setting(
            element.wide if node.exact else element,
            tf32=precision == "tf32" and not node.exact,
            channels_last=bool(leaders) and leaders[0] in self._channels_last,
            backward=node.runs_backward,
            input_gradient=any(wiring.propagate_down),
            deterministic=self._deterministic,
            bottom_portions=tuple(map(self._portion, wiring.bottom)),
            top_portions=tuple(map(self._portion, node.top)),
            hands_on=not self._graph.handed_on.isdisjoint(node.top),
            readers=self._readers(node.top[0]) if node.top else (),
        )

    def _portion(self, value: Value) -> Portion | None:
        return portion_of(value, self._graph.joints, nested=not self._gpu)

    def _fused(self, fusion: Fusion, gpu: bool) -> Choice | None:
        """Unless a layer asks for another engine. One that a convolution asks for takes its followers along."""
        asked = {
            role: engine
            for role, node in fusion.parts.items()
            if (engine := node.named_engine) and (gpu or node.strict or not engine.gpu)
        }
        engines = [each for each in usable_engines(gpu) if each.gpu == gpu and set(asked.values()) <= {each}]
        precisions = {node.precision for node in fusion.parts.values() if node.traits.role != "fork"}
        if len(precisions) > 1 or not all(value.count for value in fusion.bottom + fusion.last.top):
            return None
        op, setting = fusion.op(), self._setting(fusion.last, fusion, precisions.pop())

        def able() -> Iterator[Choice]:
            for engine in engines:
                try:
                    kernel = offer(engine, op, replace(setting, named=True) if asked else setting, tuned_only=True)
                except Unsupported:
                    continue
                if (kernel.by_default or asked) and not (engine.lends_epilogues and set(asked) - {"head"}):
                    yield Choice(engine, kernel, fusion=fusion)

        return _best(able())

    def _fallback(self, node: Node, choice: Choice, gpu: bool) -> str:
        if gpu or not (node.named_engine and node.named_engine.gpu):
            return ""
        return self._noted(node, f"{node.engine} cannot run it: it needs set_mode_gpu()", choice.engine, gpu)

    def _first_able(self, node: Node, gpu: bool) -> Choice:
        fallback, setting = "", self._setting(node, node, node.precision)
        if named := node.named_engine:
            try:
                return Choice(named, _kernel(named, node, replace(setting, named=True), gpu))
            except Unsupported as reason:
                fallback = f"{node.engine} cannot run it: {reason}"
            if node.strict:
                raise EngineError(f"{node.place}: {fallback}")

        def able() -> Iterator[Choice]:
            found = False
            for engine in (each for each in usable_engines(gpu) if each.by_default):
                if found and not engine.gpu:  # it could not win, and asking may load its libraries
                    return
                try:
                    kernel = _kernel(engine, node, setting, gpu)
                except Unsupported:
                    continue
                if kernel is None or kernel.by_default:
                    found = True
                    yield Choice(engine, kernel)

        best = _best(able())
        assert best, "NUMPY runs every layer"
        return best._replace(fallback=fallback and self._noted(node, fallback, best.engine, gpu))

    def _noted(self, node: Node, fallback: str, runner: str, gpu: bool) -> str:
        # To Caffe, whose stock files say so, CAFFE on a CPU means its own code. An absent library has had its notice.
        named = Registry.engines[node.engine]
        if not (named.plain if named.gpu and not gpu else named.why_absent()):
            self._notice(fallback, f"{node.place}: {fallback}; {runner} runs it. net.explain() lists all fallbacks")
        return fallback

    def _notice(self, topic: str, message: str) -> None:
        if topic not in self._noticed:
            self._noticed.add(topic)
            logger.warning("%s", message)


def _best(choices: Iterator[Choice]) -> Choice | None:
    """The first, unless it has been timed and a later one on the GPU has a better time."""
    best = next(choices, None)
    if best is None or best.kernel is None or (least := best.kernel.cost) is None:
        return best
    for choice in choices:
        if not choice.runner.gpu:
            break
        if choice.kernel and choice.kernel.cost is not None and choice.kernel.cost < least:
            best, least = choice, choice.kernel.cost
    return best


def _kernel(engine: Engine, node: Node, setting: Setting, gpu: bool) -> Kernel | None:
    if engine.gpu and not gpu:
        raise Unsupported("it needs set_mode_gpu()")
    if node.array_layer is None:
        if engine.gpu or not engine.plain:
            raise Unsupported("a user's layer runs on the host, as it is written")
        return None
    if not node.planned:
        if engine.gpu and node.has_prelude and not all(value.count for value in node.bottom[:1]):
            raise Unsupported("a blob is empty")
        if node.has_prelude if engine.gpu else not engine.plain:
            return offer(engine, node.op(), setting, tuned_only=True)
        if not engine.plain or (engine.gpu and node.traits.placement != "either"):
            raise Unsupported("it has no kernel for this layer")
        return None
    try:
        if not all(value.count for value in node.bottom + node.top):
            raise Unsupported("a blob is empty")
        return offer(engine, node.op(), setting)
    except Unsupported:
        if not engine.plain or (engine.gpu and node.cuts_pass):
            raise
        return PlainKernel(node.array_layer, setting, engine.gpu)
