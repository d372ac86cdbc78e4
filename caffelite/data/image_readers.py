"""Batches of labelled images, from a database or from a list of files."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ..devices.formats import Array, Shape
from ..errors import DataError
from .databases import Database
from .draws import Purpose, permutation, random_skip
from .gpu_jpeg import Files
from .images import Colours, load_image, read_bytes
from .jpeg import Canvas
from .lists import Label, ListedImage, ends_in_number, folder_prefix, pinned_path, read_image_list
from .lmdb_file import MappedRecords, Record
from .packing import Batch, Packer
from .prefetch import Fill
from .records import RecordParser
from .slot import Slot
from .transform import Transform
from .workers import Workers

Entry = TypeVar("Entry")


def parse_record(
    database: Database, parser: RecordParser, record: Record, canvas: Canvas | None = None
) -> tuple[Array, Label]:
    try:
        return parser.parse(record[1], canvas)
    except DataError as error:
        raise DataError(f"{database.place(record[0])}: {error}") from None


def _files_in(records: Sequence[Record], parser: RecordParser) -> tuple[Files, Sequence[Label]]:
    contents, labels, starts = zip(*[parser.file(value) for _, value in records])
    if isinstance(records, MappedRecords):
        return Files(list(contents), np.where(np.less(starts, 0), -1, records.starts + starts), records.mapping), labels
    return Files(list(contents), np.full(len(records), -1)), labels


def _epoch_orders(seed: int) -> Callable[[int, int], Array]:
    """Takes an epoch's number and its length, and remembers the last answer."""
    return functools.lru_cache(maxsize=1)(lambda epoch, count: permutation(seed, Purpose.ORDER, epoch * count, count))


def list_sampler(entries: Sequence[Entry], seed: int, rand_skip: int, shuffle: bool) -> Callable[[int], Entry]:
    """Gives the entry for a sample's number."""
    skip, order = random_skip(seed, rand_skip), _epoch_orders(seed)

    def entry(number: int) -> Entry:
        epoch, at = divmod(skip + number, len(entries))
        return entries[order(epoch, len(entries))[at] if shuffle else at]

    return entry


@dataclass(frozen=True)
class DatabaseReader:
    database: Database
    colours: Colours
    transform: Transform
    batch: int
    rand_skip: int
    shuffle: bool  # as in NVCaffe, from the second epoch on

    def shapes(self, seed: int) -> list[Shape]:
        with self.database.cursor() as cursor:
            [(key, value)] = cursor.records([random_skip(seed, self.rand_skip)])
        image, label = parse_record(self.database, RecordParser(self.colours), (key, value))
        self.transform.check(image.shape, self.database.place(key))
        return [self.transform.cropped((self.batch, *image.shape)), (self.batch, *np.shape(label))]

    def starts_encoded(self) -> bool:
        """What is wrong with a database is left for others to say."""
        with contextlib.suppress(DataError), self.database.cursor() as cursor:
            return len(RecordParser().file(cursor.records([0])[0][1])[0]) > 0
        return False

    @contextlib.contextmanager
    def open(self, seed: int, workers: Workers) -> Iterator[Fill]:
        parser, numbers = RecordParser(self.colours), record_numbers(seed, self.rand_skip, self.shuffle)
        packer = Packer(self.transform, workers, self.colours)

        def fill(first: int, slot: Slot) -> None:
            def place(at: int) -> str:
                return self.database.place(records[at][0])

            def load(at: int, canvas: Canvas | None) -> tuple[Array, Label]:
                return views[at] or parse_record(self.database, parser, records[at], canvas)

            records = cursor.records(numbers(first, self.batch, cursor.count))
            views: list[Any] = [parser.view(value) for _, value in records]
            random = self.transform.random_numbers(seed, first, self.batch)
            if all(views):
                images, labels = zip(*views)
                self.transform.pack(images, labels, place, random, slot, workers)
            else:
                packer.pack(Batch(load, lambda: _files_in(records, parser), place, random), slot)

        with self.database.cursor(any_order=self.shuffle) as cursor:
            yield fill


def record_numbers(seed: int, rand_skip: int, shuffle: bool) -> Callable[[int, int, int | None], Sequence[int]]:
    """Takes a batch's first sample, its size, and the database's size if that is known."""
    skip, order = random_skip(seed, rand_skip), _epoch_orders(seed)

    def shuffled(number: int, count: int) -> int:
        epoch, at = divmod(number, count)
        return order(epoch, count)[at] if epoch else at

    def numbers(first: int, batch: int, count: int | None) -> Sequence[int]:
        plain = range(skip + first, skip + first + batch)
        return [shuffled(number, count) for number in plain] if shuffle and count else plain

    return numbers


class ImageList:
    """A list file's images, all loaded in one way."""

    def __init__(
        self, source: str, root: str, colours: Colours, size: tuple[int, int] | None, label_size: int = 0
    ) -> None:
        self.entries = read_image_list(source, label_size)
        self._source, self._root, self.colours, self.size = source, folder_prefix(root), colours, size
        self._folder = pinned_path("")

    def path(self, entry: ListedImage) -> str:
        return os.path.join(self._folder, self._root + entry.name)

    def place(self, entry: ListedImage) -> str:
        return f"{self._source}: line {entry.line}: {self._root}{entry.name[:500]}"

    @contextlib.contextmanager
    def blame(self, entry: ListedImage) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            doubt = ends_in_number(entry.name) and not os.path.exists(self.path(entry))
            hint = "; if the numbers that end this name are labels too, count them in label_size" * doubt
            raise DataError(f"{self.place(entry)}: {error}{hint}") from None

    def files(self, entries: Sequence[ListedImage], workers: Workers) -> Files:
        return Files(
            workers.map_if_slow(lambda entry: read_bytes(self.path(entry)), entries), np.full(len(entries), -1)
        )

    def load(self, entry: ListedImage, canvas: Canvas | None = None) -> Array:
        with self.blame(entry):
            return load_image(self.path(entry), self.colours, self.size, canvas)


@dataclass(frozen=True)
class ListReader:
    images: ImageList
    transform: Transform
    batch: int
    rand_skip: int
    shuffle: bool

    def _sampler(self, seed: int) -> Callable[[int], ListedImage]:
        return list_sampler(self.images.entries, seed, self.rand_skip, self.shuffle)

    def shapes(self, seed: int) -> list[Shape]:
        entries, entry = self.images.entries, self._sampler(seed)(0)
        self.transform.check_labels([each.label for each in entries], lambda at: self.images.place(entries[at]))
        shape = self.images.load(entry).shape
        self.transform.check(shape, self.images.place(entry))
        return [self.transform.cropped((self.batch, *shape)), (self.batch, *np.shape(entry.label))]

    @contextlib.contextmanager
    def open(self, seed: int, workers: Workers) -> Iterator[Fill]:
        sample, images = self._sampler(seed), self.images
        packer = Packer(self.transform, workers, images.colours, images.size)

        def fill(first: int, slot: Slot) -> None:
            entries = [sample(number) for number in range(first, first + self.batch)]
            batch = Batch(
                lambda at, canvas: (images.load(entries[at], canvas), entries[at].label),
                lambda: (images.files(entries, workers), [entry.label for entry in entries]),
                lambda at: images.place(entries[at]),
                self.transform.random_numbers(seed, first, self.batch),
            )
            packer.pack(batch, slot)

        yield fill
