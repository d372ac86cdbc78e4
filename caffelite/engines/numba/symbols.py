"""The functions that an object file calls but does not hold. Code generation adds some, such as `memset`."""

import struct
from collections.abc import Iterator

_ELF, _MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"  # 64 bits, little-endian. llvmlite makes ELF on Windows too
_ELF_SYMBOLS = _MACH_O_SYMBOLS = 2  # the type of that section, and of that command
_LOADERS_OWN = {"", "_GLOBAL_OFFSET_TABLE_"}


def outside_symbols(code: bytes) -> set[str]:
    starts = _in_elf(code) if code.startswith(_ELF) else _in_mach_o(code) if code.startswith(_MACH_O) else ()
    return {code[start : code.index(0, start)].decode() for start in starts} - _LOADERS_OWN


def _in_elf(code: bytes) -> Iterator[int]:
    """Where their names start."""
    table, step, count = struct.unpack_from("<Q10xHH", code, 40)
    sections = [struct.unpack_from("<4xI16xQQI", code, table + at * step) for at in range(count)]
    for kind, start, size, names in sections:
        if kind == _ELF_SYMBOLS:
            symbols = struct.iter_unpack("<I2xH16x", code[start : start + size])
            yield from (sections[names][1] + name for name, section in symbols if not section)


def _in_mach_o(code: bytes) -> Iterator[int]:
    """Past the underscore that it puts in front of each."""
    at = 32
    for _ in range(*struct.unpack_from("<I", code, 16)):
        kind, size = struct.unpack_from("<II", code, at)
        if kind == _MACH_O_SYMBOLS:
            start, count, names = struct.unpack_from("<III", code, at + 8)
            symbols = struct.iter_unpack("<IxB10x", code[start : start + 16 * count])
            yield from (names + name + 1 for name, section in symbols if not section)
        at += size
