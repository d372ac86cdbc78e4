import pytest

from caffelite import layer
from caffelite.engines import Registry
from caffelite.process import plugins
from caffelite.proto import blocks


@pytest.fixture(autouse=True)
def registries_of_our_own(monkeypatch):
    for engine in Registry.engines.values():
        engine.kernels_for(object)
        monkeypatch.setattr(engine, "kernels", {op: list(classes) for op, classes in engine.kernels.items()})
    monkeypatch.setattr(Registry, "engines", dict(Registry.engines))
    monkeypatch.setattr(layer, "_registry", dict(layer._registry))
    monkeypatch.setattr(blocks, "_by_type", dict(blocks._by_type))
    monkeypatch.setattr(plugins, "_tried", set())
