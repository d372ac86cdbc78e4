"""`caffelite compare`: each layer's time and error on every engine, and a prototxt with the fastest."""

import argparse
from collections.abc import Mapping

from tqdm import tqdm

from ..checks.comparison import best_ms, compare, fill_blank_parameters, report
from ..checks.samples import sample
from ..engines import ENGINES
from ..net import TRAIN, Net
from ..plan.node import Node
from ..plan.rewrite import select_layers
from ..process.files import write_file
from ..process.glog import command_log
from ..proto.text import as_text, read_prototxt
from ..proto.upgrade import upgrade
from .flags import Parser
from .inspecting import add_model_arguments, load, refuse_to_overwrite
from .options import positive_count


def configure(parser: Parser) -> None:
    parser.flag("write", metavar="OUT.prototxt", help="save the net with each layer's fastest engine set")
    parser.flag("iterations", type=positive_count, default=5, help="each time is the best of so many; 5 by default")
    add_model_arguments(parser)


@command_log()
def run(options: argparse.Namespace) -> None:
    net = load(options, options.phase)
    if options.write:
        refuse_to_overwrite(options.write, *options.weights)
    if not options.weights:
        fill_blank_parameters(net)
    layers = sum(bool(node.top and (node.bottom or node.params)) for node in net.graph.written_nodes())
    results = compare(net, options.iterations, trained=bool(options.weights))
    comparisons = list(tqdm(results, total=layers, unit="layer", leave=False, disable=None))
    print(report(net, comparisons))
    if options.write:
        # A prototxt can name only the built-in engines.
        fastest = {row.node: row.fastest for row in comparisons if row.fastest and row.fastest in ENGINES}
        _write(options, net, fastest)
        print(f"Wrote {options.write}")
        _time_whole_net(net, fastest, options.iterations)


def _write(options: argparse.Namespace, net: Net, engines: Mapping[Node, str]) -> None:
    prototxt = read_prototxt(options.model)
    upgrade(prototxt)
    specs = select_layers(prototxt, net.graph.phase, options.level or 0, options.stage)
    written = dict.fromkeys(net.graph.composite_of.get(node, node) for node in net.graph.written_nodes())
    for spec, holder in zip(specs, written, strict=True):
        if (node := holder if isinstance(holder, Node) else holder.leaders[0]) in engines:
            spec.param.engine = engines[node]
    write_file(options.write, as_text(prototxt.net).encode())


def _time_whole_net(net: Net, engines: Mapping[Node, str], iterations: int) -> None:
    """Setting a layer's engine can undo a fusion or add a conversion, which no single layer's time shows."""
    graph = net.graph
    if any(node.layer.type == "MemoryData" for node in graph.nodes):
        return
    inputs = [
        (name, value)
        for node in graph.nodes
        if node.traits.role == "input"
        for name, value in zip(node.top_names, node.top)
    ]

    def passes() -> None:
        net.forward_pass()
        if net.graph.phase == TRAIN:
            net.backward_pass()

    times = []
    for chosen in ({}, engines):
        for node, engine in chosen.items():
            node.engine, node.strict = engine, False
        net.plan.forget()
        for name, value in inputs:
            net.blobs[name].data[...] = sample(graph, value, value.shape)
        times.append(best_ms(passes, iterations))
    print(f"The whole net takes {times[1]:.3f} ms with these engines, and {times[0]:.3f} ms as it was.")
