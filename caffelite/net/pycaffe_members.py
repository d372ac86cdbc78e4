"""What scripts use of pycaffe's Net beyond its documented methods."""

from collections.abc import Mapping

from ..blob import Blob
from ..devices import mode
from ..errors import ModelError
from ..plan.graph import Graph
from ..proto import caffe_pb2


class PycaffeMembers:
    """Converters walk a net through the members whose names start with an underscore."""

    graph: Graph
    blobs: Mapping[str, Blob]
    blob_loss_weights: Mapping[str, float]
    inputs: list[str]
    outputs: list[str]

    def _number_parts(self) -> None:
        self._layer_names = [node.name for node in self.graph.nodes]
        self._blob_names = list(self.blobs)
        self._blob_ids = {name: at for at, name in enumerate(self.blobs)}

    @property
    def _blobs(self) -> list[Blob]:
        return list(self.blobs.values())

    @property
    def _blob_loss_weights(self) -> list[float]:
        return [self.blob_loss_weights[name] for name in self._blob_names]

    @property
    def _inputs(self) -> list[int]:
        return [self._blob_ids[name] for name in self.inputs]

    @property
    def _outputs(self) -> list[int]:
        return [self._blob_ids[name] for name in self.outputs]

    def _top_ids(self, layer: int) -> list[int]:
        return [self._blob_ids[name] for name in self.graph.nodes[layer].top_names]

    def _bottom_ids(self, layer: int) -> list[int]:
        return [self._blob_ids[name] for name in self.graph.nodes[layer].bottom_names]

    # In 2014 these global switches were methods of the net.
    set_mode_cpu, set_mode_gpu = staticmethod(mode.set_mode_cpu), staticmethod(mode.set_mode_gpu)
    set_device = staticmethod(mode.set_device)

    def set_phase_test(self) -> None:
        self._require_phase(caffe_pb2.TEST)

    def set_phase_train(self) -> None:
        self._require_phase(caffe_pb2.TRAIN)

    def _require_phase(self, phase: int) -> None:
        if self.graph.phase != phase:
            name = caffe_pb2.Phase.Name(phase)
            raise ModelError(
                f"a net keeps the phase it is built with; build another with Net(prototxt, caffelite.{name})"
            )
