"""Image files to and from (channels, height, width) arrays of bytes in BGR order, as Caffe's OpenCV has them."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from ..devices.formats import Array, Shape
from ..errors import DataError, ModelError
from .jpeg import Canvas, plain_header
from .lists import reason
from .pnm import decode_pnm
from .resize import resize

Colours = Literal["colour", "grey", "as stored"]

# Named, because Pillow would hand some other formats to outside programs.
_FORMATS = "JPEG", "PNG", "BMP", "PPM", "TIFF", "GIF", "WEBP", "JPEG2000", "SUN"
ENCODINGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("jpg", "jpeg", "jpe"), {"format": "JPEG", "quality": 95}),  # noqa: RUF024
    **dict.fromkeys(("tif", "tiff"), {"format": "TIFF", "compression": "tiff_lzw"}),  # noqa: RUF024
    **dict.fromkeys(("ppm", "pgm", "pnm"), {"format": "PPM"}),  # noqa: RUF024
    "png": {"format": "PNG", "compress_level": 1},
    "bmp": {"format": "BMP"},
    "webp": {"format": "WEBP", "lossless": True},
}
MOST_PIXELS = 2**27
_ORIENTATION_TAG = 0x112
_GREY_MODES = "1", "L", "LA", "I", "I;16", "I;16L", "I;16B"


def checked_size(height: int, width: int, names: str) -> tuple[int, int] | None:
    """The size to resize to, or None if both settings are 0."""
    if (height or width) and not (height > 0 and width > 0 and height * width <= MOST_PIXELS):
        raise ModelError(f"{names} are {height} and {width}; set both or neither, for at most {MOST_PIXELS} pixels")
    return (height, width) if height else None


def read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (OSError, ValueError) as error:
        raise DataError(f"the image cannot be read: {reason(error)}") from None


def load_image(path: str, colours: Colours, size: tuple[int, int] | None = None, canvas: Canvas | None = None) -> Array:
    """Errors do not name the file: the caller knows how the user spelt it, and where."""
    image = decode_image(read_bytes(path), colours, canvas)
    return resize(image, *size) if size else image


def _damage(error: Exception) -> DataError:
    return DataError(f"the image is damaged or truncated: {reason(error)}")


@contextlib.contextmanager
def _decoding(content: bytes) -> Iterator[None]:
    from PIL import UnidentifiedImageError

    try:
        yield
    except UnidentifiedImageError:
        raise DataError(f"is not an image in a known format; it starts with {content[:24]!r}") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise _damage(error) from None


def decoded_shape(stored: Shape, colours: Colours) -> Shape:
    return stored if colours == "as stored" else (3 if colours == "colour" else 1, *stored[1:])


def decode_image(content: bytes, colours: Colours, canvas: Canvas | None = None) -> Array:
    """The result may be a strided view, or the canvas's planes if it is a JPEG of their shape.

    Only "as stored" keeps an alpha channel, and it ignores EXIF orientation.
    """
    if header := plain_header(content, heeds_exif=colours != "as stored"):
        shape = decoded_shape(header[0], colours)
        try:
            return (canvas if canvas and canvas.planes.shape == shape else Canvas.of_shape(shape)).decode(content)
        except (OSError, ValueError) as error:
            raise _damage(error) from None
    from PIL import Image

    with _decoding(content):
        if (pnm := decode_pnm(content)) is not None:
            if len(pnm) == 3:
                return _grey(pnm, "PPM") if colours == "grey" else pnm
            return np.broadcast_to(pnm, (3 if colours == "colour" else 1, *pnm.shape[1:]))
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        pixels = _pixels(image, colours)
    return pixels if colours == "as stored" else _upright(pixels, image)


def decode_label_map(content: bytes) -> Array:
    """The numbers as they are stored, shaped (1, height, width): a palette's indices, and all of 16 or 32 bits."""
    from PIL import Image

    with _decoding(content):
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        stretch = _stretch(image)
        planes = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    if planes.dtype == bool:
        planes = planes.astype(np.uint8)
    colours = planes[: 1 if image.mode in ("LA", "PA") else 3]
    if len(colours) > 1 and (coloured := (colours != colours[0]).any(axis=0)).any():
        y, x = np.argwhere(coloured)[0]
        raise DataError(
            f"holds the colour {tuple(colours[:, y, x].tolist())} at row {y}, column {x}; "
            "a label map holds class numbers, in grey or as a palette's indices"
        )
    return _upright(planes[:1] if stretch == 1 else np.rint(planes[:1] / stretch).astype(np.int32), image)


