"""A solver file: reading it, checking it, and the rates that it gives at each iteration."""

import math
import operator
from collections.abc import Callable, Collection
from typing import Any

from google.protobuf.message import Message

from ..errors import ModelError, did_you_mean
from ..ops import Rates
from ..process.files import FilePath, path_text
from ..proto import caffe_pb2
from ..proto.text import as_text, parse_message, read_text
from ..proto.upgrade import SOLVER_TYPES, upgrade_solver
from .average_precision import AP_VERSIONS

_MOST_LOSSES_KEPT = 10**7
_BUILT_IN = "type", "regularization_type", "iter_size", "average_loss", "debug_info"  # to the solver, when it is made
_RATES = "lr_policy", "base_lr", "gamma", "power", "stepsize", "max_iter", "weight_decay", "clip_gradients"
_EDITABLE = *_RATES, "momentum", "momentum2", "rms_decay", "delta", "display", "snapshot", "test_interval"
_OF_FORKS = "rampup_interval", "rampup_lr", "min_lr", "larc", "larc_policy", "larc_eta", "eval_type", "ap_version"
_checked_values = operator.attrgetter(*_BUILT_IN, *_EDITABLE, *_OF_FORKS)


def steps_taken(param: Any, iteration: int) -> int:
    """How often the rate has dropped: Caffe's `current_step`."""
    if param.lr_policy == "multistep":
        return sum(iteration >= value for value in param.stepvalue)
    return iteration // param.stepsize if param.lr_policy == "step" else 0


_POLICIES: dict[str, Callable[[Any, int], float]] = {
    "fixed": lambda param, at: 1,
    "step": lambda param, at: param.gamma ** steps_taken(param, at),
    "multistep": lambda param, at: param.gamma ** steps_taken(param, at),
    "plateau": lambda param, at: 1,  # until the loss has made it drop
    "exp": lambda param, at: param.gamma**at,
    "inv": lambda param, at: (1 + param.gamma * at) ** -param.power,
    "poly": lambda param, at: max(1 - at / param.max_iter, 0) ** param.power,
    "sigmoid": lambda param, at: (1 + math.tanh(param.gamma * (at - param.stepsize) / 2)) / 2,
}
_CHOICES: dict[str, Collection[str]] = {
    "type": SOLVER_TYPES,
    "lr_policy": _POLICIES,
    "regularization_type": ("L1", "L2"),
    "larc_policy": ("scale", "clip"),
    "eval_type": ("classification", "detection"),
}


def source_name(source: FilePath | Message) -> str:
    """What errors call it, and the stem of its snapshots unless it has a snapshot_prefix."""
    is_message = isinstance(source, Message) and source.DESCRIPTOR.name == "SolverParameter"
    return "SolverParameter" if is_message else path_text(source)  # type: ignore[arg-type]


def read_solver(source: FilePath | Message, allow_python: bool = True) -> Any:
    param, path = caffe_pb2.SolverParameter(), source_name(source)
    parse_message(as_text(source) if isinstance(source, Message) else read_text(path), path, param, allow_python)
    if not param.ListFields():
        raise ModelError(f"{path}: is empty; a solver file needs at least a net, a base_lr and an lr_policy")
    upgrade_solver(param, path)
    return param


