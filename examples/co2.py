"""Extrapolate the CO2 record of Mauna Loa, with ±2 sigma bands from MC dropout and from moment propagation.

    python examples/co2.py -o co2.png

It needs the `examples` extra: statsmodels ships the data, and matplotlib draws.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from statsmodels.datasets import co2
from torch import nn

import uqconvert as uq

UNSEEN_FROM, LAST_YEAR = 1985, 2010


def weekly_record() -> pd.DataFrame:
    ppm = co2.load_pandas().data["co2"].dropna()
    return pd.DataFrame({"year": ppm.index.year + ppm.index.day_of_year / 365.25, "ppm": ppm.to_numpy()})


def fit(past: pd.DataFrame, width: int, epochs: int) -> dict[str, uq.UncertainModel]:
    torch.manual_seed(0)
    hidden = [layer for size in (1, width, width) for layer in (nn.Linear(size, width), nn.ReLU())]
    net = nn.Sequential(*hidden, nn.Linear(width, 1))
    val = past.sample(frac=0.2, random_state=0)
    dropout = uq.convert(net, "mc-dropout", task="regression", scaling="standard", p=0.1, start="all")
    uq.finetune(
        dropout, past.drop(val.index), epochs, target="ppm", optimizer="adam", lr=0.003, batch_size=128
    )
    moments = uq.convert(dropout, "moments")
    return {"MC dropout": uq.calibrate(dropout, val), "Moment propagation": uq.calibrate(moments, val)}


def draw(axes: Axes, model: uq.UncertainModel, record: pd.DataFrame, samples: int) -> None:
    years = torch.linspace(record["year"].min(), LAST_YEAR, 300)
    p = model.predict(years[:, None], samples)
    mean = p.mean[:, 0]
    for variance, alpha, label in ((p.variance, 0.2, "±2 sigma"), (p.epistemic, 0.4, "its epistemic part")):
        reach = 2 * variance[:, 0].sqrt()
        axes.fill_between(years, mean - reach, mean + reach, color="C0", alpha=alpha, lw=0, label=label)
    axes.plot(years, mean, color="C0", label="predictive mean")
    axes.plot(record["year"], record["ppm"], color="C3", lw=0.6, label="measured")
    axes.axvline(UNSEEN_FROM, color="grey", ls="--", lw=1, label="end of the training data")
    axes.set_xlabel("Year")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("co2.png"))
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--samples", type=int, default=1000)
    options = parser.parse_args(arguments)
    record = weekly_record()
    models = fit(record[record["year"] < UNSEEN_FROM], options.width, options.epochs)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (title, model) in zip(figure.subplots(1, 2, sharey=True), models.items(), strict=True):
        draw(axes, model, record, options.samples)
        axes.set_title(title)
        scores = uq.evaluate(model, record[record["year"] >= UNSEEN_FROM], samples=options.samples)["model"]
        print(
            f"{title}, from {UNSEEN_FROM} on: RMSE {scores['rmse']:.1f} ppm, coverage {scores['coverage']:.0%}"
        )
    figure.axes[0].set_ylabel("CO$_2$ (ppm)")
    figure.axes[0].legend(loc="upper left", frameon=False)
    figure.savefig(options.output, dpi=100)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
