"""Tell a table's text columns from its labels. It needs no torch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from statistics import median
from typing import Any

from uqconvert.data.label_files import LABEL_HEADERS, are_placeholders
from uqconvert.data.names import plain
from uqconvert.data.tables import JSON_SUFFIXES, Table, read_parts, read_table
from uqconvert.errors import UQError
from uqconvert.messages import listing, note, warn

_TEXT_HEADERS = (
    "text",
    "sentence",
    "review",
    "comment",
    "content",
    "query",
    "question",
    "premise",
    "hypothesis",
)
USUAL_HEADERS = (*_TEXT_HEADERS, *LABEL_HEADERS)
_TEXT_NAME = re.compile(rf"(?:{'|'.join(_TEXT_HEADERS)})s? ?([12ab]|pair|one|two)?")
_PEOPLE = re.compile(r"(.* ?)?name|author|user|customer|patient|speaker|sender|reviewer")
_TIME = re.compile(r"\d:\d\d")
_SENTENCE = re.compile(r"\S+ \S+ .*[.!]|.*[\u3002\uff01]")
# These name the other half of a pair, and on their own may be anything.
_PARTNERS = ("passage", "context", "paragraph", "document", "answer", "response", "claim", "evidence")
_WORDS_HEADERS = ("tokens", "words")
_BOOKKEEPING = re.compile(r"(.* )?(id|idx|uuid)|index|split")
_SAMPLE_ROWS = 200
# Of a cell. The search for prose is quadratic in the length of a word.
_SAMPLE_CHARACTERS = 500
_LONGEST_NAME, _NAME_CHARACTERS = 4, 30  # In words, and in characters.
# Scripts from Thai onwards may have no spaces between words.
_PROSE = re.compile(r"[^\W\d]\S*\s+\S*[^\W\d]|[\u0e00-\u1fff\u2e80-\ud7ff]")


def read_text_table(data: Any, expected: Sequence[str] = ()) -> Table:
    """A file or a table in memory, whose cells may hold sentences."""
    return _checked(read_table(data, expected, USUAL_HEADERS, prose=True), data, expected)


def read_text_parts(data: Any, expected: Sequence[str] = ()) -> Iterator[Table]:
    return (_checked(part, data, expected) for part in read_parts(data, expected, USUAL_HEADERS, prose=True))


def records_table(source: str, rows: Mapping[int, Mapping[Any, Any]]) -> Table:
    """A table of these rows, which messages call `source` and name by their keys."""
    table = read_table(list(rows.values()))
    return replace(table, source=source, cells=table.cells.set_axis(list(rows)))


def _checked(table: Table, data: Any, expected: Sequence[str]) -> Table:
    if (
        isinstance(data, str | PathLike)
        and not str(data).lower().endswith(JSON_SUFFIXES)
        and len(table.columns) <= 3
    ):
        for name in table.columns:
            if name not in expected and (len(name.split()) > _LONGEST_NAME or _SENTENCE.fullmatch(name)):
                raise no_header(table, name)
        if not any(map(table.has, (*expected, *USUAL_HEADERS))) and any(map(_PROSE.search, table.columns)):
            for name in table.columns[: None if len(table.columns) > 1 else 0]:
                if name in _sample(table, name):  # It is the first row's label.
                    raise no_header(table, name)
            note(f"The first row of {table.source} was taken for its header: {listing(table.columns)}.")
        if len(table.columns) == 1:
            warn_of_gaps(table.source, "row", table.row_numbers)
    # Hugging Face's test sets hide their labels so.
    return table.without(
        [name for name in table.classes if table.has(name) and all(v == -1 for v in table.values(name))]
    )


def no_header(table: Table, name: str) -> UQError:
    return UQError(
        f"{table.source} seems to have no header: its first row holds {name!r:.60}.",
        "Put a name above every column, such as text and label; or give that column's name with --text.",
    )


def warn_of_gaps(source: str, unit: str, rows: Sequence[int]) -> None:
    """Where a row holds only a text, an empty text and a blank line look the same."""
    if gaps := sorted(set(range(rows[0], rows[-1])).difference(rows)):
        warn(f"{source} has {len(gaps)} empty texts, which were left out: {unit} {listing(gaps)}.")


def text_columns(
    table: Table, known: Sequence[str], target: Sequence[str] = (), classes: Sequence[str] = ()
) -> tuple[str, ...]:
    """The `known` columns. A file that lacks them may name its own, if there is no doubt which they are."""
    if known and all(map(table.has, known)):
        return tuple(table.columns[table.position(name)] for name in known)
    if table.earlier and table.earlier.text:
        return table.earlier.text
    lists = [name for name in table.columns if holds_lists(table, name)]
    words = [name for name in lists if plain(name) in _WORDS_HEADERS]
    # The words of a text have lost its spacing, and often more. Only tags need them.
    has_text = any(_names_text(name) for name in table.columns if name not in lists)
    if len(known) < 2 and words and (not has_text or _has_tags(table, words[0], lists, target)):
        return tuple(words[:1])
    taken = {*map(plain, target), *LABEL_HEADERS}
    others = [
        name
        for name in table.columns
        if plain(name) not in taken
        and not _BOOKKEEPING.fullmatch(plain(name))
        and not _names(table, name, classes)
    ]
    others = [name for name in others if name not in lists] or others
    found = (
        _without_names(table, [name for name in others if _holds_prose(table, name)])
        or [name for name in others if _are_phrases(_sample(table, name))]
        or [name for name in others if re.search(r"[^\W\d]", "".join(_sample(table, name)))]
    )
    if known and (len(found) != 1 or len(known) != 1):
        missing = next(name for name in known if not table.has(name))
        raise UQError(
            f"{table.source} has no column {missing!r}.",
            f"Name its text with --text, twice for a pair. It has: {listing(table.columns, 30)}.",
        )
    if len(found) not in (1, 2) or (len(found) == 2 and not _are_pair(table, found)):
        raise UQError(
            f"The text of {table.source} could be in any of {listing(found)}."
            if found
            else f"No column of {table.source} holds text. It has: {listing(table.columns, 30)}.",
            "Name the text column with --text, or two for a sentence pair.",
        )
    if known:
        note(f"{table.source} has no column {known[0]!r}, so the text was read from {found[0]!r}.")
    elif len(found) == 2:
        note(
            f"{found[0]!r} and {found[1]!r} of {table.source} were read as a sentence pair. --text chooses otherwise."
        )
    if table.earlier:
        table.earlier.text = tuple(found)
    return tuple(found)


def _has_tags(table: Table, words: str, lists: Sequence[str], target: Sequence[str]) -> bool:
    named = [name for name in table.columns if plain(name) in (tuple(map(plain, target)) or LABEL_HEADERS)]
    some = table.rows(slice(_SAMPLE_ROWS))
    lengths = {
        name: [len(cell) if isinstance(cell, list) else 0 for cell in some.values(name)] for name in lists
    }
    return any(name != words and lengths.get(name) == lengths[words] for name in named or lists)


def _without_names(table: Table, columns: Sequence[str]) -> list[str]:
    """Leave out the names of people or things, which stand beside a column of texts and have spaces too."""
    is_named = any(map(_names_text, columns))
    kept = []
    for name in columns:
        cells = _sample(table, name) or [""]
        are_names = _length(table, name) < _NAME_CHARACTERS and (
            is_named
            or (
                _PEOPLE.fullmatch(plain(name)) and median(len(cell.split()) for cell in cells) < _LONGEST_NAME
            )
            or 2 * sum(cell.istitle() or bool(_TIME.search(cell)) for cell in cells) > len(cells)
        )
        if _names_text(name) or plain(name) in _PARTNERS or not are_names:
            kept.append(name)
    if kept and len(kept) < len(columns):
        note(
            f"These columns of {table.source} are not taken for text: {listing(c for c in columns if c not in kept)}."
        )
    return kept or list(columns)


def _are_pair(table: Table, columns: Sequence[str]) -> bool:
    """Beside a column that is called text, another may as well be a title or an address."""
    are_named = all(_names_text(name) or plain(name) in _PARTNERS for name in columns)
    shorter, longer = sorted(_length(table, name) for name in columns)
    may_be_names = shorter < min(_NAME_CHARACTERS, longer / 3)
    return all(_holds_prose(table, name) for name in columns) and (
        are_named or not (may_be_names or any(map(_names_text, columns)))
    )


def _length(table: Table, column: str) -> float:
    return median(map(len, _sample(table, column) or [""]))


def _names_text(column: str) -> bool:
    return bool(_TEXT_NAME.fullmatch(plain(column)))


def holds_lists(table: Table, column: str) -> bool:
    return any(isinstance(value, list) for value in table.rows(slice(_SAMPLE_ROWS)).values(column))


def label_columns(
    table: Table, text: Sequence[str], target: Sequence[str], classes: Sequence[str], several: bool
) -> tuple[str, ...]:
    """The columns that hold the labels, or none if the texts are unlabelled."""
    others = [name for name in table.columns if name not in text and not _BOOKKEEPING.fullmatch(plain(name))]
    if target:
        return tuple(target) if others else ()
    if several and len(classes) > 1 and all(map(table.has, classes)):
        return tuple(classes)
    found = (
        [name for name in others if plain(name) in LABEL_HEADERS]
        or [name for name in others if plain(name) == "ner tags"]
        or [name for name in others if holds_lists(table, text[0]) and holds_lists(table, name)]
        or [name for name in others if _names(table, name, classes)]
        or [name for name in others if not _holds_prose(table, name)]
    )
    if len(found) > 1 and not several:
        raise UQError(
            f"The labels of {table.source} could be in any of {listing(found)}.", "Name one with --target."
        )
    if len(found) == 1 and (plain(found[0]) in map(plain, classes) or found[0].isdigit()):
        raise no_header(table, found[0])
    return tuple(found)


def with_class_names(table: Table, column: str, names: Sequence[str]) -> Table:
    """The table with output indices replaced by `names`, however few of the classes it has.

    Where the data names its own indices, and `names` has those classes, the names count and not the order.
    """
    own = table.classes_of(column)
    if are_same := bool(own) and set(map(plain, own)) <= set(map(plain, names)):
        names = own
    found = [re.fullmatch(r"(?i)(?:label_)?(\d{1,9})(?:\.0+)?", cell) for cell in table.texts(column)]
    if not all(each and int(each[1]) < len(names) for each in found):
        return table
    if len(set(names)) < len(names) or any(name.isdigit() and int(name) != i for i, name in enumerate(names)):
        return table
    if not are_same and not all(map(str.isdigit, names)):
        meanings = listing([f"{index} is {name}" for index, name in enumerate(names)], 4)
        said = f"The labels of {table.source} were taken as the model's output indices: {meanings}."
        if own and not are_placeholders(names):
            warn(f"{said} The data's own names for them are {listing(own, 4)}.")
        else:
            note(said)
    cells = table.cells.copy()
    cells.isetitem(table.position(column), [names[int(each[1])] for each in found if each])
    return replace(table, cells=cells)


def _sample(table: Table, column: str) -> list[str]:
    cells = [cell for cell in table.texts(column, allow_empty=True, between=" ") if cell]
    return [cell[:_SAMPLE_CHARACTERS] for cell in cells[:: len(cells) // _SAMPLE_ROWS + 1]]


def _names(table: Table, column: str, classes: Sequence[str]) -> bool:
    cells = set(map(plain, _sample(table, column)))
    return bool(cells) and cells <= set(map(plain, classes))


def is_category(cells: Sequence[str]) -> bool:
    """Short names that repeat."""
    return 2 * len(set(cells)) <= len(cells) and all(len(cell.split()) < _LONGEST_NAME for cell in cells)


def _holds_prose(table: Table, column: str) -> bool:
    if _names_text(column):
        return True
    cells = _sample(table, column)
    return not is_category(cells) and _are_phrases(cells)


def _are_phrases(cells: Sequence[str]) -> bool:
    return 2 * sum(bool(_PROSE.search(cell)) for cell in cells) > len(cells)
