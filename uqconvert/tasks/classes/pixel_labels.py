"""What is read off a prediction of maps that may overlap, one for each label."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uqconvert.data.targets import Names
from uqconvert.tasks.classes.likelihoods import PixelBernoulli
from uqconvert.tasks.classes.scorers import LabelScorer, PixelMeasures, image_means, mean_confidence, name_of
from uqconvert.tasks.measures import PIXELS_KEPT_PER_IMAGE, TrueLabels, mean, pixel_sample
from uqconvert.tasks.prediction import ClassPrediction, Draws, LabelledDraws, present


@dataclass(frozen=True, kw_only=True)
class PixelLabelMeasures(PixelMeasures):
    """The accuracy is that of each label's choice at each pixel."""

    def summary(self) -> dict[str, float]:
        return super().summary() | ({} if self.correct is None else {"accuracy": mean(self.correct)})


class PixelLabelScorer(LabelScorer):
    confidences = ("top-probability", "mutual-information")
    needs_tolerance = True

    def confidence(self, name: str, prediction: ClassPrediction) -> Tensor:
        return mean_confidence(name, prediction)

    def measure(self, prediction: ClassPrediction, targets: Tensor | None) -> PixelLabelMeasures:
        pixels, areas = super().measure(prediction, targets), None
        kept = pixel_sample(len(pixels.entropy), PIXELS_KEPT_PER_IMAGE * len(prediction.label))
        if targets is not None:
            true, said = self.labels(prediction, targets) == 1, prediction.label == 1
            areas = torch.stack([each.flatten(2).sum(2) for each in (true, said, true & said)], 1)
        return PixelLabelMeasures(**vars(pixels.rows(kept)), image_means=image_means(prediction), areas=areas)

    def true_labels(self, prediction: ClassPrediction, targets: Tensor) -> TrueLabels:
        """Each image has its own sample, so that one with a small object counts as much as any other."""
        found = [each.nonzero() for each in (self.labels(prediction, targets) == 1).flatten(2)]
        found = [each[pixel_sample(len(each))] for each in found]
        examples = torch.cat([torch.full_like(each[:, 0], row) for row, each in enumerate(found)])
        places = (examples, *torch.cat(found).T)
        scores = -prediction.log_probs[:, 1].flatten(2)[places]
        return TrueLabels(scores, examples, places[1], prediction.label.flatten(2)[places] == 1)

    def _bounds(self, bound: float, class_bounds: Sequence[float], like: Tensor) -> Tensor:
        return super()._bounds(bound, class_bounds, like).view(2, -1, *[1] * (like.ndim - 3))

    def subsample(self, draws: Iterable[Draws], targets: Tensor) -> LabelledDraws:
        assert isinstance(self.likelihood, PixelBernoulli)
        chunks = []
        for chunk in draws:
            masks = self.likelihood.resized(targets, chunk.outputs.shape[3:]).flatten(2)
            kept = pixel_sample(masks.shape[2])
            chunks.append(chunk.replaced_by(chunk.sampled().flatten(3)[..., kept]))
        return LabelledDraws(chunks, masks[..., kept])

    def columns(self, prediction: ClassPrediction, names: Names) -> dict[str, list[Any]]:
        maps = present(prediction, "confidence", "entropy", "aleatoric", "epistemic")
        shares = prediction.label.flatten(2).float().mean(2).tolist()
        return {"areas": shares} | {name: values.flatten(1).mean(1).tolist() for name, values in maps.items()}

    def label_errors(
        self, prediction: ClassPrediction, targets: Tensor, names: Names
    ) -> dict[str, list[Any]]:
        """By the mean NLL of an image's worst mask, whose area is shown beside the model's."""
        given, suggested, losses = (
            each.view(*prediction.label.shape[:2], -1).float().mean(2)
            for each in self._given_and_suggested(prediction, targets)
        )
        scores, worst = losses.max(1)

        def areas(shares: Tensor) -> list[str]:
            return [
                f"{name_of(label, names)} on {row[label]:.1%}"
                for row, label in zip(shares.tolist(), worst.tolist(), strict=True)
            ]

        return {"score": scores.tolist(), "given": areas(given), "suggested": areas(suggested)}