def check_settings(param: Any) -> None:
    for field, known in (_CHOICES | ({"ap_version": AP_VERSIONS} if param.eval_type == "detection" else {})).items():
        if (value := getattr(param, field)) not in known:
            raise ModelError(f"{field} is {value!r}; it must be one of {', '.join(known)}{did_you_mean(value, known)}")
    floors = dict.fromkeys(("base_lr", "weight_decay", "momentum", "delta", "max_iter"), 0)
    floors |= dict.fromkeys(("display", "snapshot", "test_interval"), 0) | {"iter_size": 1, "average_loss": 1}
    floors |= dict.fromkeys(("rampup_interval", "rampup_lr", "min_lr", "larc_eta"), 0)
    floors |= {"step": {"stepsize": 1}, "poly": {"max_iter": 1}}.get(param.lr_policy, {})
    floors |= {"gamma": 0} if param.lr_policy in ("step", "multistep", "exp", "inv", "plateau") else {}
    for field, floor in floors.items():
        if not floor <= getattr(param, field) < math.inf:
            raise ModelError(f"{field} is {getattr(param, field):g}; it must be set, finite and at least {floor}")
    for field in "gamma", "power", "clip_gradients":
        if math.isnan(getattr(param, field)):
            raise ModelError(f"{field} is nan; it must be a number")
    if not param.HasField("base_lr"):
        raise ModelError("base_lr must be set")
    if param.lr_policy == "plateau" and min(param.plateau_winsize, default=0) < 1:
        raise ModelError(f"lr_policy 'plateau' needs plateau_winsize values above 0, not {list(param.plateau_winsize)}")
    drops = param.lr_policy in ("step", "exp", "plateau") or (param.lr_policy == "multistep" and param.stepvalue)
    if drops and not param.HasField("gamma"):
        raise ModelError(f"lr_policy {param.lr_policy!r} needs gamma, or the rate would drop to 0")
    if param.iter_size * param.average_loss > _MOST_LOSSES_KEPT:
        raise ModelError(f"iter_size times average_loss is above the limit of {_MOST_LOSSES_KEPT}")
    if param.momentum and param.type in ("AdaGrad", "RMSProp"):
        raise ModelError(f"{param.type} takes no momentum, but it is {param.momentum:g}")
    averages = {"RMSProp": ["rms_decay"], "AdaDelta": ["momentum"], "Adam": ["momentum", "momentum2"]}
    for field in averages.get(param.type, []):
        if not 0 <= getattr(param, field) < 1:
            raise ModelError(f"{field} is {getattr(param, field):g}; {param.type} needs it at least 0 and below 1")
    if param.larc and (param.type != "SGD" or param.momentum >= 1):
        raise ModelError(f"larc needs type SGD and a momentum below 1, not {param.type} and {param.momentum:g}")
    if param.lr_policy == "poly" and param.min_lr > param.base_lr:
        raise ModelError(f"lr_policy 'poly' cannot fall from base_lr {param.base_lr:g} to min_lr {param.min_lr:g}")


class Checked:
    """Programs may edit `solver.param`, so it is checked again whenever it has changed."""

    def __init__(self, param: Any) -> None:
        check_settings(param)
        self._values = _checked_values(param)

    def check_edits(self, param: Any) -> None:
        if (values := _checked_values(param)) != self._values:
            for field, old, new in zip(_BUILT_IN, self._values, values):
                if old != new:
                    raise ModelError(f"{field} cannot change from {old!r} to {new!r} once the solver is made")
            check_settings(param)
            self._values = values


def learning_rate(param: Any, iteration: int, plateau_drops: int = 0) -> float:
    try:
        if iteration < param.rampup_interval:
            floor, factor = param.rampup_lr, (iteration / param.rampup_interval) ** 2
        else:
            floor, factor = param.min_lr * (param.lr_policy == "poly"), _POLICIES[param.lr_policy](param, iteration)
            factor *= param.gamma**plateau_drops if param.lr_policy == "plateau" else 1
        rate = floor + (param.base_lr - floor) * factor
    except (ArithmeticError, KeyError):
        rate = math.nan
    if not 0 <= rate < math.inf:
        raise ModelError(
            f"lr_policy {param.lr_policy!r} with base_lr {param.base_lr:g} gives no rate at iteration {iteration}"
        )
    return max(rate, param.min_lr)


def rates(param: Any, rate: float, iteration: int) -> Rates:
    if param.type == "Adam":
        rate *= math.sqrt(1 - param.momentum2 ** (iteration + 1)) / (1 - param.momentum ** (iteration + 1))
    second = param.rms_decay if param.type == "RMSProp" else param.momentum2
    plain = Rates(
        rate, param.momentum, second, param.delta, param.weight_decay, param.clip_gradients, 1 / param.iter_size
    )
    if not param.larc:
        return plain
    return plain._replace(trust=(1 - param.momentum) * param.larc_eta, trust_caps=float(param.larc_policy == "clip"))
