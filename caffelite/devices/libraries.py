"""cuDNN and cuBLAS through ctypes: loading, signatures and status checks."""

import ctypes
import functools
import importlib.metadata
import sys
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_double, c_int, c_int64, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

from ..errors import EngineError, logger
from . import cuda

_P = c_void_p
_BATCH = _P, c_int, c_int, c_int64  # of matrices: their address, type, and steps to the next column and matrix

# Each of these returns a status.
CUDNN_FUNCTIONS: dict[str, list[Any]] = {
    "cudnnCreate": [_P],
    "cudnnDestroy": [_P],
    "cudnnSetStream": [_P, _P],
    "cudnnCreateTensorDescriptor": [_P],
    "cudnnDestroyTensorDescriptor": [_P],
    "cudnnSetTensor4dDescriptor": [_P, c_int, c_int, c_int, c_int, c_int, c_int],
    "cudnnSoftmaxForward": [_P, c_int, c_int, _P, _P, _P, _P, _P, _P],
    "cudnnSoftmaxBackward": [_P, c_int, c_int, _P, _P, _P, _P, _P, _P, _P, _P],
    **{
        f"cudnn{verb}{kind}Descriptor": [_P]
        for verb in ("Create", "Destroy")
        for kind in ("Activation", "Pooling", "LRN")
    },
    "cudnnSetActivationDescriptor": [_P, c_int, c_int, c_double],
    "cudnnActivationForward": [_P] * 8,
    "cudnnActivationBackward": [_P] * 12,
    "cudnnSetPooling2dDescriptor": [_P, *[c_int] * 8],
    "cudnnPoolingForward": [_P] * 8,
    "cudnnPoolingBackward": [_P] * 12,
    "cudnnSetLRNDescriptor": [_P, c_int, c_double, c_double, c_double],
    "cudnnLRNCrossChannelForward": [_P, _P, c_int, *[_P] * 6],
    "cudnnLRNCrossChannelBackward": [_P, _P, c_int, *[_P] * 10],
    "cudnnBackendCreateDescriptor": [c_int, _P],
    "cudnnBackendDestroyDescriptor": [_P],
    "cudnnBackendSetAttribute": [_P, c_int, c_int, c_int64, _P],
    "cudnnBackendGetAttribute": [_P, c_int, c_int, c_int64, _P, _P],
    "cudnnBackendFinalize": [_P],
    "cudnnBackendExecute": [_P, _P, _P],
}
CUBLAS_FUNCTIONS: dict[str, list[Any]] = {
    "cublasCreate_v2": [_P],
    "cublasDestroy_v2": [_P],
    "cublasGetProperty": [c_int, _P],
    "cublasSetStream_v2": [_P, _P],
    "cublasSetWorkspace_v2": [_P, _P, c_size_t],
    "cublasSetMathMode": [_P, c_int],
    "cublasGemmEx": [_P, *[c_int] * 5, _P, *[_P, c_int, c_int] * 2, _P, _P, *[c_int] * 4],
    "cublasGemmStridedBatchedEx": [_P, *[c_int] * 5, _P, *_BATCH * 2, _P, *_BATCH, *[c_int] * 3],
}
CUBLASLT_FUNCTIONS: dict[str, list[Any]] = {
    "cublasLtCreate": [_P],
    "cublasLtMatmulDescCreate": [_P, c_int, c_int],
    "cublasLtMatrixLayoutCreate": [_P, c_int, *[c_int64] * 3],
    "cublasLtMatmulPreferenceCreate": [_P],
    **{f"cublasLt{kind}Destroy": [_P] for kind in ("", "MatmulDesc", "MatrixLayout", "MatmulPreference")},
    **{
        f"cublasLt{kind}SetAttribute": [_P, c_int, _P, c_size_t]
        for kind in ("MatmulDesc", "MatrixLayout", "MatmulPreference")
    },
    "cublasLtMatmulAlgoGetHeuristic": [*[_P] * 7, c_int, _P, _P],
    "cublasLtMatmul": [*[_P] * 14, c_size_t, _P],
}

# If cuDNN cannot find one of these by itself it aborts the process, so load them while a failure is an OSError.
_CUDNN_PARTS = ("graph", "ops", "cnn")
_CUDNN_FOR_TURING_ON = 91100


class StatusError(EngineError):
    """A library call returned a status other than success."""


