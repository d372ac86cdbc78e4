"""Transformer: from images to a net's inputs, and back."""

import os
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from ..devices.formats import Array
from ..errors import did_you_mean
from ..process.files import FilePath, read_file
from ..proto import caffe_pb2
from ._errors import BadValueError
from ._images import as_image, resize_image
from ._messages import blobproto_to_array


class Transformer:
    """Prepares images for the inputs in `{name: (N, C, H, W)}`.

    Each setting is a dict by input name, which scripts may read and write. In order, `preprocess` resizes, transposes,
    swaps channels, multiplies by the raw scale, subtracts the mean and multiplies by the input scale.
    """

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, Array] = {}
        self.input_scale: dict[str, float] = {}

    def preprocess(self, in_: str, data: Array) -> Array:
        """A new float32 array for one item of the input, from a height x width x channels image."""
        size = self._shape(in_)[2:]
        image = as_image(data).astype(np.float32)
        if image.shape[:2] != size:
            image = resize_image(image, size)
        if (axes := self.transpose.get(in_)) is not None:
            image = np.atleast_3d(image).transpose(axes)
        self._check_fit(in_, image, np.shape(data))
        if (channels := self.channel_swap.get(in_)) is not None:
            image = image.take(channels, axis=0)
        if (scale := self.raw_scale.get(in_)) is not None:
            image *= scale
        if (mean := self.mean.get(in_)) is not None:
            image -= mean
        if (scale := self.input_scale.get(in_)) is not None:
            image *= scale
        return image

    def deprocess(self, in_: str, data: Array) -> Array:
        """Undo `preprocess`, but for the resizing. `data` is one item, or a batch of one."""
        self._shape(in_)
        data = np.asarray(data)
        image = data.astype(np.result_type(data, np.float32))
        if not any(in_ in setting for setting in (self.transpose, self.channel_swap, self.mean)):
            image = image.squeeze()
        elif image.ndim >= 2 and np.prod(image.shape[:-3]) == 1:
            image = image.reshape((1, *image.shape)[-3:])
        else:
            raise BadValueError(f"input {in_!r}: deprocess takes one image, not an array of shape {data.shape}")
        self._check_fit(in_, image, data.shape)
        if (scale := self.input_scale.get(in_)) is not None:
            image /= scale
        if (mean := self.mean.get(in_)) is not None:
            image += mean
        return to_image_space(self, in_, image)

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """Reorder the image's axes. (2, 0, 1) moves the channels to the front."""
        axes = len(self._shape(in_)) - 1
        if sorted(axis + axes * (axis < 0) for axis in order) != list(range(axes)):
            raise BadValueError(f"input {in_!r}: the transpose {order} must name each of {axes} axes once")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """Reorder the channels, after the transpose. (2, 1, 0) turns RGB into BGR."""
        channels = self._shape(in_)[1]
        if len(order) != channels:
            raise BadValueError(f"input {in_!r}: has {channels} channels, but the channel swap is {order}")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """Multiply before the mean is subtracted. 255 suits `load_image` and a net trained on bytes."""
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: Array | FilePath) -> None:
        """One value a channel, or a C x H x W image, which is resized if need be; or a .binaryproto or .npy of one."""
        _, channels, height, width = self._shape(in_)
        given = _read_mean(mean) if isinstance(mean, str | os.PathLike) else np.asarray(mean)
        values = given[:, np.newaxis, np.newaxis] if given.ndim == 1 else given
        if not 2 <= values.ndim <= 4 or (1, 1, *values.shape)[-4:-2] != (1, channels):
            raise BadValueError(f"input {in_!r}: has {channels} channels, which a mean of shape {given.shape} does not")
        values = values.reshape(channels, *values.shape[-2:])
        if values.shape[1:] not in ((1, 1), (height, width)):
            values = resize_image(values.transpose(1, 2, 0).astype(np.float64), (height, width)).transpose(2, 0, 1)
        self.mean[in_] = values

    def set_input_scale(self, in_: str, scale: float) -> None:
        """Multiply after the mean is subtracted."""
        self._shape(in_)
        self.input_scale[in_] = scale

    def _shape(self, in_: str) -> tuple[int, ...]:
        if in_ not in self.inputs:
            raise BadValueError(
                f"{in_!r} is not one of the inputs {list(self.inputs)}{did_you_mean(str(in_), self.inputs)}"
            )
        shape = tuple(self.inputs[in_])
        if len(shape) != 4:
            raise BadValueError(f"input {in_!r}: has shape {shape}, and a Transformer needs N x C x H x W")
        return shape

    def _check_fit(self, in_: str, image: Array, given_shape: tuple[int, ...]) -> None:
        """Whether the channel swap and the mean apply to `image`, whose channels should come first."""
        channels, mean_shape = self.channel_swap.get(in_), np.shape(self.mean.get(in_, 0))
        shape = image.shape
        if channels is not None:
            if not all(-len(image) <= channel < len(image) for channel in channels):
                raise BadValueError(f"input {in_!r}: shape {given_shape} lacks a channel of the swap {channels}")
            shape = (len(channels), *shape[1:])
        if len(mean_shape) > len(shape) or any(
            own not in (1, size) for own, size in zip(mean_shape[::-1], shape[::-1])
        ):
            hint = "" if in_ in self.transpose else f"; did you mean to call set_transpose({in_!r}, (2, 0, 1))?"
            raise BadValueError(f"input {in_!r}: shape {given_shape} does not fit a mean of {mean_shape}{hint}")


def _read_mean(path: FilePath) -> Any:
    content = read_file(path)
    try:
        if Path(path).suffix.lower() == ".npy":
            return np.lib.format.read_array(BytesIO(content), allow_pickle=False)
        return blobproto_to_array(caffe_pb2.BlobProto.FromString(content))
    except (DecodeError, ValueError) as error:
        raise BadValueError(f"{path}: is not a mean file: {error}") from None


def to_image_space(transformer: Transformer, in_: str, array: Array) -> Array:
    """Undo the steps that come before the mean."""
    if (scale := transformer.raw_scale.get(in_)) is not None:
        array = (array / scale).astype(np.result_type(array, np.float32))
    if (channels := transformer.channel_swap.get(in_)) is not None:
        array = array[np.argsort(channels)]
    if (axes := transformer.transpose.get(in_)) is not None:
        array = array.transpose(np.argsort(axes))
    return array
