"""Classify a picture, with a model that takes BGR from 0 to 255, less a mean.

python examples/classify.py [DEPLOY.prototxt WEIGHTS.caffemodel PICTURE] [--labels FILE]
"""

import tempfile
from pathlib import Path

import numpy as np
import toy

import caffelite as caffe

parser = toy.parser(__doc__, "model", "weights", "picture")
parser.add_argument("--labels", type=Path, help="the classes' names, one a line")
options = parser.parse_args()
if options.gpu:
    caffe.set_mode_gpu()

with tempfile.TemporaryDirectory() as folder:
    given = options.model, options.weights, options.picture
    model, weights, picture = toy.files(given, folder, "deploy.prototxt", "digits.caffemodel", "7.png")
    # load_image gives RGB from 0 to 1.
    net = caffe.Classifier(
        model, weights, mean=np.array(options.mean), input_scale=options.scale, raw_scale=255, channel_swap=(2, 1, 0)
    )
    scores = net.predict([caffe.io.load_image(picture)], oversample=False).ravel()

names = options.labels.read_text(encoding="utf-8-sig").strip().splitlines() if options.labels else range(len(scores))
if len(names) != len(scores):
    raise SystemExit(f"{options.labels} has {len(names)} lines, and the model has {len(scores)} classes")
print(f"{picture.name} is:")
for best in np.argsort(-scores)[:5]:
    print(f"{scores[best]:8.3f}  {names[best]}")
