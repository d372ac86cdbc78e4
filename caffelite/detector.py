"""Detector: R-CNN's way of finding objects, which is to classify many windows of an image."""

import importlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from . import io
from .classifier import ImageNetwork
from .devices.formats import Array
from .errors import DataError, EngineError, ModelError
from .io._transformer import to_image_space
from .process.files import FilePath

__all__ = ["Detector"]


class Detector(ImageNetwork):
    """`context_pad` is the border of the net's input, in pixels, that shows what lies around the window.

    The other arguments are the settings of `self.transformer`. A window is (ymin, xmin, ymax, xmax).
    """

    def __init__(
        self,
        model_file: FilePath,
        pretrained_file: FilePath,
        mean: Array | FilePath | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        """Set the border, and `crop_mean`, which stands in for context that lies outside the image."""
        name = self.inputs[0]
        _, channels, height, width = self.blobs[name].shape
        if context_pad and not 0 < 2 * context_pad < min(height, width):
            raise ModelError(f"context_pad is {context_pad}, which does not fit twice in {height} x {width}")
        self.context_pad = context_pad
        self.crop_dims = np.array([height, width, channels])
        mean = self.transformer.mean.get(name, np.zeros((channels, height, width), np.float32))
        self.crop_mean = to_image_space(self.transformer, name, mean)

    def detect_windows(self, images_windows: Iterable[tuple[FilePath, Iterable[Any]]]) -> list[dict[str, Any]]:
        """For each window of each (file, windows), a dict of its `window`, `prediction` and `filename`."""
        places = []

        def crops() -> Iterator[Array]:
            for filename, windows in images_windows:
                image = io.load_image(filename, color=self.crop_dims[2] != 1)
                for window in windows:
                    places.append((filename, window))
                    try:
                        yield self.crop(image, window)
                    except DataError as error:
                        raise DataError(f"{filename}: {error}") from None

        scores = self._score(crops())
        return [
            {"window": window, "prediction": score, "filename": filename}
            for (filename, window), score in zip(places, scores)
        ]

    def detect_selective_search(self, image_fnames: Iterable[FilePath]) -> list[dict[str, Any]]:
        """`detect_windows` on the proposals of the module `selective_search_ijcv_with_python`, which needs MATLAB."""
        try:
            proposer = importlib.import_module("selective_search_ijcv_with_python")
        except ImportError as error:
            raise EngineError(f"{error}; install it, or give your own windows to detect_windows") from None
        paths = [os.path.abspath(name) for name in image_fnames]
        return self.detect_windows(zip(paths, proposer.get_windows(paths, cmd="selective_search_rcnn")))

    def crop(self, im: Array, window: Any) -> Array:
        """The window's pixels or, with a `context_pad`, the window and its context at the size of the net's input."""
        corners = np.asarray(window, np.float64)
        if corners.shape != (4,) or not np.isfinite(corners).all() or (corners[2:] < corners[:2]).any():
            raise DataError(f"the window {window} is not (ymin, xmin, ymax, xmax)")
        first, last = corners.reshape(2, 2)
        size = self.crop_dims[:2]
        if self.context_pad:
            # R-CNN counts both ends of a window in its extent, but leaves the last pixel out of the crop.
            half = (last - first + 1) / 2
            reach = half * (size / (size - 2 * self.context_pad))
            first, last = np.round(first + half - reach), np.round(first + half + reach)
        start, stop = np.clip([first, last], 0, im.shape[:2]).astype(int)
        visible = im[start[0] : stop[0], start[1] : stop[1]]
        if not visible.size:
            raise DataError(f"the window {window} covers no pixel of an image of shape {im.shape}")
        if not self.context_pad:
            return visible

        zoom = size / (last - first + 1)
        offset = np.round((start - first) * zoom).astype(int).clip(max=size - 1)
        height, width = np.round((stop - start + 1) * zoom).astype(int).clip(1, size - offset)
        canvas = np.full(self.crop_dims, self.crop_mean, np.float32)
        canvas[offset[0] :, offset[1] :][:height, :width] = io.resize_image(visible, (height, width))
        return canvas
