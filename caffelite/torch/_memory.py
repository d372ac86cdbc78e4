"""PyTorch's views of our memory, and the order of its work and ours."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from ..devices import cuda
from ..devices.formats import Array, Shape

_last_stream: Any = None


def as_tensor(flat: Array, shape: Shape, gpu: bool) -> Any:
    """Without a copy."""
    array = flat[: math.prod(shape)]
    with torch.inference_mode(False):  # or it could never be written outside that mode
        return (torch.from_dlpack(array) if gpu else torch.from_numpy(array)).view(shape)


def is_gpu(device: Any) -> bool:
    return device.type == "cuda"


@contextlib.contextmanager
def on_stream(device: Any) -> Iterator[None]:
    """Our work joins PyTorch's current stream. Calls share memory, so one on another stream waits for the last."""
    global _last_stream
    if not is_gpu(device):
        yield
        return
    with cuda.launch_lock, torch.cuda.device(device):
        cuda.activate()
        stream, kind = torch.cuda.current_stream(), cuda.cupy().cuda.Stream
        if _last_stream is not None and _last_stream != stream:
            stream.wait_stream(_last_stream)
        _last_stream = stream
        with kind.from_external(_Handle(stream.cuda_stream)) if stream.cuda_stream else kind.null:
            yield


class _Handle:
    """Older PyTorch streams lack this protocol."""

    def __init__(self, address: int) -> None:
        self._address = address

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._address
