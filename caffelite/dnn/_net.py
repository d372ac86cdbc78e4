"""`cv2.dnn.Net`. Each set of layers that is asked for gets a caffelite.Net of just what it needs."""

import operator
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..blob import Value
from ..devices import cuda
from ..devices.formats import Array, Shape
from ..errors import ModelError, did_you_mean
from ..layers.base import peek
from ..net.subnet import Subnet, needed_nodes
from ..plan.node import Node
from ..process.recent import Recent
from . import _custom, _targets
from ._arrays import as_matrix, as_shape, normalise, numbers
from ._layers import Layer, Model, not_set
from ._survey import Facts, Shapes, detection_rows, survey

_SUBNETS_KEPT = 8
_INPUT_TYPE = "__NetInputLayer__"


class Net:
    """Made by `readNetFromCaffe` or `readNet`."""

    def __init__(self) -> None:
        self._model: Model | None = None
        self._inputs: dict[str, Array] = {}
        self._target = _targets.DNN_TARGET_CPU
        self._subnets = Recent[Subnet](_SUBNETS_KEPT)
        self._last: Subnet | None = None
        self._ticks = 0
        self._layer_ticks: Counter[Node | None] = Counter()
        self._gpu_profile: tuple[Hashable, Counter[Node | None]] = None, Counter()
        self._surveyed: tuple[Hashable, list[Facts]] = None, []

    @property
    def _loaded(self) -> Model:
        if self._model is None:
            raise ModelError("the net is empty; make one with readNetFromCaffe")
        return self._model

    def empty(self) -> bool:
        return self._model is None or len(self._model.layers) == 1

    def getLayerNames(self) -> tuple[str, ...]:
        """The first has id 1. A Convolution goes by the name of its top."""
        return () if self.empty() else tuple(layer.name for layer in self._loaded.layers[1:])

    def getLayerId(self, layer: str) -> int:
        """-1 for an unknown name."""
        return self._loaded.ids.get(layer, -1)

    def getLayer(self, layerId: int | str) -> Layer:
        """By id or by name."""
        layers, ids = self._loaded.layers, self._loaded.ids
        if isinstance(layerId, str):
            if layerId not in ids:
                raise ModelError(f"the net has no layer {layerId!r}{did_you_mean(layerId, ids)}")
            return layers[ids[layerId]]
        if layerId not in range(len(layers)):
            raise ModelError(f"the net has no layer with id {layerId!r}; ids go from 0 to {len(layers) - 1}")
        return layers[operator.index(layerId)]

    def getParam(self, layer: int | str, numParam: int = 0) -> Array:
        return self._blobs_with(layer, numParam)[numParam]

    def setParam(self, layer: int | str, numParam: int, blob: Any) -> None:
        blobs = self._blobs_with(layer, numParam)
        self.getLayer(layer).blobs = [*blobs[:numParam], blob, *blobs[numParam + 1 :]]

    def _blobs_with(self, layer: int | str, index: int) -> tuple[Array, ...]:
        blobs = self.getLayer(layer).blobs
        if index not in range(len(blobs)):
            raise ModelError(f"layer {layer!r} has {len(blobs)} blobs, so none with index {index!r}")
        return blobs

    def getUnconnectedOutLayers(self) -> Array:
        return np.array(self._loaded.unconnected, np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._loaded.layers[number].name for number in self._loaded.unconnected)

    def _types(self) -> list[str]:
        return [_INPUT_TYPE, *(layer.type for layer in self._loaded.layers[1:])]

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted(set(self._types())))

    def getLayersCount(self, layerType: str) -> int:
        return self._types().count(layerType)

    def getLayersShapes(
        self, netInputShapes: Any = (), *, netInputShape: Any = None
    ) -> tuple[Array, tuple[Shapes, ...], tuple[Shapes, ...]]:
        """All ids, and the shapes of each layer's bottoms and tops, for one input shape or for one for each input."""
        facts = self._facts(None, netInputShapes, netInputShape)
        bottoms, tops = zip(*(layer.shapes() for layer in facts))
        return np.arange(len(facts), dtype=np.int32), bottoms, tops

    def getLayerShapes(
        self, netInputShapes: Any = (), layerId: int | str = 0, *, netInputShape: Any = None
    ) -> tuple[Shapes, Shapes]:
        """The shapes of one layer's bottoms and tops."""
        return self._facts(layerId, netInputShapes, netInputShape)[0].shapes()

    def getFLOPS(self, layerId: Any = None, netInputShapes: Any = None, *, netInputShape: Any = None) -> int:
        """`getFLOPS(shapes)` for the net, or `getFLOPS(layerId, shapes)` for a layer. A multiply-add is two."""
        return sum(layer.flops for layer in self._facts(layerId, netInputShapes, netInputShape))

    def getMemoryConsumption(
        self, layerId: Any = None, netInputShapes: Any = None, *, netInputShape: Any = None
    ) -> tuple[int, int]:
        """The bytes of the weights and of the tops, in float32 and with none shared. The arguments are getFLOPS's."""
        facts = self._facts(layerId, netInputShapes, netInputShape)
        return sum(layer.weight_bytes for layer in facts), sum(layer.top_bytes for layer in facts)

    def _facts(self, layer: Any, several: Any, one: Any) -> list[Facts]:
        """Of one layer or of all. The arguments may have moved up, as in OpenCV's overloads."""
        model, given = self._loaded, several if one is None else one
        if given is None and not (layer is None or np.isscalar(layer)):
            layer, given = None, layer
        shapes = self._asked_shapes(() if given is None else given)
        model.nodes(shapes)
        key = tuple(shapes.values()), model.revision, *_custom.registered().items()
        if self._surveyed[0] != key:  # scripts ask about each layer in turn
            self._surveyed = key, survey(model, shapes)
        facts = self._surveyed[1]
        return facts if layer is None else [facts[model.layers.index(self.getLayer(layer))]]

    def _asked_shapes(self, given: Any) -> dict[str, Shape]:
        model, names = self._loaded, self._loaded.input_names
        items = list(given) if np.iterable(given) else [given]
        if not items:
            known = model.declared | model.given
            if unknown := [name for name in names if name not in known]:
                raise ModelError(f"input {unknown[0]!r} has no shape; give one, or call setInputShape first")
            return {name: known[name] for name in names}
        shapes = [as_shape(shape) for shape in (items if np.iterable(items[0]) else [given])]
        if len(shapes) != len(names):
            raise ModelError(f"needs one shape for each of the inputs {names}, not {shapes}")
        return dict(zip(names, shapes))

    def setPreferableBackend(self, backendId: int) -> None:
        """A hint: the target alone picks the engines."""
        _targets.check_backend(backendId)

    def setPreferableTarget(self, targetId: int) -> None:
        """The CUDA targets run this net on the GPU, in fp32 or fp16. One that is not there gives a notice."""
        self._target = _targets.usable_target(targetId)

    def enableFusion(self, fusion: bool) -> None:
        """A hint: fusion never changes which layers can be read."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """A hint: each engine picks its own algorithm."""

    def setInput(self, blob: Any, name: str = "", scalefactor: float = 1.0, mean: Any = None) -> None:
        """Copy (blob - mean) * scalefactor, of any shape, to the named input or else the first."""
        name = self._input_named(name)
        array = np.array(numbers(blob, "the blob"), np.float32, order="C")
        normalise(array, scalefactor, mean)
        self._inputs[name], self._loaded.given[name] = array, array.shape

    def setInputShape(self, inputName: str, shape: Sequence[int]) -> None:
        """The shape that queries assume for this input when they are given none, until the next `setInput`."""
        self._loaded.given[self._input_named(inputName)] = as_shape(shape)

    def _input_named(self, name: str) -> str:
        names = self._loaded.input_names
        if not names or (name and name not in names):
            raise ModelError(f"the net has no input {name!r}; its inputs are {names}")
        return name or names[0]

    def forward(
        self, outputName: str | Sequence[str] | None = None, *, outBlobNames: Sequence[str] | None = None
    ) -> Any:
        """A copy of the named layer's first top, or the last layer's. A list of names gives a tuple."""
        names = outputName if outBlobNames is None else outBlobNames
        if names is None or isinstance(names, str):
            return self._run([self._asked(names)[0]])[0]
        return tuple(self._run([self._asked(name)[0] for name in list(names) or [""]]))

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """All the tops of each named layer."""
        groups = [self._asked(name) for name in outBlobNames]
        results = iter(self._run([value for group in groups for value in group]))
        return tuple(tuple(next(results) for _ in group) for group in groups)

    def _asked(self, name: str | None) -> list[Value]:
        """The tops of the named layer, or of the last."""
        layers = self._loaded.layers
        return self._loaded.outputs(layers.index(self.getLayer(name)) if name else len(layers) - 1)

    def _run(self, wanted: Sequence[Value]) -> list[Array]:
        self._loaded.nodes()
        assert self._loaded.net
        graph, gpu = self._loaded.net.graph, self._target in _targets.CUDA_TARGETS
        subnet = self._subnet(wanted)
        subnet.net.plan.own_gpu_mode = gpu
        for value in subnet.inputs:
            subnet.set_input(value, self._inputs[graph.name_of[value]])
        self._last, self._layer_ticks = subnet, Counter()
        subnet.net.plan.timer = None if gpu else self._timed  # a timer would stop the GPU's replays
        start = time.perf_counter_ns()
        try:
            subnet.net.forward_pass()
        finally:
            subnet.net.plan.timer = None
        if gpu:
            cuda.wait_for_stream()
        self._ticks = time.perf_counter_ns() - start
        makers = (subnet.nodes.get(graph.producer[graph.origin(value)]) for value in wanted)
        return [_as_opencv(maker, peek(subnet.blob(value))) for maker, value in zip(makers, wanted)]

    def _subnet(self, wanted: Sequence[Value]) -> Subnet:
        model, precision = self._loaded, "fp16" if self._target == _targets.DNN_TARGET_CUDA_FP16 else "fp32"
        key = frozenset(wanted), precision, model.revision, *_custom.registered().items()

        def make() -> Subnet:
            assert model.net
            nodes = needed_nodes(model.net.graph, wanted)
            self._check_ready(nodes, wanted)
            shapes = {name: array.shape for name, array in self._inputs.items()}
            return model.subnet(nodes, wanted, shapes, precision)

        return self._subnets.get(key, make)

    def _check_ready(self, nodes: Sequence[Node], wanted: Sequence[Value]) -> None:
        model = self._loaded
        assert model.net
        if lacking := [node for node in nodes if node in model.lacking]:
            raise ModelError(
                f"{lacking[0].place}: has no weights (nor have {len(lacking) - 1} other layers that are needed); "
                "read a weight file that holds them, or assign getLayer(name).blobs"
            )
        graph = model.net.graph
        read = {graph.origin(value) for value in (*wanted, *(value for node in nodes for value in node.bottom))}
        for name, value in zip(model.input_names, model.outputs(0)):
            if value in read and name not in self._inputs:
                raise ModelError(not_set(name))

    def _timed(self, node: Node | None, work: Callable[[], None]) -> None:
        start = time.perf_counter_ns()
        work()
        self._layer_ticks[node] += time.perf_counter_ns() - start

    def getPerfProfile(self) -> tuple[int, Array]:
        """The nanoseconds that the last pass took, and those of each layer. One that is fused or did not run has 0."""
        layers, subnet = self._loaded.layers[1:], self._last
        if subnet is None:
            return 0, np.zeros(len(layers))
        ticks = self._layer_ticks or self._ticks_on_gpu(subnet)
        copies = (None if top else subnet.nodes.get(self._loaded.nodes()[index]) for index, top in self._loaded.parts)
        return self._ticks, np.array([ticks[copy] if copy else 0 for copy in copies], float)

    def _ticks_on_gpu(self, subnet: Subnet) -> Counter[Node | None]:
        """A replayed pass has no times of layers. Scripts ask after every frame, so they are measured only once."""
        key = subnet, *(subnet.blob(value).shape for value in subnet.inputs)
        if self._gpu_profile[0] != key:
            rows = subnet.net.profile(1, backward=False).layers
            ticks = {node: round(row.forward_ms * 1e6) for node, row in zip(subnet.net.graph.nodes, rows)}
            self._gpu_profile = key, Counter[Node | None](ticks)
        return self._gpu_profile[1]


def net_of(model: Model) -> Net:
    net = Net()
    net._model = model  # noqa: SLF001
    return net


def _as_opencv(producer: Node | None, array: Array) -> Array:
    """OpenCV orders detections by image and score, and pads them with zeros to `keep_top_k` rows an image."""
    if not (producer and (rows := detection_rows(producer))):
        return as_matrix(array)
    found = array[0, 0, array[0, 0, :, 1] >= 0]
    table = np.zeros((1, 1, max(rows, len(found)), array.shape[-1]), np.float32)
    table[0, 0, : len(found)] = found[np.lexsort((-found[:, 2], found[:, 0]))]
    return table
