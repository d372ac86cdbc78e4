"""Teach a classifier new classes: give it a data layer, a new last layer and a loss, and train from its weights.

python examples/fine_tune.py [DEPLOY.prototxt WEIGHTS.caffemodel LIST.txt] [--save OUT.caffemodel]

The model ends in an InnerProduct or a Convolution, and then a Softmax. The list has a `picture label` line for each
picture, with paths from the list's folder. Its pictures are shuffled, and a fifth are held out.
"""

import random
import tempfile
from pathlib import Path

import toy
from google.protobuf import text_format

import caffelite as caffe
from caffelite.proto import caffe_pb2

BATCH = 10

parser = toy.parser(__doc__, "model", "weights", "pictures")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--rate", type=float, default=0.001)
parser.add_argument("--save", type=Path, help="where to write the new weights")
options = parser.parse_args()
if options.gpu:
    caffe.set_mode_gpu()
caffe.set_random_seed(0)


def training_net(model, classes, root, lists):
    deploy, spec = caffe.Net(model), caffe_pb2.NetParameter()
    *_, height, width = deploy.blobs[deploy.inputs[0]].shape
    reading = {"root_folder": str(root), "batch_size": BATCH, "new_height": height, "new_width": width}
    for phase, source in lists.items():
        spec.layer.add(
            name="pictures",
            type="ImageData",
            top=[deploy.inputs[0], "label"],
            include=[{"phase": phase}],
            transform_param={"mean_value": options.mean, "scale": options.scale},
            image_data_param={"source": str(source), **reading},
        )
    layers = text_format.Parse(model.read_text(encoding="utf-8-sig"), caffe_pb2.NetParameter()).layer
    if not layers or layers[-1].type != "Softmax":
        raise SystemExit(f"{model} must end in a Softmax `layer`; `caffelite upgrade_net_proto_text` renews old files")
    spec.layer.extend(layer for layer in layers[:-1] if layer.type != "Input")

    head = [layer for layer in spec.layer if layer.type in ("InnerProduct", "Convolution")][-1]
    head.name += "_new"  # weights load by name, so this layer starts afresh
    settings = head.inner_product_param if head.type == "InnerProduct" else head.convolution_param
    settings.num_output = classes
    settings.weight_filler.CopyFrom(caffe_pb2.FillerParameter(type="gaussian", std=0.001))
    del head.param[:]
    head.param.add(lr_mult=10)  # and its weights learn faster than the rest
    for kind, name in ("Accuracy", "accuracy"), ("SoftmaxWithLoss", "loss"):
        spec.layer.add(name=name, type=kind, bottom=[layers[-1].bottom[0], "label"], top=[name])
    return spec


with tempfile.TemporaryDirectory() as folder:
    given = options.model, options.weights, options.pictures
    model, weights, pictures = toy.files(given, folder, "deploy.prototxt", "digits.caffemodel", "letters.txt")
    lines = [line for line in pictures.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    random.Random(0).shuffle(lines)
    held_out, classes = len(lines) // 5, 1 + max(int(line.split()[-1]) for line in lines)
    lists = {caffe.TRAIN: Path(folder, "train.txt"), caffe.TEST: Path(folder, "test.txt")}
    lists[caffe.TRAIN].write_text("\n".join(lines[held_out:]), encoding="utf-8")
    lists[caffe.TEST].write_text("\n".join(lines[:held_out]), encoding="utf-8")

    settings = caffe_pb2.SolverParameter(
        net_param=training_net(model, classes, pictures.parent, lists),
        base_lr=options.rate,
        momentum=0.9,
        lr_policy="fixed",
        test_iter=[max(1, held_out // BATCH)],
        test_interval=options.steps + 1,
        test_initialization=False,
    )
    Path(folder, "solver.prototxt").write_text(str(settings), encoding="utf-8")
    solver = caffe.get_solver(Path(folder, "solver.prototxt"))
    print("starts afresh:", *solver.net.copy_from(weights).initial)
    print(f"accuracy before: {solver.test()[0].scores['accuracy']:.2f}")
    solver.step(options.steps)
    print(f"accuracy after: {solver.test()[0].scores['accuracy']:.2f}")
    if options.save:
        solver.net.save(options.save)
