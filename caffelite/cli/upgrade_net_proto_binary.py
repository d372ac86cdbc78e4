"""`caffelite upgrade_net_proto_binary`: an old weight file in today's form."""

import argparse

from google.protobuf.message import DecodeError

from ..errors import ModelError
from ..process.files import read_file, write_file
from ..proto import caffe_pb2
from ..proto.diagnose import why_unreadable
from ..proto.text import Prototxt
from .upgrade_net_proto_text import bring_up_to_date
from .upgrade_net_proto_text import configure as configure


def run(options: argparse.Namespace) -> None:
    content = read_file(options.old)
    try:
        net = caffe_pb2.NetParameter.FromString(content)
        if not (net.layer or net.layers):
            raise DecodeError
    except DecodeError:
        raise ModelError(f"{options.old}: {why_unreadable(content, 'BVLC Caffe weight file')}") from None
    if not (net.input_dim or net.input_shape):  # old weight files name their inputs, but give no shapes
        net.ClearField("input")
    bring_up_to_date(Prototxt(net, options.old, [0] * (len(net.layer) + len(net.layers))))
    write_file(options.new, net.SerializePartialToString())
