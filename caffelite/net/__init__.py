"""Net: a prototxt's layers, ready to run forward and backward."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Self, cast

from .. import layers as _builtin_layers  # noqa: F401
from ..devices import cuda
from ..devices.formats import Array
from ..errors import EngineError, ModelError, did_you_mean
from ..plan import transfer
from ..plan.composites import Holder
from ..plan.node import Node, blame
from ..process.files import FilePath, path_text
from ..proto import caffe_pb2
from ..proto.text import Prototxt, parse_prototxt, read_prototxt
from ..proto.upgrade import upgrade
from ..proto.weights import write_hdf5_weights, write_weights
from ..reports.debug_info import log_magnitudes
from ..reports.explain import explain
from ..reports.profile import Profile, measure
from . import copying
from .arrays import assign, known, listed
from .batches import over_batches
from .parameters import Params
from .pycaffe_members import PycaffeMembers
from .recipe import Options, make_plan
from .sources import Description, Weights, described, is_path, is_weights, stored_weights

TRAIN: int = caffe_pb2.TRAIN
TEST: int = caffe_pb2.TEST


def _is_users(callback: object) -> bool:
    return getattr(callback, "__module__", None) != log_magnitudes.__module__


class Net(PycaffeMembers):
    """`Net(prototxt, phase, weights=...)`, or pycaffe's older `Net(prototxt, weights, phase)`.

    The prototxt is a path, a NetParameter or a NetSpec. The weights are a path, a file's bytes, or an open file.
    `precision` is "fp32", "fp64", "tf32", "bf16" or "fp16"; by default the prototxt's, or else "fp32".
    `keep` lists the inner blobs that you will read or write, and lets the others be fused away; None allows all.
    `allow_python=False` refuses Python layers and loads no plugins, which are the only ways for a model to run code.
    `deterministic` gives the same bits on every run on one machine, at some cost in speed on a GPU.
    """

    def __init__(
        self,
        network_file: FilePath | bytes | Description,
        phase: int | Weights = TEST,
        level: int | None = None,
        stages: Sequence[str] | None = None,
        weights: Weights | None = None,
        *,
        precision: str | None = None,
        keep: Sequence[str] | None = None,
        allow_python: bool = True,
        deterministic: bool = False,
    ) -> None:
        if is_weights(phase):
            weights, phase, level = cast(Weights, phase), TEST if level is None else level, None
        options = Options(cast(int, phase), level, stages, precision, keep, allow_python, deterministic)
        if is_path(network_file):
            prototxt = read_prototxt(path_text(cast(FilePath, network_file)), allow_python)
        else:
            prototxt = described(network_file, allow_python, "a path")
        self._build(prototxt, options, weights)

    @classmethod
    def from_string(
        cls,
        text: str | Description,
        phase: int = TEST,
        level: int = 0,
        stages: Sequence[str] | None = None,
        weights: Weights | None = None,
        *,
        precision: str | None = None,
        keep: Sequence[str] | None = None,
        allow_python: bool = True,
        deterministic: bool = False,
    ) -> Self:
        """Build a net from the text of a prototxt, or from a NetParameter or a NetSpec."""
        if isinstance(text, str):
            prototxt = parse_prototxt(text, "<string>", allow_python)
        else:
            prototxt = described(text, allow_python, "text")
        net = cls.__new__(cls)
        options = Options(phase, level, stages, precision, keep, allow_python, deterministic)
        net._build(prototxt, options, weights)  # noqa: SLF001
        return net

    def _build(self, prototxt: Prototxt, options: Options, weights: Weights | None = None, fills: bool = True) -> None:
        options = options.checked(prototxt.net)
        upgrade(prototxt)
        self._recipe = (
            prototxt.net.SerializePartialToString(),
            prototxt.source,
            list(prototxt.layer_lines),
            {name: value for name, value in options._asdict().items() if name != "ends"},  # pickles hold this
        )
        stored, source = (None, "") if weights is None else stored_weights(weights)
        self.plan = plan = make_plan(prototxt, options, stored or (), fills)
        self.graph = graph = plan.graph
        # Bound passes refer back to the plan, and would hold their memory until the garbage collector ran.
        weakref.finalize(self, plan.forget).atexit = False
        self._indices = {node.name: node.index for node in reversed(graph.nodes)}
        self._composites = {each.name: each for each in graph.composites}
        named: list[Holder] = [*graph.nodes, *graph.composites]
        self._home: int | None = threading.get_ident()  # the thread that built it, until another runs it

        self.blobs = OrderedDict((name, plan.public_blob(name)) for name in graph.named)
        self.params = Params(plan)
        self.layers = [node.layer for node in graph.nodes]
        self.layer_dict = OrderedDict((node.name, node.layer) for node in named)
        self.top_names = OrderedDict((node.name, list(node.top_names)) for node in named)
        self.bottom_names = OrderedDict((node.name, list(node.bottom_names)) for node in named)
        self.blob_loss_weights = OrderedDict(pair for n in graph.nodes for pair in zip(n.top_names, n.loss_weights))
        self.inputs = list(graph.inputs)
        self.outputs = list(graph.outputs)
        self._number_parts()
        if prototxt.net.debug_info:
            log_magnitudes(plan)
        self._built = {*vars(self), "_built"}  # the attributes that a copy makes for itself
        if stored is not None:
            transfer.load(graph, stored, source)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in self._built}
        callbacks = {when: list(filter(_is_users, given)) for when, given in self.plan.callbacks.items()}
        with self.plan.turns.lock:
            self.plan.hiding.settle()
            return {**copying.capture(self.plan), "recipe": self._recipe, "callbacks": callbacks, "attributes": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        copying.check_version(state)
        message, source, lines, options = state["recipe"]
        self._build(
            Prototxt(caffe_pb2.NetParameter.FromString(message), source, lines), Options(**options), fills=False
        )
        copying.restore(self.plan, state)
        for when, callbacks in state["callbacks"].items():
            self.plan.callbacks.setdefault(when, []).extend(callbacks)
        vars(self).update(state["attributes"])

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def forward(
        self, blobs: Iterable[str] | None = None, start: str | None = None, end: str | None = None, **inputs: Array
    ) -> dict[str, Array]:
        """Run the layers from `start` to `end`; return views of the outputs (or the tops of `end`) and of `blobs`."""
        layers = self._range(start, end)
        wanted = known(
            self.blobs, [*(self.outputs if end is None else self.top_names[end]), *listed(blobs, self.inputs)]
        )
        with self._turn():
            with self.plan.hiding.superseded(*layers, wanted):
                assign(self.blobs, "data", inputs, self.inputs, "inputs")
            self.forward_pass(start, end)
            return self._views("data", wanted)

    def backward(
        self, diffs: Iterable[str] | None = None, start: str | None = None, end: str | None = None, **top_diffs: Array
    ) -> dict[str, Array]:
        """Run back from `start` to `end`; return views of the inputs' diffs (or those of `end`'s bottoms) and `diffs`.

        Blobs' diffs are overwritten, and parameters' diffs are added to.
        """
        self._range(end, start)
        wanted = known(
            self.blobs, [*(self.inputs if end is None else self.bottom_names[end]), *listed(diffs, self.inputs)]
        )
        with self._turn():
            assign(self.blobs, "diff", top_diffs, self.outputs, "outputs")
            self.backward_pass(start, end)
            return self._views("diff", wanted)

    def forward_pass(self, start: str | None = None, end: str | None = None) -> None:
        """As `forward`, but copy nothing to the host and do not wait for the GPU."""
        self._forward(*self._range(start, end))

    def backward_pass(self, start: str | None = None, end: str | None = None) -> None:
        """As `backward`, but copy nothing to the host and do not wait for the GPU."""
        self._backward(*reversed(self._range(end, start)))

    def forward_all(self, blobs: Iterable[str] | None = None, **inputs: Array) -> dict[str, Array]:
        """`forward` over any number of samples, a batch at a time. The results are copies."""
        blobs = listed(blobs, self.inputs)
        return over_batches(self.blobs, inputs, lambda batch: [self.forward(blobs, **batch)], self._has_own_passes())[0]

    def forward_backward_all(
        self, blobs: Iterable[str] | None = None, diffs: Iterable[str] | None = None, **arrays: Array
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Both passes over any number of samples. The keywords give the inputs' data and the outputs' diffs."""
        blobs, diffs = listed(blobs, self.inputs), listed(diffs, self.inputs)

        def both(batch: dict[str, Array]) -> list[dict[str, Array]]:
            inputs = {name: batch.pop(name) for name in self.inputs if name in batch}
            with self._turn():
                return [self.forward(blobs, **inputs), self.backward(diffs, **batch)]

        outputs, gradients = over_batches(self.blobs, arrays, both, self._has_own_passes())
        return outputs, gradients

    def _has_own_passes(self) -> bool:
        """A subclass's may expect NumPy arrays, and change them."""
        return all(getattr(getattr(self, name), "__module__", None) == __name__ for name in ("forward", "backward"))

    def set_input_arrays(self, data: Array, labels: Array) -> None:
        """Give the first layer, a MemoryData, the arrays that it goes round. They are not copied."""
        node = self.graph.nodes[0]
        with blame(node.place):
            if not hasattr(node.layer, "set_arrays"):
                raise ModelError("set_input_arrays needs the first layer to be a MemoryData")
            node.layer.set_arrays(data, labels)

    _set_input_arrays = set_input_arrays

    def before_forward(self, callback: Callable[[int], object]) -> None:
        """Call this with each layer's index. A net with callbacks runs a layer at a time, and so more slowly."""
        self.plan.callbacks.setdefault("before_forward", []).append(callback)

    def after_forward(self, callback: Callable[[int], object]) -> None:
        self.plan.callbacks.setdefault("after_forward", []).append(callback)

    def before_backward(self, callback: Callable[[int], object]) -> None:
        self.plan.callbacks.setdefault("before_backward", []).append(callback)

    def after_backward(self, callback: Callable[[int], object]) -> None:
        self.plan.callbacks.setdefault("after_backward", []).append(callback)

    def _forward(self, first: int, last: int) -> None:
        self._run("forward", self.plan.forward, range(first, last + 1))

    def _backward(self, last: int, first: int) -> None:
        self._run("backward", self.plan.backward, range(last, first - 1, -1))

    def _run(self, direction: str, run: Callable[[int, int], None], indices: range) -> None:
        before, after = (self.plan.callbacks.get(f"{when}_{direction}", ()) for when in ("before", "after"))
        with self._turn():
            if not (before or after):
                if indices:
                    run(*sorted((indices[0], indices[-1])))
                return
            for index in indices:
                for callback in before:
                    callback(index)
                run(index, index)
                for callback in after:
                    callback(index)

    def _turn(self) -> AbstractContextManager[object]:
        if self._home != threading.get_ident():
            self._home = None
        return self.plan.turns.lock

    def reshape(self) -> None:
        """Carry the inputs' shapes through the net. A forward pass does this by itself."""
        self.plan.reshape()

    def clear_param_diffs(self) -> None:
        self.plan.clear_gradients()

    def set_engine(self, layer: str, engine: str) -> None:
        """Run a layer on an engine from the next pass on, or raise an EngineError that says why it cannot."""
        with self.plan.turns.lock:
            composite = self._composites.get(layer)
            self.plan.set_engine(composite.leaders if composite else self._nodes_named(layer), engine)
            for node in composite.nodes if composite else ():  # its other parts follow where they can
                self.plan.set_engine([node], "DEFAULT")
                with suppress(EngineError):
                    self.plan.set_engine([node], engine)

    def set_precision(self, layer: str, precision: str) -> None:
        """Run one layer in another precision than the net's, from the next pass on. fp64 does not mix with others."""
        with self.plan.turns.lock:
            self.plan.set_precision(self._nodes_named(layer), precision)

    def _nodes_named(self, layer: str) -> list[Node]:
        if layer in self._composites:
            return self._composites[layer].nodes
        return [node for node in self.graph.nodes[self._index(layer) :] if node.name == layer]

    @property
    def engines(self) -> dict[str, str]:
        """The engine that really runs each layer, in the current mode and at the current shapes."""
        choices = self.plan.choices()
        leading = {name: choices[each.leaders[0]].engine for name, each in self._composites.items()}
        return {node.name: choice.engine for node, choice in choices.items()} | leading

    def explain(self) -> str:
        """A table of each layer's engine and format, with any fallback and its reason."""
        return explain(self.plan)

    def summary(self) -> str:
        """A table of each layer's shapes, parameters, FLOPs, memory and engine."""
        from ..reports.summary import summary

        return summary(self.plan)

    def __repr__(self) -> str:
        from ..reports.summary import one_line

        built = hasattr(self, "outputs")  # a debugger may ask before that
        return one_line(self.plan, type(self).__name__) if built else super().__repr__()

    def _repr_svg_(self) -> str | None:
        from ..reports.diagram import notebook_svg

        return notebook_svg(self.plan)

    def profile(self, iterations: int = 10, backward: bool = True) -> Profile:
        """Time each layer over real passes, which move data layers on and add to gradients and statistics."""
        with self.plan.turns.lock:
            return measure(self.plan, iterations, backward)

    def copy_from(self, path: Weights) -> transfer.CopyReport:
        """Load a `.caffemodel` or HDF5 weights by layer name. Other layers keep their values; on a misfit all do.

        It takes a path, a file's bytes, or an open file. The result lists the layers that were `loaded`, those of the
        file that were `skipped`, and those left at their `initial` values.
        """
        with self.plan.turns.lock:
            return transfer.load(self.graph, *stored_weights(path))

    load_hdf5 = copy_from

    def share_with(self, other: "Net") -> None:
        """Use the other net's parameters, by layer name and without a copy."""
        with self.plan.turns.lock:
            self.plan.hiding.settle()
            if transfer.share(self.graph, other.graph):
                self.plan.forget()

    def save(self, path: FilePath) -> None:
        """Write a `.caffemodel` in float32, which Caffe reads too. An existing file is replaced in one step."""
        with self.plan.turns.lock:
            write_weights(path_text(path), self.graph.name, transfer.saved_layers(self.graph))

    def save_hdf5(self, path: FilePath) -> None:
        """As `save`, in Caffe's HDF5 layout, which has no limit on size."""
        with self.plan.turns.lock:
            write_hdf5_weights(path_text(path), transfer.saved_layers(self.graph))

    def _index(self, layer: str, part: int = 0) -> int:
        if layer in self._composites:
            return self._composites[layer].nodes[part].index
        if layer not in self._indices:
            raise ValueError(f"the net has no layer {layer!r}{did_you_mean(str(layer), self._layer_names)}")
        return self._indices[layer]

    def _range(self, first: str | None, last: str | None) -> tuple[int, int]:
        start = 0 if first is None else self._index(first)
        return start, len(self.layers) - 1 if last is None else self._index(last, part=-1)

    def _views(self, field: str, wanted: Iterable[str]) -> dict[str, Array]:
        """Copies, on a net that threads share: another's pass would overwrite a view before it was read."""
        views = {}
        for name in wanted:
            try:
                views[name] = getattr(self.blobs[name], field)
            except MemoryError:
                self.plan.shed_memory()
                with blame(self.graph.producer[self.graph.named[name]].place):
                    raise
        if self.plan.gpu:  # only now, so that the outputs' conversions are queued while the pass still runs
            cuda.wait_for_stream()
        return views if self._home else {name: view.copy() for name, view in views.items()}


def build_net(prototxt: Prototxt, options: Options) -> Net:
    net = Net.__new__(Net)
    net._build(prototxt, options)  # noqa: SLF001
    return net
