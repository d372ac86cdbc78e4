"""The shape of the package: what lies at its root, who may import whom, and the paths that are released."""

import ast
import importlib
import importlib.util
import subprocess
import sys

from .nets import ROOT

PACKAGE = ROOT / "caffelite"
RELEASED = "classifier coord_map detector dnn draw extend io layers net_spec proto proto.caffe_pb2 pycaffe _caffe"

# Code imports from the rows above it, and from its own row unless a | lies between.
ORDER = """
errors
devices
blob ops
process proto
data layer
layers | engines
plan
reports
net
solvers | checks
export io dnn classifier detector coord_map draw net_spec pycaffe _caffe extend torch
__init__ __main__ cli
"""
PLACES = {
    name: (row, side)
    for row, line in enumerate(ORDER.strip().splitlines())
    for side, names in enumerate(line.split("|"))
    for name in names.split()
}
EXCEPTIONS = {("export/model.py", "__init__"), ("layers/__init__.py", "net_spec")}  # the version; pycaffe's `layers.X`


def imports(path):
    """As (the module, the name taken from it), even inside functions."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((module, alias.name) for alias in node.names if module.split(".")[0] == "caffelite")
        elif isinstance(node, ast.Import):
            assert not any(alias.name.startswith("caffelite") for alias in node.names), path


def all_imports():
    for path in sorted(PACKAGE.rglob("*.py")):
        for module, name in imports(path):
            yield path.relative_to(PACKAGE).as_posix(), module, name


def test_imports_run_one_way():
    wrong = set()
    for path, module, name in all_imports():
        source, target = path.split("/")[0].removesuffix(".py"), f"{module}.{name}".split(".")[1]
        target = target if target in PLACES else "__init__"
        if PLACES[target] != PLACES[source] and PLACES[target][0] >= PLACES[source][0]:
            wrong.add((path, target))
    assert wrong == EXCEPTIONS


def test_among_engines_only_caffe_is_borrowed_from():
    folders = {"caffe", "cudnn", "fused", "numba"}
    pairs = {
        (path.split("/")[1], module.split(".")[2])
        for path, module, _ in all_imports()
        if path.startswith("engines/") and module.startswith("caffelite.engines.")
    }
    assert {(a, b) for a, b in pairs if a != b and {a, b} <= folders} == {("cudnn", "caffe"), ("fused", "caffe")}


def test_no_file_imports_anothers_private_names():
    def is_module(module, name):
        return ROOT.joinpath(*module.split("."), f"{name}.py").exists()

    assert not [each for each in all_imports() if each[2][0] == "_" and each[2][1] != "_" and not is_module(*each[1:])]


def test_the_root_holds_only_the_core_and_the_released_modules():
    core = {"__init__", "__main__", "blob", "errors", "layer"}
    assert {path.stem for path in PACKAGE.glob("*.py")} - core <= set(RELEASED.split())


def test_every_released_path_imports_under_both_names():
    code = f"""
import importlib, caffelite
caffelite.install_as_caffe()
for name in {RELEASED.split()}:
    assert importlib.import_module("caffe." + name) is importlib.import_module("caffelite." + name), name
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
