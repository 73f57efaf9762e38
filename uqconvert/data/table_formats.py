"""The rows of JSON Lines and Parquet files, and of tables in memory. Each library is imported on first use."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from uqconvert.data.text import read_lines
from uqconvert.errors import UQError, brief
from uqconvert.messages import listing
from uqconvert.options import require_extra

Classes = Mapping[str, tuple[str, ...]]
_CELLS_IN_PART = 2**19
ONE_A_LINE = "Write one JSON object for each row, as to_json(orient='records', lines=True) does."


def rows_that_fit(rows: int, columns: int) -> int:
    """A part of a wide table has fewer `rows`, but enough to find its header among them."""
    return min(rows, max(_CELLS_IN_PART // max(columns, 1), 256))


def json_records(path: Path) -> Iterator[tuple[int, Mapping[Any, Any]]]:
    """Each object with its line or, if the file is one JSON array, with its place in that."""
    lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
    if (first := next(lines, None)) is None:
        raise UQError(f"{path} is empty.", ONE_A_LINE)
    items: Iterable[tuple[int, Any]]
    if first[1].lstrip().startswith("["):
        items = enumerate(_parsed(path, first[0], "".join(line for _, line in chain([first], lines))), 1)
    else:
        items = ((number, _parsed(path, number, line)) for number, line in chain([first], lines))
    for number, item in items:
        if not isinstance(item, dict | str):
            raise UQError(f"{path}, line {number}, is not a JSON object.", ONE_A_LINE)
        yield number, item if isinstance(item, dict) else {"text": item}


def _parsed(path: Path, number: int, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UQError(f"{path}, line {number}, is not valid JSON: {brief(error)}.", ONE_A_LINE) from error


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Report a library's failure as a file that is not of this `kind`."""
    try:
        yield
    except (UQError, Warning):
        raise
    except Exception as error:  # A damaged file raises anything from KeyError to zlib.error.
        raise UQError(
            f"Cannot read {path} as {kind}: {brief(error)}.", "Check the path, or save it again."
        ) from error


def parquet_frames(path: Path, rows: int | None) -> Iterator[tuple[Any, Classes]]:
    """DataFrames of `rows` rows, or one of all, and the class names that Hugging Face's datasets saves with them."""
    require_extra("tables", "A Parquet file", "pyarrow")
    import pyarrow.parquet as pq

    with reading(path, "Parquet"), pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        saved = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        classes = _class_names(saved.get("info", {}).get("features", {}))
        rows = rows and rows_that_fit(rows, file.metadata.num_columns)
        for batch in file.iter_batches(rows, use_threads=False) if rows else [file.read()]:
            yield batch.to_pandas(integer_object_nulls=True), classes


def is_dataset(data: Any) -> bool:
    """Whether it is a Dataset or an IterableDataset of Hugging Face's datasets."""
    return hasattr(type(data), "column_names") and hasattr(type(data), "features")


def dataset_frames(data: Any, rows: int | None) -> Iterator[tuple[Any, Classes]]:
    """As `parquet_frames`. Images and sounds are not decoded."""
    classes = _class_names(data.features.to_dict() if data.features else {})
    # Another format would take the place of the user's transform.
    is_transformed = getattr(data, "format", {}).get("type") == "custom"
    for batch in (data if is_transformed else data.with_format("arrow")).iter(rows or 2**31 - 1):
        yield frame_of(batch) if is_transformed else batch.to_pandas(integer_object_nulls=True), classes


def _class_names(features: Mapping[str, Any]) -> Classes:
    """Of each column that holds a ClassLabel or a list of them."""
    items = {
        name: each[0] if isinstance(each, list) else each.get("feature", each)
        for name, each in features.items()
    }
    return {name: tuple(each["names"]) for name, each in items.items() if each.get("_type") == "ClassLabel"}


def is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes | Mapping) or not getattr(value, "ndim", hasattr(value, "__len__"))


def is_frame(data: Any) -> bool:
    """Whether it is a DataFrame of pandas or Polars, an Arrow table, or a NumPy array with named fields."""
    if isinstance(data, np.ndarray):
        return bool(data.dtype.names)
    return hasattr(data, "columns") and (
        (hasattr(data, "iloc") and data.ndim == 2) or hasattr(data, "to_pandas")
    )


def record_of(row: Any) -> Mapping[Any, Any] | None:
    """The cells of a dict, or of a row from `iterrows` or `itertuples`, by name. None if they have no names."""
    if isinstance(row, Mapping):
        return row
    if hasattr(row, "iloc") and row.ndim == 1:
        return row.to_dict() if all(isinstance(name, str) for name in row.index) else None
    # itertuples renames a column that is no identifier to _1. A named tuple of tensors is a network's input.
    names = getattr(row, "_fields", None) if isinstance(row, tuple) else None
    if names and not any(name[0] == "_" for name in names) and not any(getattr(c, "ndim", 0) for c in row):
        return dict(zip(names, row, strict=True))
    return None


def frame_of(data: Any) -> Any:
    """A DataFrame from another library's, from one or many named rows, or from a dict of columns."""
    import pandas as pd

    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, pd.Series):
        return data.to_frame().T
    if is_frame(data):
        return pd.DataFrame(data) if isinstance(data, np.ndarray) else data.to_pandas()
    if not isinstance(data, Mapping):
        rows = [data] if record_of(data) else data
        return pd.DataFrame([dict(record_of(row) or ()) for row in rows], dtype=object)
    if splits := [name for name, each in data.items() if is_dataset(each)]:
        raise UQError(f"The data has the splits {listing(splits)}.", f"Give one, as in data[{splits[-1]!r}].")
    lengths = {1 if is_scalar(values) else len(values) for values in data.values()}
    words = data.get("tokens")
    is_sentence = isinstance(words, list) and all(isinstance(word, str) and " " not in word for word in words)
    if is_sentence or (len(lengths) > 1 and any(map(is_scalar, data.values()))):
        return frame_of([data])
    if len(lengths) != 1:
        raise UQError("The dict is not a table.", "Give columns of one length.")
    cells = np.empty((lengths.pop(), len(data)), object)
    for at, values in enumerate(data.values()):
        values = values.tolist() if hasattr(values, "tolist") else values
        cells[:, at] = np.fromiter([values] if is_scalar(values) else values, object)
    return pd.DataFrame(cells, columns=list(data), dtype=object)
