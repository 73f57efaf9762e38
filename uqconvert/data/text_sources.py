"""Find the texts in a file, a table or a list. It needs no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

from uqconvert.data.conll import Sentence, is_conll, read_conll
from uqconvert.data.images import is_image_name
from uqconvert.data.label_files import are_placeholders
from uqconvert.data.tables import BINARY_SUFFIXES, JSON_SUFFIXES, ROWS_IN_PART, Table, is_row, is_table
from uqconvert.data.text import read_lines
from uqconvert.data.text_tables import (
    USUAL_HEADERS,
    read_text_parts,
    read_text_table,
    text_columns,
    warn_of_gaps,
)
from uqconvert.errors import MAX_TEXT_CHARACTERS, UQError

FORMS = "Give a table, a .txt file with one text a line, or a list of strings."


@dataclass(frozen=True)
class Texts:
    """Each item is one text or a pair. `rows` says where each stands in `source`, counted in `unit`."""

    items: Sequence[tuple[str, ...]]
    source: str
    rows: Sequence[int]
    unit: str = "row"

    def __post_init__(self) -> None:
        if not self.items:
            raise UQError(f"{self.source} has no texts.", FORMS)
        for at, item in enumerate(self.items):
            if (length := max(map(len, item))) > MAX_TEXT_CHARACTERS:
                raise UQError(
                    f"{self.place(at)} holds a text of {length:,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}.",
                    "Shorten it or split it. If it is many texts, look for a missing line end or quotation mark.",
                )
            if not all(map(str.strip, item)):
                raise UQError(f"{self.place(at)} is empty.", "Fill it, or remove it.")

    def place(self, at: int) -> str:
        return f"{self.source}, {self.unit} {self.rows[at]},"

    @classmethod
    def of_table(cls, table: Table, columns: Sequence[str]) -> "Texts":
        parts = [table.sentences(name) for name in columns]
        return cls(list(zip(*parts, strict=True)), table.source, table.row_numbers)

    @classmethod
    def of_sentences(cls, sentences: Sequence[Sentence], source: object) -> "Texts":
        return cls(
            [(each.text,) for each in sentences], str(source), [each.line for each in sentences], "line"
        )

    @classmethod
    def of_list(cls, items: Sequence[Any]) -> "Texts":
        found = [tuple(item) if isinstance(item, list | tuple) else (item,) for item in items]
        for at, item in enumerate(found):
            if (
                len(item) != len(found[0])
                or len(item) not in (1, 2)
                or not all(isinstance(t, str) for t in item)
            ):
                raise UQError(
                    f"The list, index {at}, holds {items[at]!r:.60}.",
                    "Give only strings, or only pairs of strings.",
                )
        return cls(found, "The list", range(len(found)), "index")


def unlabelled_texts(data: Any, columns: Sequence[str], ignored: Sequence[str]) -> Texts:
    """Any labels are passed over, so they need not name the model's classes."""
    found = find_texts(data, columns)
    if isinstance(found, Table):
        return Texts.of_table(found, text_columns(found.without(ignored), columns))
    return as_many_as(columns, found if isinstance(found, Texts) else Texts.of_sentences(found, data))


def text_parts(data: Any, expected: Sequence[str]) -> Iterator[tuple[Sequence[int], Table | Texts]]:
    """A table or a file of texts, some thousands of rows at a time, with their positions in it, counted from 0."""
    if holds_table(data, expected):
        yield from ((part.positions.tolist(), part) for part in read_text_parts(data, expected))
    elif is_conll(path := Path(data).expanduser()):
        sentences = read_conll(path)
        yield range(len(sentences)), Texts.of_sentences(sentences, path)
    else:
        yield from (([line - 1 for line in texts.rows], texts) for texts in _lines(path, ROWS_IN_PART))


def as_many_as(columns: Sequence[str], texts: Texts) -> Texts:
    if len(columns) == 2 and len(texts.items[0]) == 1:
        raise UQError(
            f"{texts.source} holds single texts, and the model takes pairs.",
            f"Give pairs, or a table with the columns {columns[0]!r} and {columns[1]!r}.",
        )
    return texts


def find_texts(data: Any, expected: Sequence[str]) -> Texts | Table | list[Sentence]:
    if isinstance(data, Texts):
        return data
    if holds_table(data, expected):
        return read_text_table(data, expected)
    if isinstance(data, str | PathLike):
        path = Path(data).expanduser()
        return read_conll(path) if is_conll(path) else next(_lines(path, None))
    if not hasattr(data, "__len__"):
        raise UQError(f"Cannot read texts from a {type(data).__name__}.", FORMS)
    items = list(data)
    return read_text_table(items) if is_table(items) else Texts.of_list(items)


def holds_table(data: Any, expected: Sequence[str] = ()) -> bool:
    """Whether the texts are in a table, and not in a list, a CoNLL file or the lines of a .txt file."""
    if not isinstance(data, str | PathLike):
        return is_table(data) or is_row(data, (*expected, *USUAL_HEADERS))
    if not (path := Path(data).expanduser()).exists():
        raise UQError(f"{path} does not exist.", FORMS)
    if path.is_dir() or is_image_name(path.name):
        raise UQError(
            f"The model reads text, and {path} is {'a folder' if path.is_dir() else 'an image'}.", FORMS
        )
    if path.suffix.lower() in BINARY_SUFFIXES + JSON_SUFFIXES:
        return True
    if is_conll(path):
        return False
    if path.suffix.lower() != ".txt":
        return True
    # Spreadsheets save TSV under this ending. A ragged one must not pass for texts that end in their labels.
    tabbed = ["\t" in line.strip() for line in islice(filter(str.strip, read_lines(path)), 200)]
    return len(tabbed) > 1 and 2 * sum(tabbed) > len(tabbed)


def _lines(path: Path, size: int | None) -> Iterator[Texts]:
    lines = ((number, line.strip()) for number, line in enumerate(read_lines(path), 1) if line.strip())
    for part in chain([dict(islice(lines, size))], iter(lambda: dict(islice(lines, size)), {})):
        texts = Texts([(line,) for line in part.values()], str(path), list(part), "line")
        warn_of_gaps(texts.source, texts.unit, texts.rows)
        yield texts


def tagged_sentences(
    table: Table, words: str, column: str, names: Sequence[str]
) -> tuple[list[Sentence], Sequence[str]]:
    """A table's lists of words, with the lists of tags in `column`; and the classes, given the model's `names`.

    A number is a class of the data's own, if the data and the model both name theirs. Otherwise it is an output's index.
    """
    own = table.classes_of(column)
    if len(own) == len(names) and all(map(str.isdigit, names)):
        names = own
    by_index = dict(enumerate(own if own and not are_placeholders(names) else names))
    sentences = []
    for row, said, tags in zip(table.row_numbers, table.values(words), table.values(column), strict=True):
        if not (isinstance(said, list) and isinstance(tags, list) and len(said) == len(tags)):
            raise UQError(
                f"{table.source}, row {row}, does not have one tag for each word.",
                "Give two lists of one length.",
            )
        spelt = (str(by_index.get(tag, tag) if isinstance(tag, int) else tag) for tag in tags)
        sentences.append(Sentence(row, tuple(map(str, said)), tuple(spelt)))
    return sentences, names
