"""Scripts that say `import caffe`, and the small names that they use."""

import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

import caffelite
from caffelite.proto import caffe_pb2

from ..nets import ROOT, build, dense, inputs

RUN = ("-m", "caffelite", "run")


def python(folder, source, *command):
    (folder / "scripts").mkdir(exist_ok=True)
    (folder / "scripts/main.py").write_text(textwrap.dedent(source))
    done = subprocess.run(
        [sys.executable, *command],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    return done.returncode, done.stdout, done.stderr


def test_every_import_gives_our_own_modules(tmp_path):
    (tmp_path / "python/caffe").mkdir(parents=True)
    (tmp_path / "python/caffe/__init__.py").write_text("raise SystemExit('the real Caffe')")
    source = """
        import sys, caffelite
        assert not {"pydot", "PIL", "skimage", "scipy"} & set(sys.modules)
        caffelite.install_as_caffe()
        caffelite.install_as_caffe()
        sys.path.insert(0, "python")
        import caffe, caffe.io, caffe.draw, caffe._caffe, caffe.pycaffe, caffe.proto.caffe_pb2 as pb
        from caffe import layers as L, params as P
        from caffe import *
        from caffe._caffe import *
        from caffe.coord_map import crop
        from caffe.proto import caffe_pb2
        from caffe.proto.caffe_pb2 import NetParameter, TRAIN
        from caffe.pycaffe import Net, Timer
        from caffe.net_spec import Top

        for name in [name for name in sys.modules if name.split(".")[0] == "caffe"]:
            own = name.replace("caffe", "caffelite", 1)
            assert sys.modules[name] is sys.modules[own] and sys.modules[name].__spec__.name == own
        assert isinstance(L.Pooling(pool=P.Pooling.MAX), Top) and pb is caffe_pb2 and BlobVec is caffe._caffe.BlobVec
        import caffe.absent
    """
    _, _, errors = python(tmp_path, source, "scripts/main.py")
    assert errors.splitlines()[-1] == "ModuleNotFoundError: No module named 'caffe.absent'"


@pytest.mark.parametrize("ending", ["sys.exit(3)", "def f(): raise caffelite.ModelError('no')\nf()", "1 +"])
def test_a_script_runs_as_under_python(ending, tmp_path):
    source = (
        "import atexit, sys, caffelite\n"
        "print(sys.argv, sys.path[0], __name__, __file__, __spec__, __package__)\n"
        "atexit.register(lambda: print(vars(sys.modules['__main__']) is globals()))\n"
    ) + ending
    arguments = "scripts/main.py", "--", "-h", "--gpu=0", "train", "a b"
    ours = python(tmp_path, source, *RUN, *arguments)
    assert ours[0] and ours == python(tmp_path, source, *arguments)


def test_children_have_caffe_too(tmp_path):
    source = """
        import multiprocessing
        import caffe

        def name(message):
            return caffe.__name__ + message.name

        if __name__ == "__main__":
            for method in multiprocessing.get_all_start_methods():
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(name, [caffe.proto.caffe_pb2.NetParameter(name="!")]))
    """
    methods = multiprocessing.get_all_start_methods()
    assert python(tmp_path, source, *RUN, "scripts/main.py")[:2] == (0, "caffelite!\n" * len(methods))


def test_what_pycaffe_loads_needs_no_import_of_its_own(tmp_path):
    source = """
        import PIL, google.protobuf, scipy, skimage, urllib, caffe
        PIL.Image.open, google.protobuf.text_format.Merge, urllib.request.Request
        scipy.ndimage.zoom, skimage.io.imread, skimage.transform.resize
    """
    assert python(tmp_path, source, *RUN, "scripts/main.py") == (0, "", "")


def test_without_a_gpu_a_script_that_asks_for_one_gets_a_notice_in_each_process(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    source = f"""
        import multiprocessing, caffe
        from caffe import set_device

        def work():
            set_device(3)
            net = caffe.Net.from_string({inputs(x=(2, 3))!r})
            for place in caffe, caffe._caffe, caffe.pycaffe, net:
                place.set_mode_gpu()
                place.set_device(0)
            print(net.forward()["x"].shape, flush=True)

        if __name__ == "__main__":
            work()
            with multiprocessing.get_context("spawn").Pool(1, caffe.set_mode_gpu) as pool:
                pool.apply(work)
    """
    status, output, errors = python(tmp_path, source, *RUN, "scripts/main.py")
    assert (status, output, errors.count("Running on the CPU")) == (0, "(2, 3)\n" * 2, 2), errors


def test_with_a_gpu_a_script_gets_it_and_a_wrong_number_is_an_error(tmp_path, gpu):
    source = "import caffe; caffe.set_mode_gpu(); print(caffe.devices.mode.gpu_mode()); caffe.set_device(99)"
    status, output, errors = python(tmp_path, source, *RUN, "scripts/main.py")
    assert (status, output) == (1, "True\n") and "there is no GPU 99" in errors


def test_a_users_model_libs_is_found_where_ssds_scripts_look(tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/model_libs.py").write_text("from caffe import params as P")
    source = "from caffe.model_libs import *\nprint(P.MultiBoxLoss.MAX_NEGATIVE, P.Resize.LANCZOS4)"
    assert python(tmp_path, source, *RUN, "scripts/main.py")[:2] == (0, "1 5\n")


def test_a_missing_script_is_named(tmp_path):
    status, _, errors = python(tmp_path, "", *RUN, "absent.py")
    assert status == 2 and errors.startswith("caffelite: absent.py: cannot be read")


def test_another_caffe_is_not_replaced(monkeypatch):
    monkeypatch.setitem(sys.modules, "caffe", os)
    with pytest.raises(caffelite.CaffeliteError, match="already imported"):
        caffelite.install_as_caffe()


def test_messages_pickle_and_copy():
    message = caffe_pb2.NetParameter(layer=[{"name": "a", "pooling_param": {"pool": "AVE"}}])
    assert pickle.loads(pickle.dumps(message)) == copy.deepcopy(message) == message
    assert b"caffelite.proto.caffe_pb2" in pickle.dumps(message.layer[0])


def test_the_extension_modules_names():
    net = build(inputs(x=(2, 3)), dense("y", "x", 2))
    assert type(net.params["y"]) is caffelite._caffe.BlobVec and type(net.blobs["x"]) is caffelite._caffe.Blob
    assert caffelite._caffe.Layer is caffelite.pycaffe.Layer is caffelite.Layer
    assert not hasattr(caffelite._caffe, "absent") and not hasattr(caffelite.layers, "absent")


def test_the_calls_of_2014(caplog):
    net = build(inputs(x=(2, 3)), phase=caffelite.TEST)
    caffelite.set_phase_test()
    net.set_phase_test()
    net.set_mode_cpu()
    with pytest.raises(caffelite.ModelError, match=r"caffelite\.TRAIN"):
        net.set_phase_train()
    caffelite.set_phase_train()
    assert "changes no net" in caplog.text


def test_timer(monkeypatch):
    monkeypatch.setattr(caffelite.pycaffe, "time", SimpleNamespace(perf_counter=iter([1, 3, 10, 15]).__next__))
    timer = caffelite.Timer()
    assert timer.ms == 0
    timer.start()
    timer.stop()
    assert timer.ms == 2000
    timer.start()
    assert timer.ms == timer.ms == 5000
