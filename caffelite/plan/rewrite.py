"""From the layers of a prototxt to those of a net: phase, stage and level rules, and automatic Splits."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import ModelError, did_you_mean
from ..proto import caffe_pb2
from ..proto.text import Prototxt


class LayerSpec(NamedTuple):
    param: Any  # a LayerParameter
    place: str
    in_place: frozenset[str] = frozenset()  # tops that have the name of one of the layer's bottoms in the file
    fills: bool = True  # otherwise a weight file is about to overwrite its parameters


def select_layers(prototxt: Prototxt, phase: int, level: int, stages: Sequence[str]) -> list[LayerSpec]:
    active = {*prototxt.net.state.stage, *stages}

    def met(rule: Any) -> bool:
        return (
            (not rule.HasField("phase") or rule.phase == phase)
            and (not rule.HasField("min_level") or rule.min_level <= level)
            and (not rule.HasField("max_level") or rule.max_level >= level)
            and active.issuperset(rule.stage)
            and active.isdisjoint(rule.not_stage)
        )

    specs = []
    made: set[str] = set()
    left_out: dict[str, str] = {}  # by top, the layers that the rules drop
    for index, layer in enumerate(prototxt.net.layer):
        if layer.include and layer.exclude:
            raise ModelError(f"{prototxt.place(index)}: give include rules or exclude rules, not both")
        if not (any(map(met, layer.include)) if layer.include else not any(map(met, layer.exclude))):
            left_out |= dict.fromkeys(layer.top, layer.name)
            continue
        if lost := [name for name in layer.bottom if name in left_out and name not in made]:
            raise ModelError(
                f"{prototxt.place(index)}: its bottom {lost[0]!r} comes from layer {left_out[lost[0]]!r}, which its "
                f"rules leave out of phase {caffe_pb2.Phase.Name(phase)} at level {level} with stages {sorted(active)}"
            )
        made.update(layer.top)
        specs.append(LayerSpec(layer, prototxt.place(index), frozenset(layer.top) & frozenset(layer.bottom)))
    return specs


def insert_splits(specs: Sequence[LayerSpec]) -> list[LayerSpec]:
    """Give every top at most one consumer, under Caffe's names. A loss weight counts as a consumer."""
    producers: dict[str, tuple[int, int]] = {}
    consumers: dict[tuple[int, int], list[tuple[Any, int]]] = defaultdict(list)
    for index, (layer, place, *_) in enumerate(specs):
        for position, name in enumerate(layer.bottom):
            if name not in producers:
                later = [spec.param.name for spec in specs[index + 1 :] if name in set(spec.param.top) - spec.in_place]
                hint = f"; move layer {later[0]!r} before this one" if later else did_you_mean(name, producers)
                raise ModelError(f"{place}: no earlier layer has the top {name!r}{hint}")
            consumers[producers[name]].append((layer, position))
        producers.update({name: (index, position) for position, name in enumerate(layer.top)})

    result = []
    for index, spec in enumerate(specs):
        result.append(spec)
        layer = spec.param
        for position, name in enumerate(layer.top):
            weight = layer.loss_weight[position] if position < len(layer.loss_weight) else 0
            users = consumers[index, position]
            if len(users) + bool(weight) < 2:
                continue
            split = caffe_pb2.LayerParameter(name=f"{name}_{layer.name}_{position}_split", type="Split", bottom=[name])
            split.top.extend(f"{split.name}_{number}" for number in range(len(users) + bool(weight)))
            if weight:
                split.loss_weight.extend([weight] + [0] * len(users))
                layer.loss_weight[position] = 0
            for (user, bottom), top in zip(users, split.top[bool(weight) :]):
                user.bottom[bottom] = top
            result.append(LayerSpec(split, f"{spec.place}: its Split"))
    return result
