"""Everything that we ask of CuPy apart from array maths. CuPy is imported on first use.

Work goes to CuPy's current stream, so it is ordered with the user's own CuPy and PyTorch work.
"""

import contextlib
import functools
import os
import platform
import shutil
import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import EngineError, OutOfGpuMemoryError
from . import faults, head_starts
from .formats import Array
from .interrupts import uninterrupted

INSTALL_HINT = (
    'install caffelite with its cuda12 or cuda13 extra (in a clone: pip install ".[cuda12]"), '
    "whichever CUDA version nvidia-smi shows; a card from before 2018 (capability under 7.5) needs cuda12"
)
TURING = 7, 5  # CUDA 13, and cuDNN from 9.11, have dropped the cards before it
_DLPACK_GPUS = 2, 13  # CUDA's memory, and its managed memory

# cuDNN and cuBLAS handles must not be used by two threads at once, nor the device be waited for during a capture.
launch_lock = threading.RLock()

_device_index = 0
_in_use = False


@dataclass(frozen=True)
class Chip:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    memory: int
    shared_memory: int = 48 << 10  # the most that one block can ask for


@functools.cache
def cupy() -> Any:
    try:
        with uninterrupted():
            import cupy
    except ImportError as error:
        advice = f"the GPU needs CuPy, which cannot be imported ({error}): {INSTALL_HINT}"
        raise EngineError(_why_no_extra_would_help() or advice) from None
    return cupy


def _why_no_extra_would_help() -> str:
    if platform.system() == "Darwin":
        return "the GPU engines need NVIDIA's CUDA, which macOS does not have"
    is_arm = platform.machine().lower().startswith(("arm", "aarch"))
    if is_arm and not (shutil.which("nvidia-smi") or os.path.exists("/etc/nv_tegra_release")):  # a Jetson has that
        return "the GPU engines need an NVIDIA GPU, and this machine has no driver for one"
    return ""


def device_count() -> int:
    runtime = cupy().cuda.runtime
    try:
        return runtime.getDeviceCount()
    except RuntimeError as error:
        raise EngineError(
            f"no usable GPU was found ({error}): install or update the NVIDIA driver, and check that nvidia-smi runs"
        ) from None


def describe(index: int) -> Chip:
    if not 0 <= index < device_count():
        raise EngineError(f"there is no GPU {index}: {device_count()} found, numbered from 0")
    found = cupy().cuda.runtime.getDeviceProperties(index)
    capability = found["major"], found["minor"]
    sizes = found["multiProcessorCount"], found["totalGlobalMem"], found["sharedMemPerBlockOptin"]
    return Chip(found["name"].decode(), capability, *sizes)


@functools.cache
def chip() -> Chip:
    activate()
    return chosen_chip()


def chosen_chip() -> Chip:
    """As `chip`, but the choice stays open. Raises if the installed CUDA cannot drive it."""
    found = describe(_device_index)
    if found.capability < TURING and cupy().cuda.runtime.runtimeGetVersion() >= 13000:
        raise EngineError(f"CUDA 13 has dropped the {found.name}: uninstall cupy-cuda13x, and {INSTALL_HINT}")
    return found


def card_identity() -> tuple[str, str]:
    """The same in two processes only if they use the same card."""
    return socket.gethostname(), cupy().cuda.runtime.deviceGetPCIBusId(_device_index)


def device_index() -> int:
    return _device_index


def select_device(index: int) -> None:
    global _device_index
    describe(index)
    if _in_use and index != _device_index:
        raise EngineError(f"cannot move to GPU {index}: this process already uses GPU {_device_index}")
    _device_index = index


def activate() -> None:
    """CUDA's current device belongs to the thread, so each entry point sets it."""
    global _in_use
    if not _in_use:
        device_count()
        _in_use = True
    cupy().cuda.runtime.setDevice(_device_index)


def stream() -> int:
    return cupy().cuda.get_current_stream().ptr


def synchronize() -> None:
    if _in_use:
        _wait_for_device()
        faults.raise_reported()


def _wait_for_device() -> None:
    with launch_lock:
        activate()
        cupy().cuda.runtime.deviceSynchronize()


def wait_for_stream() -> None:
    """For this thread's own passes, and not for other streams'."""
    activate()
    cupy().cuda.get_current_stream().synchronize()
    faults.raise_reported()


def zeros(count: int, dtype: str) -> Array:
    activate()
    try:
        return cupy().zeros(count, dtype)
    except MemoryError:
        raise OutOfGpuMemoryError(f"the GPU has no room for {count * np.dtype(dtype).itemsize} more bytes") from None


def address(array: Array) -> int:
    return array.data.ptr


def upload(target: Array, source: Array) -> None:
    activate()
    target.set(source)


def download(target: Array, source: Array) -> None:
    activate()
    source.get(out=target)


def timed_event() -> Any:
    activate()
    event = cupy().cuda.Event()
    event.record()
    return event


def ms_between(start: Any, end: Any) -> float:
    end.synchronize()
    return cupy().cuda.get_elapsed_time(start, end)


def pinned_bytes(count: int) -> Array:
    """Host memory that the GPU can copy from while the host goes on."""
    activate()
    try:
        return np.frombuffer(cupy().cuda.alloc_pinned_memory(count), np.uint8, count)
    except (MemoryError, RuntimeError) as error:
        raise EngineError(f"the host cannot pin {count} more bytes for the GPU ({error})") from None


