"""The table of methods. It imports none of them, so that the command line can list them at once."""

import difflib
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from uqconvert.errors import UQError

if TYPE_CHECKING:
    from uqconvert.methods.base import Method


class Entry(NamedTuple):
    module: str
    class_name: str
    summary: str


def _entry(file: str, class_name: str, summary: str) -> Entry:
    return Entry(f"{__name__}.{file}", class_name, summary)


METHODS = {
    "abnn": _entry("abnn", "ABNN", "Noisy norm layers in a few modes."),
    "mc-dropout": _entry("mc_dropout", "MCDropout", "Dropout that stays on in prediction."),
    "moments": _entry("moments", "Moments", "Mean and variance in one pass, with no sampling."),
    "batch-ensemble": _entry("batch_ensemble", "BatchEnsemble", "Rank-one members over shared weights."),
    "packed": _entry("packed", "Packed", "Narrow members side by side in grouped layers."),
    "lp-bnn": _entry("lp_bnn", "LPBNN", "BatchEnsemble with a small VAE in each layer."),
    "mimo": _entry("mimo", "MIMO", "Several inputs and outputs through one network."),
    "ensemble": _entry("ensemble", "Ensemble", "Join checkpoints, or fork one into members."),
    "snapshot": _entry("snapshot", "Snapshot", "A member from the end of each learning-rate cycle."),
    "tradi": _entry("tradi", "TRADI", "Track each weight's mean and variance while training."),
    "swag": _entry("swag", "SWAG", "A low-rank Gaussian over the weights that SGD visits."),
    "vi": _entry("vi", "VI", "Variational inference: Bayes by backprop."),
    "sgmcmc": _entry("sgmcmc", "SGMCMC", "Stochastic-gradient MCMC: SGLD and SGHMC."),
    "hmc": _entry("hmc", "HMC", "Hamiltonian Monte Carlo for the last layer or a small network."),
    "laplace": _entry("laplace", "Laplace", "A Gaussian over the last layer, in closed form."),
    "mcbn": _entry("mcbn", "MCBN", "BatchNorm statistics from single training batches."),
}
# Not offered to users: an unconverted network, as a member of an ensemble or a row of a table.
_SOURCE = {"source": _entry("source", "Source", "")}
# Every class that has been defined, by its name. Users' own methods are found here, so a file imports nothing.
DEFINED: dict[str, "type[Method]"] = {}


def method_class(name: str) -> "type[Method]":
    entry = (METHODS | _SOURCE).get(name)
    if entry is None and name in DEFINED:
        return DEFINED[name]
    if entry is None:
        near = difflib.get_close_matches(str(name).lower(), METHODS, n=1)
        hint = f"Did you mean '{near[0]}'? " if near else ""
        raise UQError(
            f"There is no method '{name}'.",
            f"{hint}The methods are: {', '.join(METHODS)}. Import your own first.",
        )
    return getattr(import_module(entry.module), entry.class_name)
