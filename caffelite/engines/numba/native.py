"""Kernels as machine code for this processor, kept on disk.

Numba's own cache would do, but importing Numba and loading from it takes a second, and this takes a twentieth.
"""

import contextlib
import functools
import hashlib
import importlib
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple

from ...devices.interrupts import uninterrupted
from ...devices.lost import EngineLost
from ...errors import logger
from ...process import cache
from .. import Registry
from . import levels
from .kernels.arguments import LANES
from .symbols import outside_symbols

_lock = threading.Lock()
_addresses: dict[object, int] = {}
_why_absent: str | None = None  # None until it has been asked
_DIGEST = hashlib.sha256().digest_size

files_used: list[Path] = []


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
    def registers(self) -> int:
        return 16 if self.triple.startswith("x86") and self.lanes < LANES else 32

    def target(self) -> Any:
        import llvmlite.binding as llvm

        return llvm.Target.from_triple(self.triple).create_target_machine(self.cpu, self.features, opt=3, jit=True)


@functools.cache
@uninterrupted()
def _host() -> Machine:
    import llvmlite.binding as llvm

    llvm.check_jit_execution()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ""
    with contextlib.suppress(RuntimeError):  # on some systems LLVM knows only the processor's name
        features = llvm.get_host_cpu_features().flatten()
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def why_not_level() -> str:
    """Empty unless a level is named that this processor cannot run."""
    name = levels.named_level()
    lacking = name and levels.LEVELS[name].lacking(_host().triple, _host().features)
    return lacking and f"{levels.VARIABLE} is {name}, but this processor lacks {lacking}"


@functools.cache
def machine() -> Machine:
    """What kernels are compiled for."""
    if reason := why_not_level():
        logger.warning("%s; its own instructions are used, so kernels prepared for that level are not", reason)
    elif name := levels.named_level():
        level = levels.LEVELS[name]
        return Machine(_host().triple, level.cpu, ",".join(f"+{each}" for each in level.features.split()))
    return _host()


@functools.cache
def _engine() -> Any:
    import llvmlite.binding as llvm

    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine().target())


@functools.cache
def _version() -> bytes:
    """All that a kernel's code depends on, apart from its arguments."""
    sources = sorted((Path(__file__).parent / "kernels").glob("*.py"))
    return hashlib.sha256(
        b"".join([*map(Path.read_bytes, sources), repr((machine(), machine().lanes, machine().registers)).encode()])
    ).digest()


def cache_folder() -> Path:
    numbas = os.environ.get("NUMBA_CACHE_DIR")
    return Path(numbas, "caffelite") if numbas else cache.cache_folder()


def kernel_folder() -> Path:
    return cache_folder() / f"{machine().cpu}-{_version().hex()[:12]}"


def why_absent() -> str:
    """Empty if the engine can run, as far as is known. Numba is tried now only if no kernel is in the cache."""
    global _why_absent
    if _why_absent is None:
        with uninterrupted(), _lock, contextlib.suppress(EngineLost):
            if _why_absent is None:
                _load_llvm()
                if not os.path.isdir(kernel_folder()):
                    _compiler()
                _why_absent = ""
    return _why_absent or ""


def _lost(reason: str) -> EngineLost:
    global _why_absent
    if not _why_absent:
        logger.warning("The CPU's layers will run on NUMPY, which is slower: %s", reason)
        _why_absent = reason
        Registry.revision += 1
    return EngineLost(_why_absent)


def _complaint(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or repr(error)


def _load_llvm() -> None:
    if sys.maxsize < 2**32:
        raise _lost("NUMBA's kernels need a 64-bit Python")
    try:
        _host()
    except Exception as error:
        raise _lost(f"llvmlite cannot be loaded ({_complaint(error)})") from None


def _compiler() -> Any:
    if _why_absent:
        raise EngineLost(_why_absent)
    try:
        return importlib.import_module(f"{__package__}.kernels.compiler")
    except Exception as error:
        raise _lost(f"Numba cannot be loaded ({_complaint(error)}), and the cache lacks a kernel") from None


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
        cache.store(path, hashlib.sha256(code).digest() + code)
    except OSError as error:
        if _stored(path) is None:  # Windows refuses while another process reads the one that it has just stored
            _notice(
                logging.WARNING,
                f"{path.parent}: cannot be written: {error.strerror}; every run will compile again. "
                "Set NUMBA_CACHE_DIR to a folder that can",
            )


def _load(arguments: Any, signature: object) -> int:
    import llvmlite.binding as llvm

    digest = hashlib.sha256(_version() + repr(signature).encode()).hexdigest()[:24]
    entry = f"{arguments.kernel.replace('.', '_')}_{digest}"
    if (code := _stored(path := kernel_folder() / f"{entry}.bin")) is None:
        compiler = _compiler()
        _notice(logging.INFO, f"compiling CPU kernels, which takes some seconds; they are kept in {cache_folder()}")
        _store(path, code := compiler.compile_kernel(arguments, entry, machine()))
    engine = _engine()  # first: making it lets LLVM see the process's own symbols
    if missing := sorted(name for name in outside_symbols(code) if not llvm.address_of_symbol(name)):
        raise _lost(f"the kernel {arguments.kernel} calls {', '.join(missing)}, which this process lacks")
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    files_used.append(path)
    return engine.get_function_address(entry)


def address_of(arguments: Any, signature: object) -> int:
    """The kernel that takes these arguments, whose types and constants `signature` tells from any others'."""
    if signature not in _addresses:
        with uninterrupted(), _lock:
            if signature not in _addresses:
                _addresses[signature] = _load(arguments, signature)
    return _addresses[signature]


if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler that is halfway
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
