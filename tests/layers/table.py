"""The table of layers by engine in docs/layers.md. `make docs` writes it, and needs no GPU."""

import functools
import re
from collections import defaultdict

import caffelite
from caffelite.engines import ENGINES, Registry
from caffelite.engines.numba.inference import InferenceKernel

from ..nets import ROOT, builtin_layer_types
from .attention_cases import COMPOSITE_CASES
from .cases import CASES

PAGE = ROOT / "docs/layers.md"
_GROUPS = {
    "": "",
    "attention": "[Attention](attention.md): ",
    "data": "[Data](data.md): ",
    "forks": "[Forks](forks.md): ",
}


def _cell(engine, layer_class, ops):
    placement = layer_class.traits.placement if hasattr(layer_class, "traits") else "host"
    if engine == "NUMPY" or (engine, placement) == ("CAFFE", "either"):
        return "yes"
    kernels = [Registry.engines[engine].kernels_for(type(op)) for op in ops]
    if any(kernels):
        limited = [bool(each) and issubclass(each[0], InferenceKernel) for each in kernels]
        return "inference" if all(limited) else "yes" if all(kernels) and not any(limited) else "some"
    return "plain" if (engine, placement) == ("CAFFE", "planned") else ""


@functools.cache
def table():
    """Types with the same engines share a row."""
    ops, rows = defaultdict(list), defaultdict(list)
    for case in CASES:
        ops[case.kind].append(case.net("fp32").plan.graph.nodes[-1].op())
    for case in COMPOSITE_CASES:
        ops[case.kind].append(case.net("fp32").graph.composites[0].leaders[0].op())
    for kind in sorted(builtin_layer_types(), key=lambda kind: (kind.lower(), kind)):
        layer_class = caffelite.layer._registry[kind]
        package = layer_class.__module__.split(".")[2]
        cells = tuple(_cell(engine, layer_class, ops[kind]) for engine in ENGINES)
        rows[package if package in _GROUPS else "", cells].append(f"`{kind}`")
    lines = [["Types", *ENGINES], ["---"] * (1 + len(ENGINES))]
    for (group, cells), kinds in sorted(rows.items(), key=lambda row: (row[0][0], row[0][1].count(""))):
        lines.append([_GROUPS[group] + ", ".join(kinds), *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    page = re.sub(r"(?m)^\| Types .*\n(\|.*\n)*", table(), PAGE.read_text(encoding="utf-8"), count=1)
    PAGE.write_text(page, encoding="utf-8")
