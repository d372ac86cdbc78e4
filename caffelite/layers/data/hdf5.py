import os

from ...data.hdf5 import Hdf5Reader
from ...data.hdf5_files import append_rows, write_rows
from ...data.lists import pinned_path
from ...data.prefetch import Reader
from ...errors import ModelError
from ...layer import Blobs, register_layer
from ..base import ANY, ArrayLayer, Traits, peek
from .base import source_traits
from .prefetching import PrefetchingSource


@register_layer("HDF5Data")
class HDF5DataLayer(PrefetchingSource):
    """Each top is a batch of rows from the data set of its name, in the files that a list names."""

    traits = source_traits(1, ANY)
    settings_field = "hdf5_data_param"
    _tries = 2  # the first may have read ahead while the script was writing the file again

    def _make_reader(self, top: Blobs) -> Reader:
        if self.layer_param.HasField("transform_param"):
            raise ModelError("takes no transform_param: store the values as the net needs them, or add a Power layer")
        settings, dtype = self.settings, self.blobs.element.storage
        return Hdf5Reader(settings.source, self.layer_param.top, self._batch, settings.shuffle, dtype)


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
