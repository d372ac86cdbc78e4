import pytest

from caffelite.devices import cores, staging


@pytest.fixture(params=["dry", "gpu"])
def any_gpu(request):
    """The stand-in moves values truly, though its kernels compute nothing."""
    request.getfixturevalue("dry_gpu" if request.param == "dry" else "gpu")


@pytest.fixture
def small_pieces(monkeypatch):
    """So that arrays of a few hundred values take the way of large ones."""
    monkeypatch.setattr(cores, "chosen", 3)
    monkeypatch.setattr(staging, "SMALLEST", 16)
    monkeypatch.setattr(staging, "_PIECE", 64)
