import re

import pytest

import caffelite

from .layers import table
from .nets import ROOT, builtin_layer_types

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_runs(mode, code, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {"__name__": "example"}
    exec(code, names)
    assert isinstance(names["net"], caffelite.Net)


def test_the_table_of_layers_is_current():
    assert table.table() in table.PAGE.read_text(encoding="utf-8"), "run `make docs`"


def test_every_layer_type_is_listed():
    builtin = builtin_layer_types()
    assert [kind for kind in builtin if f"`{kind}`" not in table.table()] == []
    assert f"[{len(builtin)} layer types]" in PAGES[0].read_text(encoding="utf-8")
