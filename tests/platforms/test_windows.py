"""What Windows does differently. Elsewhere its refusals are simulated."""

import contextlib
import gc
import io
import os
import shutil
import signal
import subprocess
import sys
import types
import weakref
from pathlib import Path
from unittest.mock import MagicMock

import h5py
import lmdb
import numpy as np
import pytest

import caffelite
from caffelite.cli import launcher, main
from caffelite.cli.signals import listening
from caffelite.data.databases import Database
from caffelite.engines.numba import native
from caffelite.process import files
from caffelite.solvers.requests import Request, Requests

from ..data.sets import pictures, reader, take, write_database, write_list, write_tables
from ..nets import build, dense, inputs, layer
from ..solvers.runs import TRAIN, saved, snapshots, write_classifier, write_solver

DENIED = PermissionError(13, "Access is denied")


@pytest.fixture
def held(monkeypatch):
    """Opens a file as another program would. `held.waits` are the pauses of whoever tries to replace it."""
    with contextlib.ExitStack() as stack:

        def hold(name):
            hold.files.append(file := stack.enter_context(open(name, "rb")))
            return file

        def replace(source, target, real=Path.replace):
            if any(not file.closed and Path(file.name).resolve() == Path(target).resolve() for file in hold.files):
                raise DENIED
            return real(source, target)

        hold.files, hold.waits = [], []
        if os.name != "nt":
            monkeypatch.setattr(Path, "replace", replace)
        monkeypatch.setattr(files, "time", types.SimpleNamespace(sleep=hold.waits.append))
        yield hold


def test_a_cache_that_refuses_new_files_is_asked_once(monkeypatch, tmp_path, caplog):
    tries = []

    def refuse(*_, **__):
        tries.append(1)
        assert len(tries) < 9, "it would go on for ever"
        raise DENIED

    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["tempfile"], "_os", MagicMock(wraps=os, path=os.path, mkdir=refuse, open=refuse))
        sys.modules["tempfile"]._os.name = "nt"
        patch.setattr(Path, "open", refuse)
        native._store(tmp_path / "kernel.bin", b"code")
    assert "cannot be written: Access is denied" in caplog.text and not os.listdir()


def test_a_kernel_that_another_process_has_just_stored_is_no_cause_for_a_notice(held, tmp_path, caplog):
    native._store(tmp_path / "kernel.bin", b"code")
    held("kernel.bin")
    native._store(tmp_path / "kernel.bin", b"code")
    assert not caplog.records and not held.waits and os.listdir() == ["kernel.bin"]


def test_saving_waits_for_a_reader_to_finish(held, monkeypatch):
    Path("w").write_bytes(b"old")
    file = held("w")
    monkeypatch.setattr(files.time, "sleep", lambda _: file.close())
    files.write_file("w", b"new")
    assert Path("w").read_bytes() == b"new" and os.listdir() == ["w"]


@pytest.mark.parametrize("method", ["save", "save_hdf5"])
def test_weights_that_cannot_take_an_open_files_place_are_kept_and_named(held, method):
    net = build(inputs(x=(1, 2)), dense("fc", "x", 3))
    Path("w.caffemodel").write_bytes(b"old")
    held("w.caffemodel")
    with pytest.raises(caffelite.ModelError, match=r"w\.caffemodel: cannot be replaced.*open in a program") as caught:
        getattr(net, method)("w.caffemodel")
    [kept] = Path().resolve().glob("new-*-w.caffemodel")
    assert str(caught.value).endswith(str(kept)) and 2 < sum(held.waits) < 5
    assert Path("w.caffemodel").read_bytes() == b"old" and len(os.listdir()) == 2
    assert np.array_equal(saved(kept)[:6], net.params["fc"][0].data.ravel())


@pytest.mark.parametrize("kind", ["caffemodel", "solverstate"])
def test_training_goes_on_past_an_open_snapshot_and_resumes_from_the_new_one(held, capsys, kind):
    write_classifier()
    write_solver(max_iter=4, snapshot=2)
    Path(f"s_iter_2.{kind}").write_bytes(b"old")
    held(f"s_iter_2.{kind}")
    assert main(TRAIN) == 0 and 4 in snapshots()
    [kept], weights = Path().glob(f"new-*-s_iter_2.{kind}"), saved("s_iter_4.caffemodel")
    assert kept.name in capsys.readouterr().err
    os.remove("s_iter_4.caffemodel")
    assert main([*TRAIN, "-snapshot", kept.name if kind == "solverstate" else "s_iter_2.solverstate"]) == 0
    assert np.array_equal(saved("s_iter_4.caffemodel"), weights)


