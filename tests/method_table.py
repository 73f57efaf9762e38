"""The table that drives the checks that every method must pass."""

from dataclasses import dataclass, field

from networks import NETWORKS


@dataclass(frozen=True)
class Case:
    method: str
    options: dict = field(default_factory=dict)
    # The networks that it must refuse, with a UQError.
    refuses: tuple[str, ...] = ()
    # Whether it has spread before it sees data.
    fitted_at_start: bool = True
    trains: bool = True
    networks: tuple[str, ...] = tuple(NETWORKS)


CASES = {
    "abnn": Case("abnn"),
    "abnn-element": Case("abnn", {"noise": "element", "train": "all"}),
    "mc-dropout": Case("mc-dropout"),
    "mc-dropout-channels": Case("mc-dropout", {"noise": "channel", "start": "all", "p": 0.2}),
    # moments
    # packed
    # ensembles
    # posteriors over weights
}
