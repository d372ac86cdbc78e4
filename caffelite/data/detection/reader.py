"""Batches of augmented pictures and their boxes, from a database of AnnotatedDatums."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...devices.formats import Array, Shape
from ...errors import DataError
from ..databases import Database
from ..draws import Purpose, draws, random_skip
from ..image_readers import record_numbers
from ..images import Colours
from ..lmdb_file import Record
from ..prefetch import Fill
from ..slot import Slot
from ..transform import Transform
from ..workers import Workers
from .augment import Augmented, Augmenter
from .objects import Annotated, Cropper, parse_annotated


def _moved(corners: Array, moves: Array) -> Array:
    return corners * moves[:, [0, 1, 0, 1]] + moves[:, [2, 3, 2, 3]]


@dataclass(frozen=True)
class AnnotatedReader:
    database: Database
    colours: Colours
    transform: Transform
    augment: Augmenter
    crop: Cropper
    batch: int
    rand_skip: int
    shuffle: bool
    always_boxed: bool  # whatever the records' type
    label_map: tuple[str, frozenset[int]] | None  # its path and its labels
    box_units: tuple[int, int] | None  # the width and height that corners are fractions of, if not the picture's

    def _load(self, record: Record, key: int) -> tuple[Annotated, Augmented]:
        try:
            sample = parse_annotated(record[1], self.colours)
            if self.label_map and (unknown := set(sample.objects[:, 0].tolist()) - self.label_map[1]):
                raise DataError(f"has a box of class {min(unknown):.0f}, which {self.label_map[0]} lacks")
            augmented = self.augment(sample.image, sample.objects, key)
        except DataError as error:
            raise DataError(f"{self.database.place(record[0])}: {error}") from None
        # Letting the decoded picture go keeps the memory to one a thread.
        return Annotated(augmented.image, sample.label, sample.objects, sample.boxed or self.always_boxed), augmented

    def shapes(self, seed: int) -> list[Shape]:
        with self.database.cursor() as cursor:
            [record] = cursor.records([random_skip(seed, self.rand_skip)])
        (image, _, objects, boxed), _ = self._load(record, int(draws(seed, Purpose.CHOICE, 0, 1)[0]))
        self.transform.check(image.shape, self.database.place(record[0]))
        labels = (1, 1, max(len(objects), 1), 8) if boxed else (self.batch, 1, 1, 1)
        return [self.transform.cropped((self.batch, *image.shape)), labels]

    @contextlib.contextmanager
    def open(self, seed: int, workers: Workers) -> Iterator[Fill]:
        numbers = record_numbers(seed, self.rand_skip, self.shuffle)

        def fill(first: int, slot: Slot) -> None:
            def place(at: int) -> str:
                return self.database.place(records[at][0])

            records = cursor.records(numbers(first, self.batch, cursor.count))
            keys = draws(seed, Purpose.CHOICE, first, self.batch).tolist()
            samples, moves = zip(*workers.map(lambda at: self._load(records[at], keys[at]), range(self.batch)))
            images = [sample.image for sample in samples]
            windows = self.transform.choose_windows(
                [image.shape for image in images], place, self.transform.random_numbers(seed, first, self.batch)
            )
            self.transform.store(images, windows, self._labels(samples, moves, windows, place), slot, workers)

        with self.database.cursor(any_order=self.shuffle) as cursor:
            yield fill

    def _labels(
        self, samples: Sequence[Annotated], moves: Sequence[Augmented], windows: Array, place: Callable[[int], str]
    ) -> Array:
        boxed = [sample.boxed for sample in samples]
        if not any(boxed):
            self.transform.check_labels(labels := [sample.label for sample in samples], place)
            return np.reshape(labels, (-1, 1, 1, 1))
        if not all(boxed):
            raise DataError(f"{place(boxed.index(False))}: is not for detection, but {place(boxed.index(True))} is")
        owners = np.repeat(np.arange(len(samples)), [len(sample.objects) for sample in samples])
        rows = np.column_stack([owners, np.concatenate([sample.objects for sample in samples])])
        self.transform.check_labels(rows[:, 1].astype(np.int64), lambda at: place(owners[at]))
        corners, stay = self.crop(_moved(rows[:, 3:7], np.array([each.into_crop for each in moves])[owners]))
        corners = _moved(corners, np.array([each.into_padding for each in moves])[owners])
        height, width = self.transform.cropped(samples[0].image.shape)[1:]
        if self.transform.crop_shape:
            sizes = np.array([sample.image.shape[:0:-1] for sample in samples])
            into_window = np.column_stack([sizes, -windows[:, 1::-1]]) / (width, height, width, height)
            corners, still = self.crop(_moved(corners, into_window[owners]))
            stay &= still
        mirrored = windows[owners, 2] == 1
        corners[mirrored, ::2] = 1 - corners[mirrored, 2::-2]
        rows[:, 3:7] = corners * (np.tile(np.divide((width, height), self.box_units), 2) if self.box_units else 1)
        return rows[stay][None, None] if stay.any() else np.full((1, 1, 1, 8), -1)