def _stretch(image: Any) -> float:
    """The factor by which Pillow will bring the samples to the full range of 8 or 16 bits."""
    if not image.tile:
        return 1
    decoder, _, _, arguments = image.tile[0]
    if decoder in ("ppm", "ppm_plain") and image.mode != "1":
        return (65535 if image.mode == "I" else 255) / arguments[-1]
    packing = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return {"L;2": 85, "L;4": 17}.get(str(packing)[:3], 1)


def extension_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


def encode_image(image: Array, extension: str, **options: Any) -> bytes:
    """`options` are Pillow's, and replace those in ENCODINGS."""
    from PIL import Image

    content = io.BytesIO()
    try:
        pixels = image[0] if len(image) == 1 else image[::-1].transpose(1, 2, 0)
        Image.fromarray(pixels).save(content, **ENCODINGS[extension] | options)
    except (OSError, ValueError) as error:
        raise DataError(f"the image cannot be encoded as {extension}: {reason(error)}") from None
    return content.getvalue()


def _pixels(image: Any, colours: Colours) -> Array:
    if colours == "grey" and image.mode == "RGB":
        image.draft("L", None)  # a JPEG's own luminance
    if image.mode == "F":
        raise ValueError("its samples are floating-point numbers")
    alpha = image.mode in ("LA", "PA", "RGBA") or (image.mode in ("P", "RGB") and "transparency" in image.info)
    if image.mode == "RGBA" and image.format == "TIFF":  # libtiff gives OpenCV colours multiplied by their alpha
        image = image.convert("RGBa")
    if alpha and colours == "as stored":
        return np.asarray(_in_mode(image, "RGBA")).transpose(2, 0, 1)[[2, 1, 0, 3]]
    if image.mode in _GREY_MODES:
        deep = image.mode.startswith("I")
        grey = (np.asarray(image) >> 8).astype(np.uint8) if deep else np.asarray(_in_mode(image, "L"))
        return np.broadcast_to(grey, (3 if colours == "colour" else 1, *grey.shape))
    if image.mode == "CMYK":
        light = 255 - np.asarray(image).transpose(2, 0, 1).astype(np.int32)
        bgr = (light[3] - ((255 - light[2::-1]) * light[3] >> 8)).astype(np.uint8)
    else:
        bgr = np.asarray(_in_mode(image, "RGBA" if alpha else "RGB")).transpose(2, 0, 1)[2::-1]
    return _grey(bgr, image.format) if colours == "grey" else bgr


def _in_mode(image: Any, mode: str) -> Any:
    return image if image.mode.upper() == mode else image.convert(mode)


def _grey(bgr: Array, format: str) -> Array:
    """ITU-R 601 luminance. libpng rounds down, and OpenCV's other readers to the nearest."""
    blue, green, red = bgr.astype(np.int32)
    if format == "PNG":
        return (3737 * blue + 19234 * green + 9797 * red >> 15).astype(np.uint8)[None]
    return (1868 * blue + 9617 * green + 4899 * red + 8192 >> 14).astype(np.uint8)[None]


def _upright(pixels: Array, image: Any) -> Array:
    from PIL import Image

    orientation = 1
    if "exif" in image.info and image.format in ("JPEG", "MPO", "PNG", "WEBP"):
        with contextlib.suppress(Exception):  # cameras write damaged tags beside sound pixels
            tags = Image.Exif()
            tags.load(image.info["exif"])
            orientation = tags.get(_ORIENTATION_TAG, 1)
    if orientation in (5, 6, 7, 8):
        pixels = pixels.transpose(0, 2, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, :, ::-1]
    return pixels[:, ::-1] if orientation in (3, 4, 7, 8) else pixels
