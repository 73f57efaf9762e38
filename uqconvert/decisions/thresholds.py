"""The bounds for prediction sets, and the draws that all of a calibration's bounds hold for."""

from dataclasses import dataclass

from uqconvert.messages import warn


@dataclass(frozen=True)
class Thresholds:
    coverage: float | None = None
    # On the conformal score of any target, whatever its class.
    set_bound: float | None = None
    false_alarm: float | None = None
    # On the entropy (for regression, the epistemic variance). It is the flag of a file that has no detector.
    ood_bound: float | None = None
    # The draws that the bounds hold for, at seed 0.
    samples: int | None = None
    # Whose generator drew them. Only a file of format 1 can name an accelerator.
    device: str = "cpu"
    # Where there are any, these take the place of `set_bound` for the true labels of each class.
    class_bounds: tuple[float, ...] | None = None
    per_class: bool = False
    max_missed: float | None = None

    def warn_unless_for(self, samples: int | None, seed: int, device: str) -> None:
        if (samples, seed, device) != (self.samples, 0, self.device):
            warn(
                f"The prediction sets and the flag were fitted at samples={self.samples or 'default'}, seed=0, on {self.device}. "
                "With other draws their rates are not guaranteed: use those, or calibrate again."
            )
