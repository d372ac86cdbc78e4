"""AnnotatedData: SSD's pictures with boxes."""

import os

from ...data.detection.augment import Augmenter
from ...data.detection.label_maps import read_label_map
from ...data.detection.objects import Cropper
from ...data.detection.reader import AnnotatedReader
from ...data.prefetch import Reader
from ...errors import ModelError, logger
from ...layer import Blobs, register_layer
from .images import DataLayer


@register_layer("AnnotatedData")
class AnnotatedDataLayer(DataLayer):
    """The AnnotatedDatums of a database, with SSD's augmentation. The label has a row for each box in the batch."""

    augments = True

    def _make_reader(self, top: Blobs) -> Reader:
        own, settings = self.layer_param.annotated_data_param, self.layer_param.transform_param
        mean = self._transform.ordered(self._transform.mean).mean((1, 2))
        augment, units = Augmenter(settings, own.batch_sampler, mean), None
        if augment.resizing and augment.resizing.mode == "FIT_SMALL_SIZE":
            if self._batch > 1 and not self._transform.crop_shape:
                raise ModelError(
                    f"FIT_SMALL_SIZE gives pictures of many sizes, so batch_size must be 1, not {self._batch}"
                )
            units = settings.resize_param.width_scale, settings.resize_param.height_scale
        return AnnotatedReader(
            database=self._database(),
            colours=self._colours(),
            transform=self._transform,
            augment=augment,
            crop=Cropper(settings),
            batch=self._batch,
            rand_skip=self.settings.rand_skip,
            shuffle=self._shuffles(),
            always_boxed=own.HasField("anno_type"),
            label_map=self._label_map(own.label_map_file),
            box_units=units if units and all(units) else None,
        )

    def _label_map(self, path: str) -> tuple[str, frozenset[int]] | None:
        """The fork never opens it, so inherited nets name files that are long gone."""
        if os.path.exists(path):
            return path, frozenset(item.label for item in read_label_map(path))
        if path:
            logger.warning("layer %r: there is no %s, so the classes are not checked", self.layer_param.name, path)
        return None
