import re
import runpy
import shutil

import pytest

import caffelite

from .extend.conftest import registries_of_our_own  # noqa: F401
from .layers import table
from .nets import ROOT, builtin_layer_types

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(mode, page, monkeypatch, tmp_path):
    if any("import torch" in code for code in blocks(page)):
        pytest.importorskip("torch")
    shutil.copytree(ROOT / "models", tmp_path / "models", ignore=shutil.ignore_patterns("snapshot_*"))
    monkeypatch.chdir(tmp_path)
    for folder in re.findall(r"^python examples/toy.py (\S+)", page.read_text(encoding="utf-8"), re.MULTILINE):
        runpy.run_path(str(ROOT / "examples/toy.py"))["make"](folder)
        monkeypatch.chdir(folder)
    names = {"__name__": "__main__"}
    for code in blocks(page):
        exec(code, names)
    assert isinstance(names["net"], caffelite.Net)


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("[em]*/README.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path


def test_the_table_of_layers_is_current():
    assert table.table() in table.PAGE.read_text(encoding="utf-8"), "run `make docs`"


def test_every_layer_type_is_listed():
    builtin = builtin_layer_types()
    assert [kind for kind in builtin if f"`{kind}`" not in table.table()] == []
    assert f"[{len(builtin)} layer types]" in PAGES[0].read_text(encoding="utf-8")
