"""`caffelite export`: a model as ONNX."""

import argparse

from ..errors import logger
from ..export import export_onnx
from ..net import TEST, Net
from ..process.glog import command_log, init_log
from .flags import Parser
from .inspecting import add_shape_flag, refuse_to_overwrite, set_shapes
from .options import commas, serve_python_layers


def configure(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the net's prototxt")
    parser.add_argument("weights", metavar="WEIGHTS", help="its weights")
    parser.add_argument("onnx", metavar="OUT", help="the .onnx file to write")
    parser.flag(
        "outputs", type=commas, metavar="BLOB[,BLOB]", help="the blobs to compute; by default the net's outputs"
    )
    add_shape_flag(parser)
    parser.switch("dynamic_size", "leave the height and width of images dynamic")
    parser.flag("level", type=int, help="the net's level")
    parser.flag("stage", type=commas, default=[], metavar="A[,B]", help="the net's stages")
    parser.switch("check", "--nocheck does not run the result in ONNX Runtime", default=True)
    parser.switch("allow_python", "--noallow_python refuses Python layers", default=True)


@command_log()
def run(options: argparse.Namespace) -> None:
    init_log(1)
    serve_python_layers(options)
    refuse_to_overwrite(options.onnx, options.model, options.weights)
    net = Net(options.model, TEST, options.level, options.stage, precision="fp32", allow_python=options.allow_python)
    if initial := net.copy_from(options.weights).initial:
        logger.warning(
            "%s has no weights for %s: their initial values are exported", options.weights, ", ".join(initial)
        )
    set_shapes(net, options)
    error = export_onnx(
        net, options.onnx, outputs=options.outputs, check=options.check, dynamic_size=options.dynamic_size
    )
    print(f"Wrote {options.onnx}")
    if error is not None:
        print(f"Largest error in ONNX Runtime: {error:.1e} (relative to an output's largest value)")
