"""The process-wide choice between CPU and GPU."""

import operator

from . import cuda, libraries

_gpu_mode = False


def gpu_mode() -> bool:
    return _gpu_mode


def set_mode_cpu() -> None:
    """Run every net's next passes on the CPU. This is the default."""
    global _gpu_mode
    _gpu_mode = False


def set_mode_gpu() -> None:
    """Run every net's next passes on the GPU. If that cannot work, raise an EngineError that says what to install."""
    global _gpu_mode
    check_gpu()
    _gpu_mode = True


def check_gpu() -> None:
    cuda.chosen_chip()
    libraries.cublas()
    libraries.why_no_cudnn()


def set_device(index: int) -> None:
    """Choose the GPU. A process uses one, so call this before the first pass on it."""
    cuda.select_device(operator.index(index))


def synchronize() -> None:
    """Wait for the passes queued on the GPU, and raise any error that they met, such as a bad label."""
    cuda.synchronize()
