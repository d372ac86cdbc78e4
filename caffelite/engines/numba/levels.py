"""Standard sets of instructions. Kernels compiled for one run on every processor that has it."""

import os
from typing import NamedTuple

from ...errors import EngineError, did_you_mean

VARIABLE = "CAFFELITE_CPU_LEVEL"


class Level(NamedTuple):
    architectures: tuple[str, ...]  # as LLVM's triples spell them
    cpu: str  # LLVM's name
    features: str

    def lacking(self, triple: str, features: str) -> str:
        """What a processor would need besides its features, which are in LLVM's form: "+avx,-avx512f"."""
        if triple.partition("-")[0] not in self.architectures:
            return f"the {self.architectures[0]} instructions"
        return ", ".join(name for name in self.features.split() if f"+{name}" not in features.split(","))


_V1 = "cmov cx8 fxsr mmx sse sse2"
_V2 = f"{_V1} cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3"
_V3 = f"{_V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_V4 = f"{_V3} avx512bw avx512cd avx512dq avx512f avx512vl"
LEVELS = {
    "x86-64": Level(("x86_64",), "x86-64", _V1),
    "x86-64-v2": Level(("x86_64",), "x86-64-v2", _V2),
    "x86-64-v3": Level(("x86_64",), "x86-64-v3", _V3),
    "x86-64-v4": Level(("x86_64",), "x86-64-v4", _V4),
    "armv8-a": Level(("aarch64", "arm64"), "generic", ""),  # NEON is part of it
}


def named_level() -> str:
    """Empty for the processor's own instructions."""
    word = os.environ.get(VARIABLE, "").strip()
    if word and word.lower() not in LEVELS:
        raise EngineError(f"{VARIABLE} is {word!r}; it must be one of {', '.join(LEVELS)}{did_you_mean(word, LEVELS)}")
    return word.lower()