class Library:
    """A loaded library whose functions raise when they fail."""

    def __init__(self, dll: ctypes.CDLL, functions: dict[str, list[Any]], status_text: str) -> None:
        self.dll = dll
        self._status_text = getattr(dll, status_text)
        self._status_text.restype = c_char_p
        for name, arguments in functions.items():
            function = getattr(dll, name)
            function.argtypes, function.restype, function.errcheck = arguments, c_int, self._check
            setattr(self, name, function)

    def __getattr__(self, name: str) -> Callable[..., int]:
        raise AttributeError(f"{name} has no signature in {__name__}")

    def _check(self, status: int, function: Any, _: Any) -> int:
        if status:
            raise StatusError(f"{function.__name__} failed: {self._status_text(status).decode()}")
        return status


class Resource:
    """A handle or descriptor, destroyed with the last reference to it. Pass it where the library wants the pointer."""

    def __init__(
        self, create: Callable[..., int], destroy: Callable[..., int], *arguments: int, after: Sequence[int] = ()
    ) -> None:
        self._as_parameter_ = c_void_p()
        create(*arguments, ctypes.byref(self._as_parameter_), *after)
        # At exit CUDA may already be gone, and the process's end frees everything anyway.
        weakref.finalize(self, destroy, self._as_parameter_).atexit = False

    @property
    def address(self) -> int:
        return self._as_parameter_.value or 0


def _locate(name: str) -> Path:
    from cuda.pathfinder import load_nvidia_dynamic_lib  # comes with CuPy

    return Path(load_nvidia_dynamic_lib(name).abs_path)


@functools.cache
def cudnn() -> Library:
    try:
        path = _locate("cudnn")
        for part in _CUDNN_PARTS:
            ctypes.CDLL(str(path.with_name(path.name.replace("cudnn", f"cudnn_{part}", 1))))
        return Library(ctypes.CDLL(str(path)), CUDNN_FUNCTIONS, "cudnnGetErrorString")
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise _missing("cuDNN 9", error) from None


def why_no_cudnn() -> str:
    """Empty if it can run on the chosen GPU. Otherwise the other engines do its work, after one notice."""
    return _why_no_cudnn(cuda.chosen_chip())


@functools.cache
def _why_no_cudnn(chip: cuda.Chip) -> str:
    try:
        cudnn()
    except EngineError as error:
        reason = str(error)
    else:
        dropped = chip.capability < cuda.TURING and cudnn().dll.cudnnGetVersion() >= _CUDNN_FOR_TURING_ON
        reason = f"cuDNN {cudnn_version()} has dropped the {chip.name}; 9.10 still runs on it" * dropped
    if reason:
        logger.warning("The CAFFE and FUSED engines will run alone, and most convolutions slowly: %s", reason)
    elif clash := cudnn_clash():
        logger.warning("%s", clash)
    return reason


def cudnn_clash() -> str:
    wheels = "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"
    if not all(next(iter(importlib.metadata.distributions(name=name)), None) for name in wheels):
        return ""
    return (
        f"{' and '.join(wheels)} are both installed, and overwrite each other's files: "
        "uninstall both, and install the one that suits CuPy and any PyTorch"
    )


@functools.cache
def cublas() -> Library:
    try:
        return Library(ctypes.CDLL(str(_locate("cublas"))), CUBLAS_FUNCTIONS, "cublasGetStatusName")
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise _missing("cuBLAS", error) from None


@functools.cache
def cublaslt() -> Library:
    try:
        return Library(ctypes.CDLL(str(_locate("cublasLt"))), CUBLASLT_FUNCTIONS, "cublasLtGetStatusName")
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise _missing("cuBLASLt", error) from None


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", _P),
        ("attributes", _P),
        ("attribute_count", c_uint),
    )


@functools.cache
def fits_cluster(function: Any, threads: int) -> bool:
    """Whether the GPU can place one cluster of a kernel that declares its size. Small GPUs and MIG slices may not."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    clusters, config = c_int(), _LaunchConfig((8, 1, 1), (threads, 1, 1))  # every cluster's size divides 8
    status = driver.cuOccupancyMaxActiveClusters(ctypes.byref(clusters), _P(function.ptr), ctypes.byref(config))
    return not status and clusters.value > 0


def _missing(library: str, cause: Exception) -> EngineError:
    first_line = str(cause).partition("\n")[0]
    return EngineError(f"{library} cannot be loaded ({first_line}): {cuda.INSTALL_HINT}")


def cudnn_version() -> str:
    number = cudnn().dll.cudnnGetVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def cublas_version() -> str:
    parts = [c_int() for _ in range(3)]
    for index, part in enumerate(parts):
        cublas().cublasGetProperty(index, ctypes.byref(part))
    return ".".join(str(part.value) for part in parts)