def test_a_database_is_made_in_a_folder_that_is_not_ascii(monkeypatch):
    def open_as_on_windows(path, create=True, real=lmdb.open, **options):
        if create and not path.isascii():
            raise lmdb.Error(f"{path}: No such file or directory")
        return real(path, create=create, **options)

    monkeypatch.setattr(lmdb, "open", open_as_on_windows)
    write_list(pictures(3))
    os.mkdir("José 模型")
    assert main(["convert_imageset", "", "list.txt", "José 模型/db"]) == 0
    os.chdir("José 模型")
    assert np.array_equal(take(reader("Data", 3))[0], pictures(3))


def test_a_database_that_has_been_read_can_be_deleted_at_once():
    write_database(pictures(3))
    gc.disable()
    try:
        with Database("db", "lmdb").cursor() as cursor:
            mapping = weakref.ref(cursor._memory.obj)
        assert mapping() is None
        shutil.rmtree("db")
    finally:
        gc.enable()


def test_hdf5_files_are_read_and_written_in_a_folder_that_is_not_ascii():
    os.mkdir("José 模型")
    os.chdir("José 模型")
    write_tables(2, 2)
    assert take(reader("HDF5Data", 4))[1].tolist() == [0, 1, 2, 3]
    net = build(inputs(x=(2, 1), y=(2, 1)), layer("o", "HDF5Output", "x y", "", 'hdf5_output_param { file_name: "é" }'))
    for value in 1, 2:
        net.forward(x=np.full((2, 1), value), y=np.zeros((2, 1)))
    with h5py.File("é") as file:
        assert file["data"][...].ravel().tolist() == [1, 1, 2, 2]


def test_a_name_outside_the_code_page_is_printed_escaped(monkeypatch):
    Path("net.prototxt").write_text(inputs(x=(1, 2)) + layer("层é", "Softmax", "x", "y"), encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["summary", "net.prototxt", "--engine", "NUMPY"]) == 0
    assert b"\\u5c42\xe9" in pipe.buffer.getvalue()


def test_a_list_in_a_code_page_is_refused_with_the_cure(monkeypatch):
    write_list(pictures(1))
    Path("list.txt").write_bytes(b"0.png 0\r\ncaf\xe9.png 1\r\n")
    monkeypatch.setattr(sys, "getfilesystemencodeerrors", lambda: "surrogatepass")
    with pytest.raises(caffelite.DataError, match=r"list\.txt: line 2 .*save the list as UTF-8"):
        reader("ImageData", 1)


@pytest.mark.parametrize(("effect", "asked"), [("snapshot", Request.SNAPSHOT), ("stop", Request.STOP)])
def test_ctrl_break_stands_in_for_a_hang_up(monkeypatch, effect, asked):
    if not hasattr(signal, "SIGBREAK"):
        monkeypatch.setattr(signal, "SIGBREAK", signal.SIGWINCH, raising=False)
    with listening("none", effect) as requests:
        signal.raise_signal(signal.SIGBREAK)
        assert requests.take() == asked


@pytest.mark.parametrize(
    ("system", "apart"), [("win32", {"creationflags": 512}), ("linux", {"start_new_session": True})]
)
def test_mpiexec_is_kept_from_ctrl_c(monkeypatch, system, apart):
    popen = MagicMock()
    popen.return_value.__enter__.return_value.returncode = 0
    with open(os.devnull, "w") as nothing:
        own_sys = types.SimpleNamespace(platform=system, executable=sys.executable, stderr=nothing)
        monkeypatch.setitem(sys.modules, "mpi4py", MagicMock())
        monkeypatch.setattr(launcher, "mpi", lambda: None)
        monkeypatch.setattr(launcher, "sys", own_sys)
        monkeypatch.setattr(launcher.shutil, "which", lambda name, path: name)
        monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 512, raising=False)
        monkeypatch.setattr(subprocess, "Popen", popen)
        assert launcher.start_ranks(2, ["train"], Requests()) == 0
    assert apart.items() <= popen.call_args.kwargs.items()
