"""`caffelite draw`: a picture of a net, through Graphviz."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..errors import DataError, ModelError, logger
from ..plan.rewrite import select_layers
from ..process.files import write_file
from ..process.glog import command_log
from ..proto import caffe_pb2
from ..proto.text import read_prototxt
from ..proto.upgrade import upgrade
from ..reports.diagram import Item, diagram, items_of
from ..reports.graphviz import DIRECTIONS, save
from .flags import Parser
from .inspecting import add_flags, load, refuse_to_overwrite
from .options import start_log


def configure(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the net's prototxt")
    parser.add_argument("picture", metavar="OUT", help="a .svg, .png, .pdf or .dot file to write")
    parser.flag("rankdir", type=str.upper, choices=DIRECTIONS, default="TB", help="TB (top to bottom) by default")
    add_flags(parser, ("ALL", "TEST", "TRAIN"))


@command_log()
def run(options: argparse.Namespace) -> None:
    start_log(options)
    refuse_to_overwrite(options.picture, options.model)
    prototxt = read_prototxt(options.model, options.allow_python)
    upgrade(prototxt)
    layers: dict[str, list[Item]] = {}
    for phase in ("TEST", "TRAIN") if options.phase == "ALL" else (options.phase,):
        specs = select_layers(prototxt, caffe_pb2.Phase.Value(phase), options.level or 0, options.stage)
        if (items := [Item(spec.param, list(spec.param.bottom)) for spec in specs]) and items not in layers.values():
            layers[phase] = items
    if not layers:
        raise ModelError(f"{options.model}: has no layers for this phase, level and stage")
    nets = {phase: _built(options, phase, items) for phase, items in layers.items()}
    graph = diagram(prototxt.net.name, nets, options.rankdir)
    if Path(options.picture).suffix.lower() in (".dot", ".gv"):  # the source needs no Graphviz
        write_file(options.picture, graph.to_string().encode())
    else:
        save(graph, options.picture)


def _built(options: argparse.Namespace, phase: str, unbuilt: Sequence[Item]) -> Sequence[Item]:
    """A net whose database or layer types are missing is still worth seeing."""
    try:
        built = items_of(load(options, phase, needs_data=False).plan)
    except (ModelError, DataError) as error:
        if options.shape or options.engine or options.weights or options.gpu:
            raise
        logger.warning("The %s net cannot be built, so it is drawn without shapes and engines: %s", phase, error)
        return unbuilt
    # An Input that stands in for a data layer is drawn as that layer.
    return [item._replace(param=own.param) if item.param.type == "Input" else item for item, own in zip(built, unbuilt)]
