import os

from ...data.crops import TransformedRows
from ...data.hdf5 import Hdf5Reader
from ...data.hdf5_files import append_rows, write_rows
from ...data.lists import pinned_path
from ...data.prefetch import Reader
from ...data.transform import Transform
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ...proto import caffe_pb2
from ..base import ANY, ArrayLayer, Traits, peek
from .base import source_traits
from .prefetching import PrefetchingSource


@register_layer("HDF5Data")
class HDF5DataLayer(PrefetchingSource):
    """Each top is a batch of rows from the data set of its name, in the files that a list names.

    A `transform_param` is for the first top. Others of its height and width are cropped and mirrored with it.
    """

    traits = source_traits(1, ANY)
    settings_field = "hdf5_data_param"
    _tries = 2  # the first may have read ahead while the script was writing the file again

    def _make_reader(self, top: Blobs) -> Reader:
        settings, names, element = self.settings, list(self.layer_param.top), self.blobs.element
        rows = Hdf5Reader(settings.source, names, self._batch, settings.shuffle, element.storage)
        if not self.layer_param.HasField("transform_param"):
            return rows
        training = self.phase == caffe_pb2.TRAIN
        transform = Transform(self.layer_param.transform_param, training, element, labelled=False)
        return TransformedRows(rows, [f"{settings.source}: data set {name!r}" for name in names], transform, training)


@register_layer("HDF5Output")
class HDF5OutputLayer(ArrayLayer):
    """Append the two bottoms to the data sets "data" and "label" of a file that the first pass creates."""

    traits = Traits(bottoms=(2, 2), tops=(0, 0), backward_reads="neither", tops_with_gradient=0, placement="host")
    settings_field = "hdf5_output_param"

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if not self.settings.file_name:
            raise ModelError("hdf5_output_param needs a file_name")
        self._path, self._fresh = pinned_path(self.settings.file_name), True
        if not os.path.isdir(os.path.dirname(self._path)):
            raise ModelError(f"{self.settings.file_name}: its folder does not exist")

    def forward(self, bottom: Blobs, top: Blobs) -> None:
        if bottom[0].shape[:1] != bottom[1].shape[:1] or not (bottom[0].count and bottom[1].count):
            shapes = f"{bottom[0].shape} and {bottom[1].shape}"
            raise ModelError(f"its bottoms must have the same number of rows and not be empty; they are {shapes}")
        # Caffe pads the shapes to four axes.
        data, label = (peek(blob).reshape(*blob.shape, *(1,) * (4 - len(blob.shape))) for blob in bottom)
        store = write_rows if self._fresh else append_rows
        store(self._path, self.settings.file_name, {"data": data, "label": label})
        self._fresh = False
