"""Cut a text file into the windows that train_test.prototxt reads. Each byte of its UTF-8 is a token."""

import argparse
from pathlib import Path

import h5py
import numpy as np

STEPS = 64
FEWEST_WINDOWS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    path, folder = parser.parse_args().text, Path("data/gpt")
    try:
        tokens = np.frombuffer(path.read_text(encoding="utf-8-sig").encode(), np.uint8)
    except (OSError, UnicodeError) as error:
        parser.error(f"{path}: {error}")
    count = (len(tokens) - 1) // STEPS
    if count < FEWEST_WINDOWS:
        parser.error(f"{path}: has {len(tokens)} bytes, and at least {FEWEST_WINDOWS * STEPS + 1} are needed")
    folder.mkdir(parents=True, exist_ok=True)
    cut = count - count // FEWEST_WINDOWS
    for name, rows in ("train", slice(cut)), ("test", slice(cut, None)):
        with h5py.File(folder / f"{name}.h5", "w") as file:
            for key, first in ("tokens", 0), ("targets", 1):
                file[key] = tokens[first : first + count * STEPS].reshape(count, STEPS)[rows]
        (folder / f"{name}.txt").write_text(f"{folder.as_posix()}/{name}.h5\n", encoding="utf-8")
    print(f"Wrote {cut} windows to train on and {count - cut} to test on, in {folder}")


if __name__ == "__main__":
    main()
