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
from .augment import Augmenter
from .objects import Annotated, Cropper, parse_annotated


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

    def _load(self, record: Record, key: int) -> Annotated:
        try:
            image, label, objects, boxed = parse_annotated(record[1], self.colours)
            if self.label_map and (unknown := set(objects[:, 0].tolist()) - self.label_map[1]):
                raise DataError(f"has a box of class {min(unknown):.0f}, which {self.label_map[0]} lacks")
            image, objects = self.augment(image, objects, key)
        except DataError as error:
            raise DataError(f"{self.database.place(record[0])}: {error}") from None
        return Annotated(image, label, objects, boxed or self.always_boxed)

    def shapes(self, seed: int) -> list[Shape]:
        with self.database.cursor() as cursor:
            [record] = cursor.records([random_skip(seed, self.rand_skip)])
        image, _, objects, boxed = self._load(record, int(draws(seed, Purpose.CHOICE, 0, 1)[0]))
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
            samples = workers.map(lambda at: self._load(records[at], keys[at]), range(self.batch))
            images = [sample.image for sample in samples]
            windows = self.transform.choose_windows(
                images, place, self.transform.random_numbers(seed, first, self.batch)
            )
            self.transform.store(images, windows, self._labels(samples, windows, place), slot, workers)

        with self.database.cursor(any_order=self.shuffle) as cursor:
            yield fill

    def _labels(self, samples: Sequence[Annotated], windows: Array, place: Callable[[int], str]) -> Array:
        boxed = [sample.boxed for sample in samples]
        if not any(boxed):
            self.transform.check_labels(labels := [sample.label for sample in samples], place)
            return np.reshape(labels, (-1, 1, 1, 1))
        if not all(boxed):
            raise DataError(f"{place(boxed.index(False))}: is not for detection, but {place(boxed.index(True))} is")
        owners = np.repeat(np.arange(len(samples)), [len(sample.objects) for sample in samples])
        rows = np.column_stack([owners, np.concatenate([sample.objects for sample in samples])])
        self.transform.check_labels(rows[:, 1].astype(np.int64), lambda at: place(owners[at]))
        corners, (height, width) = rows[:, 3:7], self.transform.cropped(samples[0].image.shape)[1:]
        if self.transform.crop_shape:
            sizes = np.array([sample.image.shape[1:] for sample in samples])[owners]
            corners = (corners * sizes[:, [1, 0, 1, 0]] - windows[owners][:, [1, 0, 1, 0]]) / ((width, height) * 2)
        corners, stay = self.crop(corners)
        mirrored = windows[owners, 2] == 1
        corners[mirrored, ::2] = 1 - corners[mirrored, 2::-2]
        rows[:, 3:7] = corners * (np.tile(np.divide((width, height), self.box_units), 2) if self.box_units else 1)
        return rows[stay][None, None] if stay.any() else np.full((1, 1, 1, 8), -1)
