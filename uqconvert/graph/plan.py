"""What a conversion changes and skips. Plain data: `inspect` prints it, `convert` applies it, `load` replays it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import TypeAdapter


@dataclass(frozen=True)
class Edit:
    """`action` is wording for people. `settings` is JSON, and holds all that the method needs to make the edit again.

    `kind` tells a method's edits apart. Files hold it, so it never changes.
    """

    path: str
    action: str
    settings: dict[str, Any] = field(default_factory=dict)
    kind: str = ""


@dataclass(frozen=True)
class Skip:
    path: str
    reason: str


@dataclass(frozen=True)
class Plan:
    """`region` lists the modules with weights in the chosen part, `leaves` those that could not be traced,
    and `head` the layer that was resized first. `exact` is false if weights were cut away."""

    edits: tuple[Edit, ...] = ()
    skips: tuple[Skip, ...] = ()
    notes: tuple[str, ...] = ()
    exact: bool = True
    method: str = ""
    start: str = ""
    region: tuple[str, ...] = ()
    leaves: tuple[Skip, ...] = ()
    head: Edit | None = None
    source_parameters: int = 0
    added_parameters: int = 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> "Plan":
        return TypeAdapter(cls).validate_python(raw)

    def summary(self) -> str:
        """Everything but the list of edits."""
        counts = Counter(edit.action for edit in self.edits)
        share = self.added_parameters / max(self.source_parameters, 1)
        lines = [f"Plan: {self.method}, from {self.start or 'the input'} on"]
        lines += [f"  {count} x {action}" for action, count in counts.items()]
        if self.head:
            lines.append(
                f"  {self.head.path}: {self.head.action} with {self.head.settings['outputs']} outputs"
            )
        lines += [f"  skipped {skip.path}: {skip.reason}" for skip in self.skips]
        lines += [
            f"  not traced: {leaf.path or 'the whole model'} is a leaf, whose layers are swapped as modules ({leaf.reason})"
            for leaf in self.leaves
        ]
        lines += [f"  {note}" for note in self.notes]
        if not self.exact:
            lines.append("  Weights were cut away, so with noise off this is not the source.")
        lines.append(
            f"  Added parameters: {self.added_parameters:,} ({share:+.2%} of {self.source_parameters:,})"
        )
        return "\n".join(lines)

    def __str__(self) -> str:
        edits = (f"  {edit.path or '(the model)'}: {edit.action}" for edit in self.edits)
        return "\n".join([self.summary(), "Edits:", *edits])
