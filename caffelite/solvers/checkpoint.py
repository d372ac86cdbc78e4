"""A solver's whole state, to and from a pair of snapshot files."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..blob import blob_of
from ..errors import DataError, ModelError, logger
from ..net import Net
from ..plan import transfer
from ..plan.node import blame
from ..process.files import FilePath
from ..proto.schema import enum_name
from ..proto.weights import check_size, write_hdf5_weights, write_weights
from . import progress, snapshots
from .plateau import Plateau, restored_plateau
from .progress import Progress
from .settings import steps_taken
from .update import UpdateState

_PROGRESS_VERSION = 1


def _checksum(state: UpdateState) -> int:
    """Of the weights as float32, which every precision reads back alike."""
    checksum = 0
    with np.errstate(over="ignore"):
        for parameter in state.graph.parameters.distinct:
            checksum = zlib.crc32(parameter.value.data.peek().astype("<f4", copy=False).data, checksum)
    return checksum


def save(stem: str, param: Any, iteration: int, net: Net, state: UpdateState, ours: Progress, plateau: Plateau) -> None:
    """The weights go first, so that every state on disk has its weights."""
    if not (param.snapshot_include_weights or param.snapshot_include_state):
        logger.warning("No snapshot is written: snapshot_include_weights and snapshot_include_state are both false")
        return
    as_hdf5 = enum_name(param, "snapshot_format") == "HDF5"
    weights_path, state_path = (f"{stem}.{kind}{'.h5' * as_hdf5}" for kind in ("caffemodel", "solverstate"))
    layers = transfer.saved_layers(state.graph, param.snapshot_diff)
    for node, layer in zip(state.graph.nodes, layers):
        if not all(np.isfinite(array).all() for array in layer.data):
            raise DataError(f"{node.place}: has NaN or infinite parameters, so {weights_path} was not written")
    history = [value.data.peek().reshape(value.shape) for values in state.histories for value in values]
    kind, double = "HDF5" if as_hdf5 else "binary proto", state.graph.parameters.data.element.size == 8
    logger.info("Snapshotting to %s file %s", kind, weights_path)
    if as_hdf5:
        write_hdf5_weights(weights_path, layers, double)
    else:
        check_size(state_path, snapshots.state_size(history) * param.snapshot_include_state)
        write_weights(weights_path, net.graph.name, layers, double)
    if not param.snapshot_include_state:
        return
    logger.info("Snapshotting solver state to %s file %s", kind, state_path)
    fields = {"version": _PROGRESS_VERSION, "weights_crc32": _checksum(state), **ours._asdict()}
    saved = snapshots.State(iteration, weights_path, history, fields)
    if param.lr_policy == "plateau":
        saved = saved._replace(progress=fields | {"plateau": plateau}, plateau=plateau)
    snapshots.write_state(state_path, saved, steps_taken(param, max(iteration - 1, 0)), as_hdf5)


def load(path: FilePath, nets: Sequence[Net], state: UpdateState, rank: int) -> tuple[int, Progress | None, Plateau]:
    """The first net is the one that trains. Our progress is None if the file is Caffe's."""
    saved, values = snapshots.read_state(path), [value for history in state.histories for value in history]
    if len(saved.history) != len(values) or not all(b.fits(v.shape) for b, v in zip(saved.history, values)):
        theirs, ours = ([each.shape for each in side[:8]] for side in (saved.history, values))
        raise ModelError(
            f"{path}: is from another net or type of solver: it has {len(saved.history)} history blobs, "
            f"starting {theirs}, and this solver has {len(values)}, starting {ours}"
        )
    before = progress.capture(nets)
    try:
        with blame(str(path)):
            plateau = restored_plateau(saved.progress.get("plateau", saved.plateau), saved.iteration)
            resumed = _resume(saved.progress, nets, rank) if saved.progress else None
            history = [blob.read() for blob in saved.history]
            if saved.weights:
                nets[0].copy_from(saved.weights)
    except ModelError:
        progress.resume(nets, [before])
        raise
    for value, array in zip(values, history):
        blob_of(value).data[...] = array.reshape(value.shape)
    if resumed:
        state.loss_scale = resumed.loss_scale
    if "weights_crc32" in saved.progress and saved.progress["weights_crc32"] != _checksum(state):
        logger.warning("The weights in %s are not those that %s was saved with", saved.weights, path)
    return saved.iteration, resumed, plateau


def _resume(fields: dict[str, Any], nets: Sequence[Net], rank: int) -> Progress:
    if fields.get("version") != _PROGRESS_VERSION:
        raise ModelError(f"its progress has version {fields.get('version')!r}; is it from a later caffelite?")
    try:
        (scale, clean_steps), lr = map(float, fields["loss_scale"]), fields["lr"]
        if not (1 <= scale < math.inf and 0 <= (lr or 0) < math.inf):
            raise ValueError(f"loss scale {scale}, learning rate {lr}")
        progress.resume(nets, fields["ranks"], rank)
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise ModelError(f"its saved progress is damaged ({error!r})") from None
    return Progress(fields["ranks"], lr, (scale, clean_steps))
