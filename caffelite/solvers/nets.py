"""The nets that a solver file names, each in the state that the file gives it."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import ModelError, logger
from ..net import Net, build_net
from ..net.recipe import Options
from ..plan import transfer
from ..proto import caffe_pb2
from ..proto.text import Prototxt, read_prototxt
from ..proto.weights import read_weights

_TRAIN_FIELDS = "net", "net_param", "train_net", "train_net_param"


def _build(field: str, source: Any, solver_path: str, phase: int, state: Any, options: dict[str, Any]) -> Net:
    """The state of the solver file wins over the net's own, which wins over `phase`. Stages add up."""
    if isinstance(source, str) and not os.path.exists(source):
        raise ModelError(
            f"{solver_path}: {field} is {source!r}, and there is no such file; "
            f"paths are relative to the working directory, {os.getcwd()}"
        )
    prototxt = (
        read_prototxt(source, options["allow_python"]) if isinstance(source, str) else Prototxt.of(source, solver_path)
    )
    merged = caffe_pb2.NetState(phase=phase)
    merged.MergeFrom(prototxt.net.state)
    merged.MergeFrom(state)
    if merged.phase == caffe_pb2.RUN:
        raise ModelError(f"{solver_path}: the state for {field} has MyCaffe's phase RUN; a net is in TRAIN or TEST")
    return build_net(prototxt, Options(merged.phase, merged.level, merged.stage, **options))


def train_net(param: Any, path: str, options: dict[str, Any]) -> Net:
    given = list(filter(param.HasField, _TRAIN_FIELDS))
    if len(given) != 1:
        raise ModelError(f"{path}: give exactly one of {', '.join(_TRAIN_FIELDS)}, not {given}")
    return _build(given[0], getattr(param, given[0]), path, caffe_pb2.TRAIN, param.train_state, options)


def test_nets(param: Any, path: str, options: dict[str, Any]) -> list[Net]:
    """Those given inline, then by file, then one from the general net for each `test_iter` that is left."""
    sources = [(field, source) for field in ("test_net_param", "test_net") for source in getattr(param, field)]
    general = [(field, getattr(param, field)) for field in ("net_param", "net") if param.HasField(field)]
    sources += general * (len(param.test_iter) - len(sources))
    if len(param.test_iter) != len(sources) or min(param.test_iter, default=0) < 0:
        raise ModelError(
            f"{path}: its {len(sources)} test nets need one test_iter each, at least 0, not {list(param.test_iter)}"
        )
    if len(param.test_state) not in (0, len(sources)):
        raise ModelError(f"{path}: has {len(param.test_state)} test_state blocks for {len(sources)} test nets")
    if sources and not param.test_interval:
        raise ModelError(f"{path}: has test nets, so test_interval must be set and above 0")
    states = param.test_state or [caffe_pb2.NetState()] * len(sources)
    return [_build(*source, path, caffe_pb2.TEST, state, options) for source, state in zip(sources, states)]


def load_weights(nets: Sequence[Net], lists: Sequence[str], log: Callable[..., None] = logger.info) -> None:
    """Each item may name several files, with commas between. A file must have weights for one of the nets."""
    for path in filter(None, (name.strip() for names in lists for name in names.split(","))):
        log("Finetuning from %s", path)
        stored = read_weights(path)
        for net in [net for net in nets if any(layer.name in net.layer_dict for layer in stored)] or nets[:1]:
            transfer.load(net.graph, stored, path)
