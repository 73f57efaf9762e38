"""Word errors: a transcript's words against its reference, by the fewest substitutions, deletions and insertions."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from uqconvert.options import require_extra
from uqconvert.tasks.words.judging import WORD, plain_words, register_judge

# Nobody can hear whether two words are joined by a dash.
_DASH = re.compile(r"(?<=[^\W\d])[-\u2010-\u2015]+(?=\w)")


def spoken_words(text: str) -> list[str]:
    """The words of `text`, without case and punctuation."""
    return plain_words(_DASH.sub(" ", text))


def _edits(said: Sequence[str], wanted: Sequence[str]) -> Any:
    require_extra("audio", "Scoring a transcript", "rapidfuzz")
    from rapidfuzz.distance import Levenshtein

    # The library compares longer strings by their hashes, and numbers as they are.
    numbers = {word: number for number, word in enumerate({*said, *wanted})}
    return Levenshtein.editops([numbers[word] for word in said], [numbers[word] for word in wanted])


def word_errors(text: str, reference: str) -> tuple[int, int]:
    """The number of errors, and that of the reference's words."""
    wanted = spoken_words(reference)
    return len(_edits(spoken_words(text), wanted)), len(wanted)


def word_accuracy(text: str, reference: str) -> float:
    """One minus the word error rate, and 0 where that rate is over 1 or words are written for silence."""
    errors, words = word_errors(text, reference)
    return max(1 - errors / max(words, 1), 0.0)


def right_words(words: Sequence[str], reference: str) -> list[bool | None]:
    """Whether the alignment keeps each of a transcript's words. None for one that is only punctuation."""
    parts = list(map(spoken_words, words))
    edits = _edits([part for each in parts for part in each], spoken_words(reference))
    wrong = {edit.src_pos for edit in edits if edit.tag != "insert"}
    ends = pairwise(accumulate(map(len, parts), initial=0))
    return [wrong.isdisjoint(range(start, end)) if end > start else None for start, end in ends]


def shares_of(reference: str, texts: Sequence[str]) -> list[str]:
    """A recording's reference, cut into one part for each of its segments' `texts`, along their alignment.

    Words that were missed between two segments count against the earlier, since decoders stop early, unless the later is empty.
    """
    if len(texts) == 1:
        return [reference]
    written = WORD.findall(_DASH.sub(" ", reference))
    wanted = [(at, part) for at, word in enumerate(written) for part in spoken_words(word)]
    said = list(map(spoken_words, texts))
    blocks = _edits([word for each in said for word in each], [word for _, word in wanted]).as_opcodes()
    cuts = [0]
    for end, later in zip(accumulate(map(len, said)), said[1:], strict=False):
        places = [
            place
            for block in blocks
            if block.src_start <= end <= block.src_end
            for place in (
                (block.dest_start, block.dest_end)
                if block.tag == "insert"
                else [min(block.dest_start + end - block.src_start, block.dest_end)]
            )
        ]
        cuts.append(max(cuts[-1], (max if later else min)(places, default=0)))
    starts = [wanted[cut][0] if cut < len(wanted) else len(written) for cut in cuts[1:]]
    return [" ".join(written[start:end]) for start, end in pairwise([0, *starts, len(written)])]


register_judge(word_accuracy, "wer")