class Shuttle:
    """Pinned memory through which values pass, to the GPU or from it."""

    def __init__(self, size: int) -> None:
        self.memory = pinned_bytes(size)
        self._address, self._used = self.memory.ctypes.data, cupy().cuda.Event(disable_timing=True)

    def queue(self, device_address: int, size: int, up: bool) -> None:
        runtime, stream = cupy().cuda.runtime, cupy().cuda.get_current_stream()
        if up:
            runtime.memcpyAsync(device_address, self._address, size, runtime.memcpyHostToDevice, stream.ptr)
        else:
            runtime.memcpyAsync(self._address, device_address, size, runtime.memcpyDeviceToHost, stream.ptr)
        self._used.record(stream)

    def wait(self) -> None:
        """Until the copy that was queued last is done."""
        self._used.synchronize()


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """The work inside waits for no other stream's, and is done at the end."""
    activate()
    with cupy().cuda.Stream(non_blocking=True) as own:
        try:
            yield
        finally:
            own.synchronize()


def on_gpu(array: Any) -> Array | None:
    """Any library's array as CuPy's, with no copy, and ready for the current stream. None if it is not on our GPU."""
    try:
        kind, index = array.__dlpack_device__()
    except (AttributeError, BufferError):  # JAX's answer for an array that is spread over several
        return None
    if kind not in _DLPACK_GPUS or index != _device_index:
        return None
    activate()
    if isinstance(array, cupy().ndarray):
        return array
    if hasattr(array, "detach"):  # PyTorch exports nothing that needs a gradient, and NumPy's types lack bfloat16
        array = array.detach().float() if "bfloat16" in str(array.dtype) else array.detach()
    return cupy().from_dlpack(array)


def record_event() -> Any:
    """Marks the work queued so far. The event's `synchronize` sleeps until that is done, without the GIL."""
    event = cupy().cuda.Event(block=True, disable_timing=True)
    event.record()
    return event


@functools.cache
def _upload_stream() -> Any:
    return cupy().cuda.Stream(non_blocking=True)


def upload_ahead(target: Array, pinned: Array, after: Any) -> None:
    """Copy once the event `after` has passed, beside the work queued since. Later work waits; the host does not."""
    activate()
    side = _upload_stream()
    side.wait_event(after)
    target.data.copy_from_host_async(pinned.ctypes.data, pinned.nbytes, side)
    cupy().cuda.get_current_stream().wait_event(side.record())


@functools.cache
def _stream_beside() -> Any:
    return cupy().cuda.Stream(non_blocking=True, priority=-3)  # ahead of the net, which will soon wait for its work


def beside() -> Any:
    """In a `with` of this, the thread's work goes to a stream that is not ordered with the nets'."""
    activate()
    return _stream_beside()


def fill_bytes(array: Array, byte: int) -> None:
    array.data.memset_async(byte, array.nbytes)


def clear(array: Array) -> None:
    fill_bytes(array, 0)


def view_owned_by(owner: object, array: Array) -> Array:
    """A view of `array` that keeps `owner` alive, as does every view or DLPack export made from it."""
    memory = cupy().cuda.UnownedMemory(address(array), array.nbytes, owner, _device_index)
    return cupy().ndarray(array.shape, array.dtype, cupy().cuda.MemoryPointer(memory, 0))


def new_fault(describe_value: Callable[[float], str]) -> faults.Fault:
    activate()
    record = np.frombuffer(cupy().cuda.alloc_pinned_memory(16), np.float64, 2)
    record[:] = 0
    return faults.Fault(record, describe_value, _wait_for_device)


def compile_function(source: str, name: str) -> Any:
    """One instance of a kernel template. CuPy keeps the binary in its disk cache."""
    activate()
    module = cupy().RawModule(code=head_starts.with_waits(source), options=("--std=c++17",), name_expressions=[name])
    kernel = module.get_function(name).kernel
    head_starts.waiting_kernels[kernel.ptr] = kernel
    return kernel


def allow_shared_memory(function: Any, size: int) -> None:
    """Without this a block gets at most 48 KiB."""
    driver = cupy().cuda.driver
    driver.funcSetAttribute(function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, size)


def resident_blocks(function: Any, threads: int, shared: int) -> int:
    """How many blocks of a kernel the GPU can run at once."""
    each = cupy().cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.ptr, threads, shared)
    return each * chip().multiprocessors


def capture(work: Callable[[], object]) -> Callable[[], None]:
    """Record `work` as a CUDA graph without running it; return what launches the graph."""
    runtime = cupy().cuda.runtime
    with cupy().cuda.Stream(non_blocking=True) as recorder, contextlib.ExitStack() as ending:
        runtime.streamBeginCapture(recorder.ptr)  # the default stream cannot be captured
        try:
            work()
        finally:
            ending.callback(runtime.graphDestroy, graph := runtime.streamEndCapture(recorder.ptr))
        if chip().capability >= (9, 0) and runtime.driverGetVersion() >= head_starts.OLDEST_DRIVER:
            head_starts.give_head_starts(graph)
        executable = runtime.graphInstantiate(graph)

    def launch() -> None:
        runtime.graphLaunch(executable, stream())

    weakref.finalize(launch, runtime.graphExecDestroy, executable).atexit = False
    return launch


class Lanes:
    """Streams that branch from the current one, which is lane 0, until `join`."""

    def __init__(self) -> None:
        self._streams = {0: cupy().cuda.get_current_stream()}
        self._start = self._streams[0].record()

    def run(self, lane: int, after: Sequence[Any], work: Callable[[], None]) -> Any:
        """Queue work behind the given marks, and return its own."""
        if lane not in self._streams:
            self._streams[lane], after = cupy().cuda.Stream(non_blocking=True), [self._start, *after]
        with self._streams[lane] as lane_stream:
            for mark in after:
                lane_stream.wait_event(mark)
            work()
            return lane_stream.record()

    def join(self) -> None:
        for lane_stream in list(self._streams.values())[1:]:
            self._streams[0].wait_event(lane_stream.record())
