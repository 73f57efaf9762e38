"""What a calibration promises, in words."""

from uqconvert.inference.state import Calibration


def promises_of(calibration: Calibration | None) -> list[str]:
    if calibration is None or not calibration.decides:
        return []
    thresholds, rule, lines = calibration.thresholds, calibration.acceptance, []
    if rule is not None and rule.threshold is None:
        lines.append(
            f"No answer is accepted, since {_percent(rule.max_error)} errors could not be certified."
        )
    elif rule is not None:
        lines.append(
            f"At most {_percent(rule.max_error)} of the accepted answers are wrong, with {_percent(rule.assurance)} assurance."
        )
    if thresholds.false_alarm is not None:
        detector = "entropy" if calibration.flag is None else calibration.flag.settings.detector
        lines.append(
            f"About {_percent(thresholds.false_alarm)} of familiar inputs are flagged as unfamiliar, by the detector '{detector}'."
        )
    if thresholds.set_bound is not None and thresholds.coverage is not None:
        where = " in each class" * thresholds.per_class
        lines.append(
            f"On average, the sets hold at least {_percent(thresholds.coverage)} of the true answers{where}."
        )
    return ["On data like the validation data:", *(f"  {line}" for line in lines)]


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"
