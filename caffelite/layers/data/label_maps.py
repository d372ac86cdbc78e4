"""Three forks' layers for pictures with label maps. They differ only in their settings."""

from typing import cast

from ...data.images import Colours, checked_size
from ...data.label_maps import LabelMapReader, LabelType, PairList
from ...data.prefetch import Reader
from ...data.transform import Transform
from ...devices.formats import Shape
from ...errors import ModelError, logger
from ...layer import Blobs, register_layer
from ...proto import caffe_pb2
from ...proto.schema import enum_name
from ..base import positive
from .base import source_traits
from .prefetching import PrefetchingSource


class _LabelMapSource(PrefetchingSource):
    traits = source_traits(2, 2)
    settings_field = "image_data_param"

    def _reader_with(
        self,
        label_type: LabelType = "PIXEL",
        padding: int | None = None,
        crop: Shape | None = None,
        mirror: bool = False,
        label_divisor: int = 1,
    ) -> Reader:
        settings, given, training = self.settings, self.layer_param.transform_param, self.phase == caffe_pb2.TRAIN
        if crop and given.crop_size:
            raise ModelError("give crop_size, or crop_height and crop_width, not both")
        crop = crop or checked_size(given.crop_size, given.crop_size, "the sides of crop_size")
        if crop and label_divisor > 1:
            raise ModelError("a label_divide_factor above 1 does not go with a crop")
        if bad := [factor for factor in given.scale_factors if not 0 < factor < 2**16]:
            raise ModelError(f"scale_factors holds {bad[0]:g}; each must be above 0 and below {2**16}")
        size = checked_size(settings.new_height, settings.new_width, "new_height and new_width")
        colours: Colours = "colour" if settings.is_color else "grey"
        return LabelMapReader(
            PairList(settings.source, settings.root_folder, colours, label_type, padding or 0),
            Transform(given, training, self.blobs.element, labelled=True),
            self._batch,
            settings.rand_skip,
            settings.shuffle,
            training,
            size,
            tuple(given.scale_factors),
            crop,
            mirror or given.mirror,
            padding,
            label_divisor,
        )

    def _warn_of_retired(self) -> None:
        if ignored := [name for name in ("scale", "mean_file", "crop_size", "mirror") if self.settings.HasField(name)]:
            message = "layer %r: %s in image_data_param has no effect, as in the fork; use transform_param"
            logger.warning(message, self.layer_param.name, ", ".join(ignored))


@register_layer("DenseImageData")
class DenseImageDataLayer(_LabelMapSource):
    """SegNet's and ENet's."""

    settings_field = "dense_image_data_param"

    def _make_reader(self, top: Blobs) -> Reader:
        settings = self.settings
        crop = checked_size(settings.crop_height, settings.crop_width, "crop_height and crop_width")
        divisor = positive("label_divide_factor", settings.label_divide_factor)
        return self._reader_with(crop=crop, mirror=settings.mirror, label_divisor=divisor)


@register_layer("ImageSegData")
class ImageSegDataLayer(_LabelMapSource):
    """DeepLab's and PSPNet's. It pads a picture that is smaller than the crop, and a third top takes its size."""

    traits = source_traits(1, 3)

    def _make_reader(self, top: Blobs) -> Reader:
        self._warn_of_retired()
        return self._reader_with(cast(LabelType, enum_name(self.settings, "label_type")), self.settings.ignore_label)


@register_layer("ImageLabelmapData")
class ImageLabelmapDataLayer(_LabelMapSource):
    """HED's. That fork changes two things without any setting, so its prototxts need them spelt out."""

    def _make_reader(self, top: Blobs) -> Reader:
        self._warn_of_retired()
        logger.warning(
            "layer %r: edge maps keep their values. To train as HED's fork does, pass maps of 0 to 255 through a "
            "Threshold layer at 127.5, and give each SigmoidCrossEntropyLoss `loss_param { class_balanced: true }`",
            self.layer_param.name,
        )
        return self._reader_with()
