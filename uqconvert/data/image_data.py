"""Image files as batches: decoded once, kept at their own depth, and augmented a batch at a time."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from uqconvert.data.augmentation import DICE, distort, shift_and_flip
from uqconvert.data.base import MEMORY_BYTES, Augment, Batch, DataSpec, IndexedData, Pass, runs_of
from uqconvert.data.images import UnreadableImage, warn_unreadable
from uqconvert.data.masks import read_mask, resize_masks
from uqconvert.data.preprocessing import ImagePreprocessing
from uqconvert.data.targets import Masks, MaskStacks
from uqconvert.errors import UQError

Example = tuple[Tensor, ...]  # The pixels, then the mask if there is one.
# A pass in order is for scoring, which seldom comes back, and whose memory should not grow with the data.
_MEMORY_BYTES_IN_ORDER = 2**25


class ImageData(IndexedData):
    """Image files with a target each, a mask file each, or neither."""

    def __init__(
        self, paths: Sequence[Path], spec: DataSpec, targets: Tensor | None = None, masks: Sequence[Path] = ()
    ) -> None:
        super().__init__(spec, targets is not None or bool(masks), len(paths), targets)
        self._targets = targets
        self._files = _Files(paths, masks, spec)

    def name_of(self, position: int) -> str:
        return str(self._files.paths[int(self._rows[position])])

    def numbered(self, batch_size: int, turns: slice = slice(None)) -> Iterator[tuple[Sequence[int], Batch]]:
        """An unreadable image keeps its position, and a batch of only those is given empty."""
        for run in runs_of(self.size, batch_size)[turns]:
            rows = self._rows[run.start : run.stop].tolist()
            (examples,) = self._files.load([rows], workers=0, memory=0)
            positions = [at for at, row in zip(run, rows, strict=True) if row not in self._files.unreadable]
            yield (
                positions,
                self._finished(self._batch(examples, False, torch.empty(0))) if examples else (None, None),
            )
        if len(self._files.unreadable) == len(self._files.paths):
            raise next(iter(self._files.unreadable.values()))
        self._files.report_unreadable()

    def _read(self, how: Pass) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(how.seed)
        batches = [rows.tolist() for rows in self._batch_rows(how, generator)]
        loaded = self._files.load(
            [rows[how.own(len(rows))] for rows in batches],
            how.workers,
            MEMORY_BYTES if how.shuffle else _MEMORY_BYTES_IN_ORDER,
        )
        read = 0
        try:
            for rows, examples in zip(batches, loaded, strict=True):
                dice = torch.rand(len(rows), DICE, generator=generator)[how.own(len(rows))]
                if how.parts > 1 and len(examples) < min(len(dice), 2):
                    raise UQError(
                        "Unreadable images leave one process without its part of a batch.",
                        "Remove them, or use a larger --batch-size.",
                    )
                if examples:
                    read += len(examples)
                    yield self._batch(examples, how.augment, dice[: len(examples)])
        finally:  # Also when the caller wants only the first batches.
            self._files.report_unreadable()
        if not read:
            raise UQError(f"None of the {self.size} images can be read.", "Check that they are image files.")

    def _batch(self, examples: list[tuple[int, Example]], augment: Augment, dice: Tensor) -> Batch:
        parts = [torch.stack(part) for part in zip(*(example for _, example in examples), strict=True)]
        if augment:
            parts = shift_and_flip(parts, dice)
        if augment == "strong":
            parts[0] = distort(parts[0], dice)
        inputs = self._files.preprocessing.normalise(parts[0])
        if len(parts) > 1:
            return inputs, (parts[1] if isinstance(self._reader, MaskStacks) else parts[1][:, 0]).long()
        return inputs, None if self._targets is None else self._targets[[row for row, _ in examples]]


class _Files:
    """Decodes on first use, and keeps what fits in memory. Subsets of the data share it."""

    def __init__(self, paths: Sequence[Path], masks: Sequence[Path], spec: DataSpec) -> None:
        self.paths, self.masks, self.reader = paths, masks, spec.reader
        self.preprocessing = image_preprocessing(spec)
        self.kept: dict[int, Example] = {}
        self.kept_bytes = 0
        self.unreadable: dict[int, UnreadableImage] = {}
        self.reported = 0

    def load(
        self, batches: list[list[int]], workers: int, memory: int
    ) -> Iterator[list[tuple[int, Example]]]:
        """Each batch's readable examples. Workers are threads that decode one batch ahead."""
        with ThreadPoolExecutor(max(workers, 1)) as pool:

            def start(rows: list[int]) -> Iterator[tuple[int, Example | None]]:
                missing = [row for row in dict.fromkeys(rows) if row not in self.kept]
                return zip(missing, (pool.map if workers else map)(self._try, missing), strict=True)

            pending = start(batches[0])
            for rows, following in zip(batches, [*batches[1:], []], strict=True):
                fresh = {row: self._keep(row, example, memory) for row, example in pending if example}
                pending = start(following)
                yield [(row, example) for row in rows if (example := self.kept.get(row) or fresh.get(row))]

    def report_unreadable(self) -> None:
        if len(self.unreadable) > self.reported:
            self.reported = len(self.unreadable)
            warn_unreadable([self.unreadable[row] for row in sorted(self.unreadable)], len(self.paths))

    def _keep(self, row: int, example: Example, memory: int) -> Example:
        size = sum(part.nbytes for part in example)
        if self.kept_bytes + size <= memory:
            self.kept[row] = example
            self.kept_bytes += size
        return example

    def _try(self, row: int) -> Example | None:
        try:
            return self._with_mask(row) if self.masks else (self.preprocessing.pixels(self.paths[row]),)
        except UnreadableImage as error:
            self.unreadable[row] = error
            return None

    def _with_mask(self, row: int) -> Example:
        planes, mask = self.preprocessing.planes(self.paths[row]), read_mask(self.masks[row], self.reader)
        (width, height), (mask_height, mask_width) = planes[0].size, mask.shape[-2:]
        if abs(width / height * mask_height / mask_width - 1) > 0.05:
            raise UQError(
                f"{self.masks[row]} is {mask_width} x {mask_height}, but its image is {width} x {height}.",
                "Give each mask the shape of its upright image.",
            )
        masks = resize_masks(mask.reshape(-1, mask_height, mask_width), self.preprocessing.input_size[1:])
        return self.preprocessing.fitted(planes, self.paths[row]), masks


def image_preprocessing(spec: DataSpec) -> ImagePreprocessing:
    if not isinstance(spec.preprocessing, ImagePreprocessing):
        raise UQError(
            "The data is images, but it is unknown how this model wants them prepared.",
            "Give --input-size, --mean and --std (in Python, preprocessing= to convert).",
        )
    return spec.preprocessing.uncropped() if isinstance(spec.reader, Masks) else spec.preprocessing
