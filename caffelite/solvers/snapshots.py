"""Solver states in Caffe's two formats. Our own part, `progress`, is JSON in a place that Caffe skips."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from ..errors import ModelError
from ..process.files import FilePath, read_file
from ..proto import caffe_pb2, hdf5
from ..proto.blobs import StoredBlob, blob_pieces, stored_blob
from ..proto.diagnose import why_unreadable
from ..proto.schema import message_class
from ..proto.weights import check_size
from ..proto.wire import Piece, delimited, write_pieces
from .plateau import Plateau

_State = message_class("caffelite.weights.State")
_PLATEAU_FIELDS = "current_step", "minimum_loss", "iter_last_event"
_Parts = tuple[int, str, list[StoredBlob], bytes, Plateau | None]


class State(NamedTuple):
    iteration: int
    weights: str  # the path of the weight file
    history: Sequence[Any]  # arrays to write; StoredBlobs once read
    progress: dict[str, Any]  # empty in Caffe's own files
    plateau: Plateau | None = None  # in the fields that SSD's fork has for it


def snapshot_prefix(param: Any, solver_path: str) -> str:
    if not param.snapshot_prefix:
        return os.path.splitext(solver_path)[0]
    if os.path.isdir(param.snapshot_prefix):
        return os.path.join(param.snapshot_prefix, Path(solver_path).stem)
    return param.snapshot_prefix


def check_writable(prefix: str) -> None:
    """So that a run fails now, and not after the hours before its first snapshot."""
    folder = os.path.dirname(prefix) or "."
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise ModelError(f"snapshot_prefix is {prefix!r}, but the folder {folder!r} is missing or cannot be written")


def state_size(history: Sequence[Any]) -> int:
    return sum(array.nbytes + 512 for array in history)


def write_state(path: str, state: State, current_step: int, as_hdf5: bool) -> None:
    progress, numbers = json.dumps(state.progress), dict[str, Any](iter=state.iteration, current_step=current_step)
    if state.plateau:
        numbers |= zip(_PLATEAU_FIELDS, state.plateau)
    if as_hdf5:
        with hdf5.writing(path) as file:
            for name, number in numbers.items():
                file.create_dataset(name, data=[number], dtype="<f4" if isinstance(number, float) else "<i4")
            weights = os.fsencode(state.weights)
            file.create_dataset("learned_net", data=weights, dtype=f"S{len(weights) + 1}")
            file["progress"] = progress
            history = file.create_group("history")
            for at, array in enumerate(state.history):
                history[str(at)] = array
        return
    check_size(path, state_size(state.history) + len(progress))
    message = caffe_pb2.SolverState(learned_net=state.weights, progress=progress, **numbers)
    pieces: list[Piece] = [message.SerializeToString()]
    for array in state.history:
        pieces += delimited(_State, "history", blob_pieces(array, double=array.itemsize == 8))
    write_pieces(path, pieces)


def read_state(path: FilePath) -> State:
    iteration, weights, history, progress, plateau = _read_hdf5(path) if hdf5.is_hdf5(path) else _read_binary(path)
    try:
        ours = json.loads(progress or "{}")
    except (ValueError, RecursionError):
        ours = None
    if iteration < 0 or not isinstance(ours, dict):
        raise ModelError(f"{path}: is a damaged solver state")
    # The two files may have been moved together, or the run started from another folder.
    beside = Path(path).with_name(os.path.basename(weights) or "-")
    return State(iteration, str(beside) if weights and beside.is_file() else weights, history, ours, plateau)


def _read_binary(path: FilePath) -> _Parts:
    content = read_file(path)
    try:
        state = _State.FromString(content)
        if not state.HasField("iter"):
            raise DecodeError
        history = [stored_blob(blob, str(path)) for blob in state.history]
        # Our reader of states skips the fork's fields, but keeps them. With the bulk gone, the whole schema reads them.
        weights = os.fsdecode(state.learned_net)
        for name in "history", "learned_net":
            state.ClearField(name)
        rest = caffe_pb2.SolverState.FromString(state.SerializeToString())
    except DecodeError:
        hint = "; to start from weights, use copy_from or -weights" * str(path).endswith(".caffemodel")
        raise ModelError(f"{path}: {why_unreadable(content, 'solver state')}{hint}") from None
    plateau = Plateau(rest.current_step, rest.minimum_loss, rest.iter_last_event)
    return state.iter, weights, history, state.progress, plateau if rest.HasField("iter_last_event") else None


def _read_hdf5(path: FilePath) -> _Parts:
    with hdf5.reading(path) as file:
        if "iter" not in file or "history" not in file:
            raise ModelError(f"{path}: is not a solver state: it holds only {list(file)[:5]}")
        history = [hdf5.stored_dataset(path, file[f"history/{at}"]) for at in range(len(file["history"]))]
        weights, progress = (bytes(file[name][()]) if name in file else b"" for name in ("learned_net", "progress"))
        numbers = [file[name][0].item() for name in _PLATEAU_FIELDS if name in file]
        plateau = Plateau(*numbers) if len(numbers) == len(_PLATEAU_FIELDS) else None
        return int(file["iter"][0]), os.fsdecode(weights), history, progress, plateau
