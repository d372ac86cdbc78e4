"""Data, ImageData and WindowData: labelled images under a `transform_param`."""

from collections.abc import Sequence

from ...blob import shape_fault
from ...data.databases import Database
from ...data.image_readers import DatabaseReader, ImageList, ListReader
from ...data.images import Colours, checked_size
from ...data.prefetch import Reader
from ...data.transform import Transform
from ...data.windows import WindowReader
from ...devices.formats import Array
from ...errors import ModelError, logger
from ...layer import Blobs, register_layer
from ...proto import caffe_pb2
from ...proto.schema import enum_name
from .base import copy_to_tops, overwrite, source_traits
from .prefetching import PrefetchingSource


class _ImageSource(PrefetchingSource):
    traits = source_traits(1, 2)
    retired: tuple[str, ...] = "scale", "mean_file", "crop_size", "mirror"
    augments = False  # whether it reads SSD's part of `transform_param`

    def setup(self, bottom: Blobs, top: Blobs) -> None:
        if fault := shape_fault((crop := self.layer_param.transform_param.crop_size, crop)):
            raise ModelError(f"crop_size is {crop}, and {fault}")
        settings, training = self.layer_param.transform_param, self.phase == caffe_pb2.TRAIN
        self._transform = Transform(settings, training, self.blobs.element, len(top) > 1, self.augments)
        if ignored := [name for name in self.retired if self.settings.HasField(name)]:
            message = "layer %r: %s in %s has no effect, as in Caffe; use transform_param"
            logger.warning(message, self.layer_param.name, ", ".join(ignored), self.settings_field)
        super().setup(bottom, top)

    def _write_tops(self, arrays: Sequence[Array], top: Blobs) -> None:
        pixels, windows, labels = self._transform.planes(arrays[0]), *arrays[1:]
        out = overwrite(top[0], self._transform.cropped(pixels.shape), self.on_gpu)
        (self._transform.on_gpu if self.on_gpu else self._transform.on_host)(pixels, windows, out)
        copy_to_tops([labels], top[1:], self.on_gpu)


@register_layer("Data")
class DataLayer(_ImageSource):
    """The Datums of an LMDB or a LevelDB, in the order of their keys."""

    settings_field = "data_param"
    retired = (*_ImageSource.retired, "force_encoded_color")

    def _make_reader(self, top: Blobs) -> Reader:
        database, skip = self._database(), self.settings.rand_skip
        reader = DatabaseReader(database, self._colours(), self._transform, self._batch, skip, self._shuffles())
        if database.backend == "lmdb" and reader.starts_encoded():  # in a LevelDB each lane would pass every record
            self._most_lanes = 2
        return reader

    def _database(self) -> Database:
        return Database(self.settings.source, enum_name(self.settings, "backend").lower())

    def _colours(self) -> Colours:
        forced = self.layer_param.transform_param
        if forced.force_color and forced.force_gray:
            raise ModelError("give force_color or force_gray, not both")
        return "colour" if forced.force_color else "grey" if forced.force_gray else "as stored"

    def _shuffles(self) -> bool:
        wanted = self.settings.shuffle and self.phase == caffe_pb2.TRAIN
        if wanted and not self.settings.cache:
            logger.warning(
                "layer %r: shuffle has no effect without `cache: true`, as in NVCaffe", self.layer_param.name
            )
        return wanted and self.settings.cache


@register_layer("ImageData")
class ImageDataLayer(_ImageSource):
    """The image files that a list names."""

    settings_field = "image_data_param"

    def _make_reader(self, top: Blobs) -> Reader:
        settings = self.settings
        size = checked_size(settings.new_height, settings.new_width, "new_height and new_width")
        colours: Colours = "colour" if settings.is_color else "grey"
        images = ImageList(settings.source, settings.root_folder, colours, size, settings.label_size)
        return ListReader(images, self._transform, self._batch, settings.rand_skip, settings.shuffle)


@register_layer("WindowData")
class WindowDataLayer(_ImageSource):
    """Random windows of images, warped to `crop_size`, for R-CNN. The reader does all the arithmetic."""

    settings_field = "window_data_param"
    retired = "mean_file", "crop_size", "mirror"

    def _make_reader(self, top: Blobs) -> Reader:
        return WindowReader(self.settings, self._transform, self._batch, self._ranks)

    def _write_tops(self, arrays: Sequence[Array], top: Blobs) -> None:
        copy_to_tops(arrays, top, self.on_gpu)
