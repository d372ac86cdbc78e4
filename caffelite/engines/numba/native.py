"""Kernels as machine code for this processor, kept on disk.

Numba's own cache would do, but importing Numba and loading from it takes a second, and this takes a twentieth.
"""

import functools
import hashlib
import logging
import os
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

from ...devices.interrupts import uninterrupted
from ...errors import logger
from ...process import cache
from .kernels.arguments import LANES

_lock = threading.Lock()
_addresses: dict[object, int] = {}
_DIGEST = hashlib.sha256().digest_size


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def lanes(self) -> int:
        """The float32 values in a register."""
        features = self.features.split(",")
        return 16 if "+avx512f" in features else 8 if "+avx" in features else 4

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns of a matrix product that fit the registers, with room for the operands."""
        if self.lanes == 16:
            return 7, 2 * LANES
        return 6 if self.lanes == 8 else 2 if self.triple.startswith("x86") else 5, LANES

    def target(self) -> Any:
        import llvmlite.binding as llvm

        return llvm.Target.from_triple(self.triple).create_target_machine(self.cpu, self.features, opt=3, jit=True)


@functools.cache
@uninterrupted()
def machine() -> Machine:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@functools.cache
def _engine() -> Any:
    import llvmlite.binding as llvm

    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine().target())


@functools.cache
def _version() -> bytes:
    """All that a kernel's code depends on, apart from its arguments."""
    sources = sorted((Path(__file__).parent / "kernels").glob("*.py"))
    return hashlib.sha256(
        b"".join([*map(Path.read_bytes, sources), repr((machine(), machine().lanes, machine().tile)).encode()])
    ).digest()


def cache_folder() -> Path:
    numbas = os.environ.get("NUMBA_CACHE_DIR")
    return Path(numbas, "caffelite") if numbas else cache.cache_folder()


@functools.cache
def _notice(level: int, message: str) -> None:
    logger.log(level, "%s", message)


def _stored(path: Path) -> bytes | None:
    """None unless it is there and whole."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    return content[_DIGEST:] if hashlib.sha256(content[_DIGEST:]).digest() == content[:_DIGEST] else None


def _store(path: Path, code: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, path.name)).write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
    except OSError as error:
        _notice(
            logging.WARNING,
            f"{path.parent}: cannot be written: {error.strerror}; every run will compile again. "
            "Set NUMBA_CACHE_DIR to a folder that can",
        )


def _load(arguments: Any, signature: object) -> int:
    import llvmlite.binding as llvm

    digest = hashlib.sha256(_version() + repr(signature).encode()).hexdigest()[:24]
    entry = f"{arguments.kernel.replace('.', '_')}_{digest}"
    if (code := _stored(path := cache_folder() / f"{entry}.bin")) is None:
        _notice(logging.INFO, f"compiling CPU kernels, which takes some seconds; they are kept in {path.parent}")
        from .kernels.compiler import compile_kernel

        _store(path, code := compile_kernel(arguments, entry, machine()))
    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return _engine().get_function_address(entry)


def address_of(arguments: Any, signature: object) -> int:
    """The kernel that takes these arguments, whose types and constants `signature` tells from any others'."""
    if signature not in _addresses:
        with uninterrupted(), _lock:
            if signature not in _addresses:
                _addresses[signature] = _load(arguments, signature)
    return _addresses[signature]


if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler that is halfway
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
