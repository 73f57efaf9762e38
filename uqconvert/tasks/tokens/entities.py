"""Join tagged words into entities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from uqconvert.data.conll import split_tag
from uqconvert.data.preprocessing.text import EncodedText


@dataclass(frozen=True)
class Entity:
    """`start` and `end` count characters. `confidence` is that of its least certain word."""

    text: str
    type: str
    confidence: float
    start: int
    end: int


def spans(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each entity's type, first word and end, in IOB or BIOES. A tag with no prefix stands for its word alone."""
    kind, first = None, 0
    for at, (place, own) in enumerate(map(split_tag, [*tags, "O"])):
        if kind is not None and (own != kind or place not in ("I", "E", "L")):
            yield kind, first, at
            kind = None
        if kind is None and (place, own) != ("", "O"):
            kind, first = own, at
        if kind is not None and place not in ("B", "I"):
            yield kind, first, at + 1
            kind = None


def entities(
    text: EncodedText,
    is_start: Sequence[bool],
    labels: Sequence[int],
    confidences: Sequence[float],
    names: Sequence[str],
) -> Iterator[Entity]:
    """The sequences have one value for each token. A word has the tag of its first."""
    words = [at for at, starts in enumerate(is_start) if starts]
    for kind, first, end in spans([names[labels[at]] for at in words]):
        offsets = text.offsets[words[first] : words[end] if end < len(words) else None]
        stop = int(offsets[:, 1].max())
        written = text.text[offsets[0, 0] : stop].lstrip()
        yield Entity(
            written, kind, min(confidences[at] for at in words[first:end]), stop - len(written), stop
        )
