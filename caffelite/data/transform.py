"""A TransformationParameter at work: crop, mirror, then (pixel - mean) * scale."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..devices.formats import Array, Element, Shape
from ..devices.launch import Function
from ..devices.tensor import Tensor
from ..errors import DataError, ModelError
from ..proto import weights
from ..proto.schema import enum_name
from .draws import Purpose, draws
from .jpeg import planes_of
from .lists import Label, check_labels
from .slot import Layout, Slot
from .workers import Workers

_WARP = 32
_BYTES_PER_JOB = 3 << 20  # a smaller copy is not worth another thread
_SSD_FIELDS = "resize_param", "noise_param", "distort_param", "expand_param", "emit_constraint", "crop_h", "crop_w"


def read_mean(settings: Any) -> Array:
    """Shaped (channels, height, width); from `mean_value`, with sizes of 1."""
    if not settings.HasField("mean_file"):
        return np.array(list(settings.mean_value) or [0.0]).reshape(-1, 1, 1)
    if settings.mean_value:
        raise ModelError("give mean_file or mean_value, not both")
    mean = weights.read_blob_file(settings.mean_file)
    if not mean.size or math.prod(mean.shape[:-3]) != 1:
        raise ModelError(f"{settings.mean_file}: has shape {mean.shape}; a mean is one image")
    return mean.reshape((1, 1, 1, *mean.shape)[-3:])


def _crop_shape(settings: Any) -> tuple[int, int] | None:
    height, width = settings.crop_h, settings.crop_w
    if (height or width) and (settings.crop_size or not (height and width)):
        raise ModelError(f"crop_h and crop_w are {height} and {width}; give both of them, or crop_size")
    return (settings.crop_size,) * 2 if settings.crop_size else (height, width) if height else None


class Transform:
    """`pack` runs on the reader's thread. It leaves the arithmetic to `on_host` or `on_gpu`, so that bytes travel."""

    def __init__(
        self, settings: Any, training: bool, element: Element, labelled: bool, augmented: bool = False
    ) -> None:
        if not augmented and (unread := [name for name in _SSD_FIELDS if settings.HasField(name)]):
            raise ModelError(f"transform_param has {', '.join(unread)}, which only AnnotatedData reads")
        self.crop: int = settings.crop_size
        self.crop_shape = _crop_shape(settings)
        self.mirror: bool = settings.mirror
        self.scale: float = settings.scale
        self._rgb = enum_name(settings, "color_order") == "RGB"
        mean = read_mean(settings)
        self.mean = (self.ordered(mean) if settings.mean_file else mean).astype(element.storage)
        self.mean_file: str = settings.mean_file
        self.element = element
        self.training, self._labelled = training, labelled
        self._mean_tensor = Tensor(element)
        self._mean_tensor.resize(self.mean.size)
        self._mean_tensor.expose(gpu=False)[: self.mean.size] = self.mean.ravel()
        self._kernels: dict[Any, Function] = {}

    def ordered(self, image: Array) -> Array:
        """With its channels as the net wants them. Files and records give three as BGR."""
        return image[::-1] if self._rgb and len(image) == 3 else image

    def cropped(self, shape: Shape) -> Shape:
        """What becomes of an image, or of a batch."""
        return (*shape[:-2], *self.crop_shape) if self.crop_shape else shape

    def check(self, shape: Shape, place: str) -> None:
        if (crop := self.crop_shape) and (crop[0] > shape[1] or crop[1] > shape[2]):
            setting = f"crop_size {self.crop}" if self.crop else f"crop_h {crop[0]} and crop_w {crop[1]}"
            raise DataError(f"{place}: is {shape[1]} high and {shape[2]} wide, too small for {setting}")
        self.check_mean(shape, place)

    def check_mean(self, shape: Shape, place: str) -> None:
        if self.mean_file and self.mean.shape != shape:
            raise DataError(f"{place}: has shape {shape}, but the mean in {self.mean_file} has {self.mean.shape}")
        if len(self.mean) not in (1, shape[0]):
            raise DataError(f"{place}: has {shape[0]} channels, but there are {len(self.mean)} of mean_value")

    def check_labels(self, labels: Sequence[Label] | Array, place: Callable[[int], str]) -> None:
        if self._labelled:
            check_labels(labels, self.element.storage, place)

    def pack(
        self,
        images: Sequence[Array],
        labels: Sequence[Label],
        place: Callable[[int], str],
        random: Array,
        slot: Slot,
        workers: Workers,
    ) -> None:
        """Fill a slot with the pixels, each image's window (top, left, mirror flag), and the labels."""
        checked = self.labels(labels, place)
        windows = self.choose_windows([image.shape for image in images], place, random)
        self.store(images, windows, checked, slot, workers)

    def labels(self, labels: Sequence[Label], place: Callable[[int], str]) -> Array:
        """A batch's, checked. Without a top for them they are zeros, since their lengths may differ."""
        self.check_labels(labels, place)
        return np.asarray(labels) if self._labelled else np.zeros(len(labels))

    def choose_windows(self, shapes: Sequence[Shape], place: Callable[[int], str], random: Array) -> Array:
        """The first half of `pack`, for labels that depend on the windows."""
        distinct = dict.fromkeys(shapes)
        for shape in distinct:
            self.check(shape, place(shapes.index(shape)))
            if self.cropped(shape) != self.cropped(shapes[0]):
                cure = "resize or crop them" if shape[0] == shapes[0][0] else "set force_color or force_gray"
                raise DataError(
                    f"{place(shapes.index(shape))}: has shape {shape}, but {place(0)} in the same batch has "
                    f"{shapes[0]}; {cure}, or use a batch_size of 1"
                )
        return self._windows(np.array(list(distinct) if len(distinct) == 1 else shapes)[:, 1:], random)

    def store(self, images: Sequence[Array], chosen: Array, labels: Array, slot: Slot, workers: Workers) -> None:
        """The second half. The labels may have any shape."""
        if self.crop_shape and len({image.shape for image in images}) > 1:
            height, width = self.crop_shape
            images = [image[:, y : y + height, x : x + width] for image, (y, x, _) in zip(images, chosen.tolist())]
            chosen = chosen * (0, 0, 1)
        dtype = np.result_type(*{image.dtype for image in images})
        pixels, windows, packed_labels = slot.lay_out(
            ((len(images), *images[0].shape), dtype), *self.after_pixels(len(images), np.shape(labels))
        )
        windows[...], packed_labels[...] = chosen, labels
        step = -(-len(images) // max(pixels.nbytes // _BYTES_PER_JOB, 1))

        def copy(at: int) -> None:
            np.concatenate(images[at : at + step], out=pixels[at : at + step].reshape(-1, *pixels.shape[2:]))

        workers.map(copy, range(0, len(images), step))

    def after_pixels(self, count: int, labels: Shape) -> Layout:
        """A slot holds the pixels, as planes in the files' order or as a JPEG decoder's words, and then these."""
        return ((count, 3), np.int32), (labels, self.element.storage)

    def planes(self, pixels: Array) -> Array:
        """A slot's pixels as a view for `on_host` and `on_gpu`, with the channels as the net wants them."""
        planes = planes_of(pixels)
        return planes[:, ::-1] if self._rgb and planes.shape[1] == 3 else planes

    def random_numbers(self, seed: int, first: int, count: int) -> Array:
        """One for each image, if any are needed."""
        needed = self.mirror or (self.crop_shape and self.training)
        return draws(seed, Purpose.WINDOW, first, count) if needed else np.zeros(count, np.int64)

    def _windows(self, sizes: Array, random: Array) -> Array:
        windows = np.zeros((len(random), 3), np.int32)
        if self.crop_shape and self.training:
            windows[:, :2] = (random[:, None] >> np.array([1, 32]) & 0x7FFFFFFF) % (sizes - self.crop_shape + 1)
        elif self.crop_shape:
            windows[:, :2] = (sizes - self.crop_shape) // 2
        if self.mirror:
            windows[:, 2] = random & 1
        return windows

    def on_host(self, pixels: Array, windows: Array, out: Array) -> None:
        with np.errstate(all="ignore"):
            if self.crop_shape or self.mirror:
                mean, (height, width) = np.broadcast_to(self.mean, pixels.shape[1:]), out.shape[2:]
                for image, (y, x, mirror), target in zip(pixels, windows.tolist(), out):
                    window = np.s_[:, y : y + height, x : x + width]
                    np.subtract(image[window], mean[window], out=target[..., ::-1] if mirror else target)
            else:
                np.subtract(pixels, self.mean, out=out)
            if self.scale != 1:
                out *= self.scale

    def on_gpu(self, pixels: Array, windows: Array, out: Array) -> None:
        if pixels.dtype not in self._kernels:
            source = "unsigned char" if pixels.dtype == np.uint8 else "float"
            self._kernels[pixels.dtype] = Function(__file__, "transform_images", source, self.element)
        count, channels, height, width = self.cropped(pixels.shape)
        mean = self._mean_tensor.read(self._mean_tensor.plain(gpu=True))
        steps = [step // self.mean.itemsize * (size > 1) for step, size in zip(self.mean.strides, self.mean.shape)]
        own_steps = [step // pixels.itemsize for step in pixels.strides]
        arguments = pixels, windows, mean, out, channels, height, width, *own_steps, *steps, self.scale
        self._kernels[pixels.dtype].over(count * channels * height * _WARP, *arguments)()
