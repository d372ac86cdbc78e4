import pytest

import caffelite


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    caffelite.set_solver_rank(0)
    caffelite.set_solver_count(1)
