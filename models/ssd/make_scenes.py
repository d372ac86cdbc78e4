"""Scatter Fashion-MNIST items over coloured backgrounds, and describe each scene in VOC's XML."""

import argparse
import gzip
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

CLASSES = "t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle_boot"
ITEM_SIDES = 0.25, 0.45  # as shares of a scene's side
MOST_ITEMS = 4
TRIES = 8  # at finding a free place
FAINT = 16  # the darkest grey that is part of an item

Box = tuple[int, int, int, int]


def read_items(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def touch(a: Box, b: Box) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def make_scene(
    images: np.ndarray, labels: np.ndarray, side: int, random: np.random.Generator
) -> tuple[Image.Image, list[tuple[str, Box]]]:
    scene = Image.fromarray(random.integers(80, size=(4, 4, 3), dtype=np.uint8)).resize((side, side))
    objects: list[tuple[str, Box]] = []
    for index in random.integers(len(images), size=random.integers(MOST_ITEMS) + 1):
        item = Image.fromarray(images[index]).resize((round(side * random.uniform(*ITEM_SIDES)),) * 2)
        item = item.crop(Image.fromarray(np.asarray(item) >= FAINT).getbbox())
        places = random.integers([side - item.width + 1, side - item.height + 1], size=(TRIES, 2)).tolist()
        boxes = ((x, y, x + item.width, y + item.height) for x, y in places)
        if box := next((box for box in boxes if not any(touch(box, other) for _, other in objects)), None):
            scene.paste(tuple(random.integers(170, 256, size=3).tolist()), box, mask=item)
            objects.append((CLASSES[labels[index]], box))
    return scene, objects


def add(parent: ElementTree.Element, tag: str, **fields: object) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag)
    for name, value in fields.items():
        ElementTree.SubElement(element, name).text = str(value)
    return element


def annotation(side: int, objects: list[tuple[str, Box]]) -> ElementTree.ElementTree:
    root = ElementTree.Element("annotation")
    add(root, "size", width=side, height=side, depth=3)
    for name, (xmin, ymin, xmax, ymax) in objects:
        add(add(root, "object", name=name, difficult=0), "bndbox", xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax)
    ElementTree.indent(root)
    return ElementTree.ElementTree(root)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("items", type=Path, help="the folder with Fashion-MNIST's four .gz files")
    parser.add_argument("folder", type=Path, help="gets train/, test/, train.txt, test.txt and classes.txt")
    parser.add_argument("--scenes", type=int, default=10_000, help="to train on; a tenth as many are made to test on")
    parser.add_argument("--side", type=int, default=96, help="of a scene, in pixels")
    options = parser.parse_args()
    if options.scenes < 10 or not 32 <= options.side <= 4096:
        parser.error("--scenes must be at least 10, and --side from 32 to 4096")
    try:
        items = {"train": read_items(options.items, "train"), "test": read_items(options.items, "t10k")}
    except (OSError, EOFError, ValueError) as error:
        parser.error(f"{options.items} does not hold Fashion-MNIST: {error}")

    random = np.random.default_rng(0)
    for part, count in ("train", options.scenes), ("test", options.scenes // 10):
        (options.folder / part).mkdir(parents=True, exist_ok=True)
        stems = [f"{part}/{number:05}" for number in range(count)]
        for stem in stems:
            scene, objects = make_scene(*items[part], options.side, random)
            scene.save(options.folder / f"{stem}.jpg", quality=92)
            annotation(options.side, objects).write(options.folder / f"{stem}.xml")
        (options.folder / f"{part}.txt").write_text("".join(f"{stem}.jpg {stem}.xml\n" for stem in stems), "utf-8")
    (options.folder / "classes.txt").write_text("".join(f"{name}\n" for name in CLASSES), "utf-8")


if __name__ == "__main__":
    main()
