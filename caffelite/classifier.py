"""Classifier: a Net that takes images and gives each one's class scores."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from . import io
from ._image_net import ImageNetwork
from .devices.formats import Array
from .io._images import centre_crop
from .process.files import FilePath

__all__ = ["Classifier"]


class Classifier(ImageNetwork):
    """Images are resized to `image_dims`, by default the input's size, and then cropped to the input's size.

    The other arguments are the settings of `self.transformer`.
    """

    def __init__(
        self,
        model_file: FilePath,
        pretrained_file: FilePath,
        image_dims: Any = None,
        mean: Array | FilePath | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.crop_dims = np.array(self.blobs[self.inputs[0]].shape[2:])
        self.image_dims = self.crop_dims if image_dims is None or not np.size(image_dims) else image_dims

    def predict(self, inputs: Iterable[Array], oversample: bool = True) -> Array:
        """The first output for each H x W x C image: the mean over `io.oversample`'s ten crops, or the centre's."""
        images = (io.resize_image(image, self.image_dims) for image in inputs)
        if not oversample:
            return self._score(centre_crop(image, self.crop_dims) for image in images)
        scores = self._score(crop for image in images for crop in io.oversample([image], self.crop_dims))
        return scores.reshape(len(scores) // 10, 10, np.prod(scores.shape[1:], dtype=int)).mean(axis=1)
