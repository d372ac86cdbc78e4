"""Classifier: a Net that takes images and gives each one's class scores."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from . import io
from .devices.formats import Array
from .errors import DataError, ModelError
from .io._images import centre_crop
from .net import TEST, Net
from .process.files import FilePath

__all__ = ["Classifier"]


class ImageNetwork(Net):
    """A TEST net with a Transformer for its first input, which is what Classifier and Detector share."""

    def __init__(
        self,
        model_file: FilePath,
        pretrained_file: FilePath,
        mean: Array | FilePath | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        if not self.inputs:
            raise ModelError(f"{model_file}: has no Input layer; a {type(self).__name__} needs the deploy prototxt")
        name = self.inputs[0]
        self.transformer = io.Transformer({name: self.blobs[name].shape})
        self.transformer.set_transpose(name, (2, 0, 1))
        if mean is not None:
            self.transformer.set_mean(name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(name, input_scale)
        if raw_scale is not None:
            self.transformer.set_raw_scale(name, raw_scale)
        if channel_swap is not None:
            self.transformer.set_channel_swap(name, channel_swap)

    def _score(self, images: Iterable[Array]) -> Array:
        """The first output for each image. Only one batch of images is held at a time."""
        name, output = self.inputs[0], self.outputs[0]
        batch_size, *item_shape = self.blobs[name].shape
        prepared = (self.transformer.preprocess(name, image) for image in images)
        scores = []
        while items := list(itertools.islice(prepared, batch_size)):
            batch: Array = np.zeros((batch_size, *item_shape), np.float32)
            for slot, item in zip(batch, items):
                if len(item) not in (1, len(slot)) or item.shape[1:] != slot.shape[1:]:
                    raise DataError(f"input {name!r} takes items of shape {slot.shape}, not {item.shape}")
                slot[...] = item
            scores.append(self.forward(**{name: batch})[output][: len(items)].copy())
        return np.concatenate(scores) if scores else np.empty((0, *self.blobs[output].shape[1:]), np.float32)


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
