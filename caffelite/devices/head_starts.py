"""Programmatic dependent launch: from Hopper on, a kernel in a CUDA graph starts while the one before it still runs.

That hides most of the gap between small kernels. It is safe for a kernel that waits before it touches memory, so
each of ours is made to, and only the edges that lead to ours are changed.
"""

import ctypes
import re
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from ..errors import EngineError

_WAIT = "await_earlier_kernels();"
_OPENING = re.compile(r"__global__[^{]*\{(?!(?:(?!\n\}|__global__).)*await_earlier_kernels)", re.DOTALL)
_KERNEL_NODE = 0
_COOPERATIVE = 2  # a kernel node's attribute
_PROGRAMMATIC = 0x010001  # an edge's bytes: from the programmatic port, to the default one, of the programmatic type
OLDEST_DRIVER = 12030

waiting_kernels: dict[int, object] = {}  # by their handles, which holding them keeps from being used again


def with_waits(source: str) -> str:
    """Each kernel waits as it starts, unless its body names the wait, to read its weights first."""
    return _OPENING.sub(rf"\g<0> {_WAIT}", source)


def give_head_starts(handle: int) -> None:
    """To a graph that is still to be instantiated."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    graph, count = c_void_p(handle), c_size_t()

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise EngineError(f"{name} failed with CUDA's error {status}")

    def is_kernel(node: c_void_p) -> bool:
        call("cuGraphNodeGetType", node, byref(kind := c_int()))
        return kind.value == _KERNEL_NODE

    def may_start_early(node: c_void_p) -> bool:
        settings = (c_void_p * 16)()  # the function comes first
        if not is_kernel(node) or driver.cuGraphKernelNodeGetParams_v2(node, settings):  # a library's may not tell
            return False
        return settings[0] in waiting_kernels and not is_cooperative(node)

    def is_cooperative(node: c_void_p) -> bool:
        call("cuGraphKernelNodeGetAttribute", node, _COOPERATIVE, value := (c_int * 16)())
        return bool(value[0])

    call("cuGraphGetEdges_v2", graph, None, None, None, byref(count))
    if not count.value:
        return
    sources, targets, kinds = ((kind * count.value)() for kind in (c_void_p, c_void_p, c_uint64))
    call("cuGraphGetEdges_v2", graph, sources, targets, kinds, byref(count))
    for source, target, kind in zip(map(c_void_p, sources), map(c_void_p, targets), kinds):
        if not kind and is_kernel(source) and may_start_early(target):
            edge = graph, byref(source), byref(target)
            call("cuGraphRemoveDependencies_v2", *edge, byref(c_uint64(kind)), c_size_t(1))
            call("cuGraphAddDependencies_v2", *edge, byref(c_uint64(_PROGRAMMATIC)), c_size_t(1))
