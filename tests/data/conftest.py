import pytest

from caffelite.process import ranks


@pytest.fixture(autouse=True)
def own_folder_and_rank(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    ranks.set_solver_rank(0)
    ranks.set_solver_count(1)


@pytest.fixture(params=["lmdb", "leveldb"])
def backend(request):
    pytest.importorskip({"lmdb": "lmdb", "leveldb": "plyvel"}[request.param])
    return request.param
