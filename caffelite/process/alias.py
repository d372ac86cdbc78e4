"""Making `import caffe` give caffelite."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..errors import CaffeliteError

_PACKAGE = "caffelite"

# With pycaffe loaded, `import PIL` is enough for `PIL.Image`, and scripts count on that. It loads parts of scikit-image
# and SciPy too, but those packages now load theirs when asked.
_LOADED_BY_PYCAFFE = (
    *(f"PIL.{name}" for name in ("Image", "ImageChops", "ImageColor", "ImageFile", "ImageSequence", "PngImagePlugin")),
    "concurrent.futures",
    "google.protobuf.text_format",
    "urllib.request",
)


def install_as_caffe() -> None:
    """Make `caffe` and its submodules other names for caffelite's, here and in `multiprocessing` children.

    This wins over any Caffe on `sys.path`. Call it before anything imports `caffe`.
    """
    package = sys.modules[_PACKAGE]
    present = sys.modules.get("caffe") or package
    if present is not package:
        raise CaffeliteError(f"{present!r} is already imported; call install_as_caffe() before `import caffe`")
    sys.modules["caffe"] = package
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        repeat_in_children(install_as_caffe)
        for name in _LOADED_BY_PYCAFFE:
            importlib.import_module(name)


class _AliasFinder:
    """Without this, `import caffe.io` would find our file and run it again as a second module."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] == "caffe" and importlib.util.find_spec(_own_name(name)):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        # An import gives whatever it finds here afterwards, so the real module keeps its own name and spec.
        sys.modules[placeholder.__name__] = importlib.import_module(_own_name(placeholder.__name__))


_FINDER = _AliasFinder()


def _own_name(alias: str) -> str:
    if alias == "caffe.model_libs":  # SSD's scripts expect it there; users keep their own copy on the path
        return "model_libs"
    return f"{_PACKAGE}{alias.removeprefix('caffe')}"


class _CalledWhenUnpickled:
    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return self.function, ()


def repeat_in_children(function: Callable[[], None]) -> None:
    """A spawned child is a new interpreter. It loads a dict from its parent before it imports the script again."""
    from multiprocessing import spawn

    earlier = spawn.get_preparation_data

    def preparation_data(name: str) -> dict[str, Any]:
        return {**earlier(name), f"caffelite.{function.__name__}": _CalledWhenUnpickled(function)}

    spawn.get_preparation_data = preparation_data
