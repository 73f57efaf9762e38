"""Texts as `Data`: tokenised once, and padded only as far as each batch needs."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from itertools import chain
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from uqconvert.data.base import Batch, DataSpec, IndexedData, Pass
from uqconvert.data.conll import Sentence
from uqconvert.data.label_files import are_empty
from uqconvert.data.preprocessing.text import EncodedText, TextPreprocessing
from uqconvert.data.splits import rows_of_split
from uqconvert.data.table_formats import is_frame, record_of
from uqconvert.data.tables import Table, is_table
from uqconvert.data.tag_schemes import in_pieces, in_scheme, marks_entities, model_types
from uqconvert.data.targets import BinaryLabels, ClassIndices, Tags
from uqconvert.data.text_sources import Texts, as_many_as, find_texts, tagged_sentences
from uqconvert.data.text_tables import holds_lists, is_category, label_columns, text_columns, with_class_names
from uqconvert.errors import UQError

# A shuffled pass sorts this many batches at a time: little padding, and other neighbours in each epoch.
_BATCHES_SORTED_TOGETHER = 16


class TextData(IndexedData):
    """`targets` has a row for each text or, for tags, a list holds an array as long as each text.

    `iob1` has the same tags for a model that writes IOB1. `numbered` gives whole texts, for a model to predict on.
    `batches` are for the network itself, so they hold a tagger's long texts as their windows.
    """

    preprocessing: TextPreprocessing
    _keeps_whole = False

    def __init__(
        self,
        texts: Sequence[EncodedText],
        spec: DataSpec,
        targets: Tensor | list[np.ndarray] | None = None,
        iob1: list[np.ndarray] | None = None,
    ) -> None:
        super().__init__(
            spec, targets is not None, len(texts), targets if isinstance(targets, Tensor) else None
        )
        self._texts, self._targets, self._reader = texts, targets, spec.reader
        self._iob1 = iob1
        self._lengths = torch.tensor([len(each.ids) for each in texts])

    @property
    def texts(self) -> list[EncodedText]:
        return [self._texts[row] for row in self._rows.tolist()]

    def how_to_label(self) -> str:
        return "Add a label column, or name it with --target. Tags come from a CoNLL file."

    def name_of(self, position: int) -> str:
        return self._texts[int(self._rows[position])].text

    def example_at(self, position: int) -> EncodedText:
        return self._texts[int(self._rows[position])]

    def in_iob1(self) -> Self:
        other = copy(self)
        other._targets = self._iob1
        return other

    def shortest_unlike_iob1(self, count: int) -> list[int]:
        """The positions of some texts whose tags would be others in IOB1."""
        if self._iob1 is None or self._targets is None:
            return []
        order, rows = self._order().tolist(), self._rows.tolist()
        return [at for at in order if (self._iob1[rows[at]] != self._targets[rows[at]]).any()][:count]

    def numbered(self, batch_size: int, turns: slice = slice(None)) -> Iterator[tuple[Sequence[int], Batch]]:
        whole = copy(self)
        whole._keeps_whole = True
        return IndexedData.numbered(whole, batch_size, turns)

    def _order(self) -> Tensor:
        return self._lengths[self._rows].argsort(stable=True)

    def _batch_rows(self, how: Pass, generator: torch.Generator) -> Sequence[Tensor]:
        batches = super()._batch_rows(how, generator)
        if not how.shuffle:
            return batches
        pools = torch.cat(list(batches)).split(how.batch_size * _BATCHES_SORTED_TOGETHER)
        rows = torch.cat([pool[self._lengths[pool].argsort(stable=True)] for pool in pools])
        batches = rows.split([len(batch) for batch in batches])
        return [batches[number] for number in torch.randperm(len(batches), generator=generator).tolist()]

    def _read(self, how: Pass) -> Iterator[Batch]:
        for batch in self._batch_rows(how, torch.Generator().manual_seed(how.seed)):
            rows = batch[how.own(len(batch))].tolist()
            x, y = self.preprocessing.batch([self._texts[row] for row in rows]), self._targets_of(rows)
            if (
                not self._keeps_whole
                and isinstance(self._reader, Tags)
                and (windows := self.preprocessing.windows(x))
            ):
                x, y = windows.inputs(x), windows.targets(y, self._reader.ignore_index)
            yield x, y

    def _targets_of(self, rows: list[int]) -> Tensor | None:
        if isinstance(self._targets, list):
            assert isinstance(self._reader, Tags)
            return self.preprocessing.padded([self._targets[row] for row in rows], self._reader.ignore_index)
        return None if self._targets is None else self._targets[rows]


def holds_text(data: Any) -> bool:
    """Whether `data` is a path, a table or strings, and not tensors that are already tokenised."""
    if isinstance(data, str | PathLike) or hasattr(data, "iloc") or is_frame(data):
        return True
    data = record_of(data) or data
    if isinstance(data, Mapping):
        return not any(isinstance(value, Tensor) for value in data.values()) and any(
            map(holds_text, data.values())
        )
    if isinstance(data, Tensor) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        return False
    return getattr(data, "ndim", 1) > 0 and len(data) > 0 and holds_text(data[0])


def open_texts(data: Any, spec: DataSpec, split: str) -> TextData:
    preprocessing = spec.preprocessing
    assert isinstance(preprocessing, TextPreprocessing)
    if (labelled := _as_columns(data, spec)) is not None:
        data, spec = labelled, replace(spec, target=("label",))
    found = find_texts(data, (*preprocessing.columns, *spec.target))
    if isinstance(found, Texts):
        return TextData(preprocessing.encode(as_many_as(preprocessing.columns, found)), spec)
    if isinstance(found, Table):
        return _open_table(found, preprocessing, spec, split)
    return _open_sentences(found, data, preprocessing, spec)


def _as_columns(data: Any, spec: DataSpec) -> dict[str, Sequence[Any]] | None:
    """(texts, labels) or [(text, label), ...] as a table. Two strings are a pair unless the second reads as a class."""
    if isinstance(data, str | PathLike) or hasattr(data, "iloc") or is_table(data):
        return None
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], str | tuple):
        texts, labels = list(data[0]), list(data[1])
    elif all(isinstance(item, list | tuple) and len(item) == 2 for item in data):
        texts, labels = map(list, zip(*data, strict=True))
        classes = {name.casefold() for name in spec.class_names or ()}
        are_texts = all(isinstance(each, str) for each in (*texts, *labels))
        if are_texts and not {label.casefold() for label in labels} <= classes and not is_category(labels):
            return None
    else:
        return None
    if len(texts) != len(labels):
        raise UQError(
            f"There are {len(texts)} texts and {len(labels)} labels.", "Give one label for each text."
        )
    parts = list(zip(*Texts.of_list(texts).items, strict=True))
    known = getattr(spec.preprocessing, "columns", ())
    return {
        **dict(zip(known if len(known) == len(parts) else ("text", "text 2"), parts, strict=False)),
        "label": labels,
    }


def _open_table(whole: Table, preprocessing: TextPreprocessing, spec: DataSpec, split: str) -> TextData:
    rows, reader, names = rows_of_split(whole, split, preprocessing.ignored), spec.reader, spec.class_names
    ids = [name for name in spec.id_columns if name not in (*preprocessing.columns, *spec.target)]
    table = rows.without([*preprocessing.ignored, *ids])
    columns = text_columns(table, preprocessing.columns, spec.target, names or ())
    labels = label_columns(table, columns, spec.target, names or (), reader.several_columns)
    if isinstance(reader, Tags) and labels and holds_lists(table, columns[0]):
        indexed = names or tuple(map(str, range(reader.classes)))
        sentences, classes = tagged_sentences(table, columns[0], labels[0], indexed)
        spec = replace(spec, class_names=tuple(classes))
        return _open_sentences(sentences, table.source, preprocessing, spec).with_ids(rows)
    texts, targets = preprocessing.encode(Texts.of_table(table, columns)), None
    is_unlabelled = not labels or (reader.several_columns and are_empty(table, labels))
    if not is_unlabelled and not isinstance(reader, Tags):
        if isinstance(reader, ClassIndices | BinaryLabels):
            indexed = names or tuple(map(str, range(reader.classes)))
            if (named := with_class_names(table, labels[0], indexed)) is not table:
                table, names = named, indexed
        targets, names = reader.from_columns(table, labels, names, whole)
    spec = replace(spec, class_names=names, preprocessing=replace(preprocessing, columns=columns))
    return TextData(texts, spec, targets).with_ids(rows)


def _open_sentences(
    sentences: list[Sentence], source: object, preprocessing: TextPreprocessing, spec: DataSpec
) -> TextData:
    texts, reader = preprocessing.encode(Texts.of_sentences(sentences, source)), spec.reader
    if not isinstance(reader, Tags) or not sentences[0].tags:
        return TextData(texts, spec)
    written = [sentence.tags for sentence in sentences]
    tags = [tag for each in written for tag in each]
    names = spec.class_names or reader.from_names(tags, None, source, ())[1] or ()
    types = model_types(set(tags), names, source) if marks_entities(names) else {}
    # `predict` reads a tag at each start of a word, so an entity is right only if those inside the file's words are too.
    by_piece = preprocessing.tagging and marks_entities(names)
    starts = preprocessing.word_starts_of(texts) if by_piece else [None] * len(texts)
    places = [
        _tagged_tokens(*each, preprocessing.markup) for each in zip(sentences, texts, starts, strict=True)
    ]
    index = {None: reader.ignore_index} | {name: at for at, name in enumerate(names)}

    @cache
    def labels(label: int, count: int) -> list[int]:
        return [label] if count == 1 else [index[each] for each in in_pieces(names[label], count, names)]

    def aligned(iob1: bool) -> list[np.ndarray]:
        indices = reader.from_names(in_scheme(written, names, types, iob1), names, source, ())[0]
        rows = [np.full(len(text.ids), reader.ignore_index) for text in texts]
        for row, (words, counts, tokens), own in zip(
            rows, places, indices.split([*map(len, written)]), strict=True
        ):
            row[tokens] = [*chain.from_iterable(map(labels, own[words].tolist(), counts))]
        return rows

    return TextData(texts, replace(spec, class_names=names), aligned(False), aligned(True) if types else None)


def _tagged_tokens(
    sentence: Sentence, text: EncodedText, is_start: np.ndarray | None, markup: tuple[int, int]
) -> tuple[list[int], list[int], np.ndarray]:
    """The words that have a tagged token, how many each has, and those tokens. With no `is_start`, it is each word's first."""
    starts = np.cumsum([0, *(len(word) + 1 for word in sentence.words[:-1])])
    tokens = np.arange(markup[0], len(text.ids) - markup[1]) if is_start is None else np.flatnonzero(is_start)
    # By a token's last character, since some tokenizers count the space before a word as part of it.
    owners = np.searchsorted(starts, text.offsets[tokens, 1], "right") - 1
    words, first, counts = np.unique(owners, return_index=True, return_counts=True)
    if is_start is None:
        return words.tolist(), [1] * len(words), tokens[first]
    return words.tolist(), counts.tolist(), tokens
