"""OpenCV's backends and targets."""

from ..devices import mode
from ..errors import EngineError, logger

DNN_BACKEND_DEFAULT, DNN_BACKEND_HALIDE, DNN_BACKEND_INFERENCE_ENGINE, DNN_BACKEND_OPENCV = range(4)
DNN_BACKEND_VKCOM, DNN_BACKEND_CUDA, DNN_BACKEND_WEBNN, DNN_BACKEND_TIMVX, DNN_BACKEND_CANN = range(4, 9)
DNN_TARGET_CPU, DNN_TARGET_OPENCL, DNN_TARGET_OPENCL_FP16, DNN_TARGET_MYRIAD, DNN_TARGET_VULKAN = range(5)
DNN_TARGET_FPGA, DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16, DNN_TARGET_HDDL, DNN_TARGET_NPU = range(5, 10)
DNN_TARGET_CPU_FP16 = 10

CUDA_TARGETS = DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16


def _why_no_gpu() -> str:
    try:
        mode.check_gpu()
    except EngineError as error:
        return str(error)
    return ""


def check_backend(backend: int) -> None:
    if backend not in range(DNN_BACKEND_CANN + 1):
        raise EngineError(f"the backend is {backend!r}; it must be one of the DNN_BACKEND_ constants")


def usable_target(target: int) -> int:
    """The CPU, with a notice, in place of a target that is not there."""
    if target not in range(DNN_TARGET_CPU_FP16 + 1):
        raise EngineError(f"the target is {target!r}; it must be one of the DNN_TARGET_ constants")
    if target in (DNN_TARGET_CPU, DNN_TARGET_CPU_FP16):
        return DNN_TARGET_CPU
    if reason := _why_no_gpu() if target in CUDA_TARGETS else "caffelite has only CPU and CUDA targets":
        logger.warning("Target %d cannot be used, so the net runs on the CPU: %s", target, reason)
        return DNN_TARGET_CPU
    return target


def getAvailableTargets(be: int) -> tuple[int, ...]:
    check_backend(be)
    if be == DNN_BACKEND_CUDA:
        return () if _why_no_gpu() else CUDA_TARGETS
    return (DNN_TARGET_CPU,) if be in (DNN_BACKEND_DEFAULT, DNN_BACKEND_OPENCV) else ()
