"""The task `detection`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from uqconvert.data.base import Data, DataSpec
from uqconvert.data.boxes.annotations import ORDINARY, TrueBoxes
from uqconvert.data.boxes.data import as_true_boxes, open_boxes
from uqconvert.data.preprocessing.detection import DetectionPreprocessing, Frames
from uqconvert.data.targets import Names
from uqconvert.decisions.boxes.rule import BoxScores
from uqconvert.decisions.guarantees import Guarantees
from uqconvert.decisions.policy import Policy
from uqconvert.decisions.scores import Scores
from uqconvert.engine.graph.inputs import Inputs
from uqconvert.engine.network import Network
from uqconvert.errors import UQError
from uqconvert.options import option
from uqconvert.tasks.base import Task
from uqconvert.tasks.detection import libraries, rescoring
from uqconvert.tasks.detection.adapters import BoxAdapter, Detections, adapter_for
from uqconvert.tasks.detection.checks import check_labels
from uqconvert.tasks.detection.label_errors import label_errors
from uqconvert.tasks.detection.matching import area, counterparts
from uqconvert.tasks.detection.measures import BoxMeasures, measured
from uqconvert.tasks.detection.prediction import BoxPrediction, matched_boxes
from uqconvert.tasks.detection.preparing import preprocessing_for
from uqconvert.tasks.detection.rescoring import Evidence, Weights, linear
from uqconvert.tasks.measures import finite_rows

# COCO's limits between small, medium and large objects, in square pixels.
_SIZES = (32**2, 96**2)
_LEAST_CONFIDENCE, _LIKELY = 1e-12, 0.5
# The first is without noise. Each is the detections of a batch, with its frames.
_Draw = tuple[Detections, Frames]


@dataclass(frozen=True, kw_only=True)
class Detection(Task[BoxPrediction]):
    """The boxes are those of the pass without noise. Draws, and a box's neighbours, say how far to trust each."""

    name = "detection"
    implied_by = ("ForObjectDetection",)
    exported_decisions = ("listed", "box_accepted", "inner", "outer")
    has_boxes = True
    calibration = "rescoring"

    min_score: float = option(
        0.3,
        "For detection: without --min-recall, list the boxes that the detector scores this high.",
        at_least=0,
        below=1,
    )
    min_iou: float = option(
        0.5, "For detection: the overlap with an object that makes a box right.", above=0, below=1
    )
    resizing: Literal["none", "edges", "squash", "letterbox"] | None = option(
        None, "For detection: how images are resized. Default: as the detector's own processor does."
    )
    # What the adapter says of the network.
    background_first: bool = False
    suppresses: bool = False
    confidence_weights: Weights = field(default=(), repr=False)
    iou_weights: Weights = field(default=(), repr=False)
    margin_weights: Weights = field(default=(), repr=False)
    iou_edges: Weights = field(default=(), repr=False)
    iou_steps: Weights = field(default=(), repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        widths = {
            "confidence_weights": rescoring.CONFIDENCE_INPUTS,
            "iou_weights": rescoring.CONFIDENCE_INPUTS,
            "margin_weights": rescoring.MARGIN_INPUTS,
            "iou_edges": len(self.iou_edges),
            "iou_steps": len(self.iou_edges) + 1,
        }
        for key, width in widths.items():
            weights = tuple(map(float, getattr(self, key)))
            if len(weights) not in (0, width) or not all(map(math.isfinite, weights)):
                raise UQError(f"The detector's {key} are damaged.", "Calibrate it again.")
            object.__setattr__(self, key, weights)

    @property
    def exported(self) -> tuple[str, ...]:  # type: ignore[override]
        """Suppression keeps a varying number of boxes, so it is no fixed graph."""
        return () if self.suppresses else ("corners", "label", "score", "confidence")

    def adapted(self, net: nn.Module) -> nn.Module:
        return net if isinstance(net, BoxAdapter) else adapter_for(net, libraries.ADAPTERS)(net).eval()

    def preprocessing(
        self, source: nn.Module, given: Any, tokenizer: Any, text: str | Sequence[str] = ()
    ) -> DetectionPreprocessing:
        return preprocessing_for(source, given, self.resizing)

    @torch.no_grad()
    def for_network(self, net: Any, example: Inputs) -> Self:
        outputs, suppresses = net.class_count(example.tensors()[0]), net.nms_iou is not None
        return replace(self, outputs=outputs, background_first=net.background_first, suppresses=suppresses)

    def default_start(self, net: Any) -> str | None:
        return net.start and f"net.{net.start}"

    def open(self, data: Any, spec: DataSpec, split: str) -> Data:
        return open_boxes(data, spec, split, self.background_first)

    def draws(self, network: Network, inputs: Inputs) -> Iterator[_Draw]:
        """Padding would change an image's boxes, so images of different sizes run one by one."""
        pixels, *packed = inputs.tensors()
        frames, parts, found = Frames.of(pixels, *packed), [pixels], []
        if packed and (frames.input_size != frames.input_size.new_tensor(pixels.shape[:1:-1])).any():
            parts = [image[None] for image in _unpadded(pixels, frames)]
        for own, part in zip(network.in_parts(len(parts)), parts, strict=True):
            detect = partial(_detect, part)
            found.append([own.without_noise(detect), *own.with_noise(detect)])
        for draw in zip(*found, strict=True):
            yield Detections(*map(torch.cat, zip(*draw, strict=True))), frames

    def training_loss(self, net: Any, inputs: Inputs, targets: Any) -> Tensor:
        pixels, *packed = inputs.tensors()
        frames, labelled = Frames.of(pixels, *packed), []
        for row, target in enumerate(targets):
            truth = as_true_boxes(target, self.outputs, f"Image {row} has")
            boxes, labels = (each[truth.kinds == ORDINARY].to(pixels.device) for each in truth[:2])
            labelled.append({"boxes": frames.row(row).in_input(boxes[None])[0], "labels": labels})
        return net.loss(_unpadded(pixels, frames), labelled)

    def combine(self, draws: Iterable[_Draw]) -> BoxPrediction:
        found, frames, evidence, epistemic = _agreed(draws)
        confidence, filled = (found.score + evidence.score) / 2, found.score > 0
        iou = margins = None
        if self.confidence_weights and self.iou_weights and self.margin_weights:
            inputs = rescoring.confidence_inputs(found, evidence)
            confidence, iou = (
                linear(inputs, each).sigmoid() for each in (self.confidence_weights, self.iou_weights)
            )
            iou = rescoring.stepped(iou, self.iou_edges, self.iou_steps)
            margins = linear(rescoring.margin_inputs(found, evidence), self.margin_weights).exp()
            margins = (margins * (frames.file_size / frames.filled)[:, None]).repeat(1, 1, 2)
        return BoxPrediction(
            corners=frames.in_file(found.boxes),
            label=found.label,
            score=found.score,
            confidence=confidence.clamp_min(_LEAST_CONFIDENCE) * filled,
            listed=filled & (found.score >= self.min_score),
            frames=frames,
            iou=iou,
            margins=margins,
            epistemic=epistemic,
        )

    def with_decisions(self, prediction: BoxPrediction, policy: Policy) -> BoxPrediction:
        if (rule := policy.boxes) is None:
            return prediction
        eligible = self.is_finite(prediction) if prediction.is_ood is None else ~prediction.is_ood
        listed, accepted = rule.decide(prediction.confidence, prediction.label, prediction.listed, eligible)
        prediction = replace(prediction, listed=listed, box_accepted=accepted if rule.accept else None)
        if rule.margin is None or prediction.margins is None:
            return prediction
        corners, outwards = prediction.corners, prediction.corners.new_tensor([-1, -1, 1, 1])
        reach, size = rule.margin * prediction.margins, prediction.frames.file_size.repeat(1, 2)[:, None]
        half_sides = ((corners[..., 2:] - corners[..., :2]) / 2).repeat(1, 1, 2)
        return replace(
            prediction,
            inner=corners - outwards * torch.minimum(reach, half_sides),
            outer=torch.minimum((corners + outwards * reach).clamp_min(0), size),
        )

    def for_user(self, prediction: BoxPrediction, names: Names) -> BoxPrediction:
        return replace(prediction, boxes=prediction.rows(names))

    def columns(self, prediction: BoxPrediction, names: Names) -> dict[str, list[Any]]:
        spread = {} if prediction.epistemic is None else {"epistemic": prediction.epistemic.tolist()}
        return {"boxes": prediction.boxes or prediction.rows(names)} | spread

    def confidence(self, name: str, prediction: BoxPrediction) -> Tensor:
        """The mean confidence of the boxes, each weighed by its own. An image that clearly has none gets 1."""
        own = prediction.confidence
        return (own.square().sum(1) + _LIKELY) / (own.sum(1) + _LIKELY)

    def is_finite(self, prediction: BoxPrediction) -> Tensor:
        return finite_rows(prediction.corners) & finite_rows(prediction.confidence)

    def loss(self, prediction: BoxPrediction, targets: list[TrueBoxes], tolerance: float | None) -> Tensor:
        """One minus the F1 score of the boxes that are likelier right than wrong."""
        matches, likely = prediction.matches(targets, self.min_iou), prediction.confidence.cpu() >= _LIKELY
        right, wrong = ((likely & each).sum(1) for each in (matches.right, matches.wrong))
        objects = self._objects(targets).sum(1)
        return (objects - right + wrong) / (objects + right + wrong).clamp_min(1)

    def scores(
        self, prediction: BoxPrediction, targets: Any, tolerance: Any, confidences: Iterable[str]
    ) -> Scores:
        scores = super().scores(prediction, None, None, confidences)
        if targets is None:
            return scores
        matches = prediction.matches(targets, self.min_iou)
        true, corners = matched_boxes(matches, targets), prediction.corners.cpu()
        margins = torch.ones_like(true) if prediction.margins is None else prediction.margins.cpu()
        classes = torch.arange(self.outputs)
        boxes = BoxScores(
            confidence=prediction.confidence.nan_to_num(0),
            label=prediction.label,
            shown=prediction.score >= self.min_score,
            right=matches.right,
            wrong=matches.wrong,
            error=((true - corners).abs() / margins).amax(2),
            size=torch.bucketize(area(true), torch.tensor(_SIZES), right=True),
            objects=self._objects(targets),
            unlabelled=torch.stack(
                [torch.isin(classes, classes.new_tensor(each.unlabelled)) for each in targets]
            ),
        )
        return replace(
            scores, boxes={name: each.to(prediction.score.device) for name, each in boxes._asdict().items()}
        )

    def _objects(self, targets: list[TrueBoxes]) -> Tensor:
        return torch.stack(
            [each.labels[each.kinds == ORDINARY].bincount(minlength=self.outputs) for each in targets]
        )

    def checked(self, guarantees: Guarantees) -> Guarantees:
        unfit = [
            name
            for name in ("max_error", "tolerance", "per_class", "max_missed")
            if getattr(guarantees, name)
        ]
        if unfit:
            raise UQError(
                f"{unfit[0]} is for one answer to each input, and a detector gives many boxes.",
                "Use min_precision for the accepted boxes, min_recall for the objects found, and coverage for their sides.",
            )
        return replace(guarantees, of_boxes=True)

    def calibrated(self, batches: Sequence[tuple[Any, Any]], quiet: bool = False) -> Self:
        """Which of two boxes on one object is right depends on their order, so the fit is made again in its own order."""
        task, agreed = self.uncalibrated(), [_agreed(draws) for draws, _ in batches]
        inputs, of_margins = (
            torch.cat([function(found, evidence).cpu() for found, _, evidence, _ in agreed])
            for function in (rescoring.confidence_inputs, rescoring.margin_inputs)
        )
        truths = [truth for _, targets in batches for truth in targets]
        zoom = torch.cat([frames.filled / frames.file_size for _, frames, _, _ in agreed]).cpu()
        every = _joined([task.combine(draws) for draws, _ in batches])
        if not quiet:
            check_labels(every, truths, self.min_iou, self.min_score)
        usable = inputs.isfinite().all(2) & (every.score > 0)
        for _ in range(2):
            matches = every.matches(truths, self.min_iou)
            counted = usable & (matches.right | matches.wrong)
            weights = rescoring.fit_probability(inputs[counted], matches.right[counted])
            every = replace(every, confidence=linear(inputs, weights).sigmoid() * usable)
        matches, loose = (every.matches(truths, each) for each in (self.min_iou, 0))
        errors = (matched_boxes(matches, truths) - every.corners).abs().unflatten(2, (2, 2)).amax(2) * zoom[
            :, None
        ]
        of_iou = rescoring.fit_probability(inputs[counted], loose.overlap[counted])
        edges, steps = rescoring.fit_steps(linear(inputs[counted], of_iou).sigmoid(), loose.overlap[counted])
        return replace(
            task,
            confidence_weights=weights,
            iou_weights=of_iou,
            iou_edges=edges,
            iou_steps=steps,
            margin_weights=rescoring.fit_margins(of_margins[matches.right], errors[matches.right]),
        )

    def uncalibrated(self) -> Self:
        return replace(
            self, confidence_weights=(), iou_weights=(), margin_weights=(), iou_edges=(), iou_steps=()
        )

    def measure(self, prediction: BoxPrediction, targets: Any) -> BoxMeasures:
        return measured(prediction, self.uncertainty(prediction), targets, self.min_iou, self.min_score)

    def uncertainty(self, prediction: BoxPrediction) -> Tensor:
        return 1 - self.confidence(self.confidences[0], prediction)

    def label_errors(self, prediction: BoxPrediction, targets: Any, names: Names) -> dict[str, list[Any]]:
        return label_errors(prediction, targets, names, self.min_iou)

    def answer_for_drift(self, prediction: BoxPrediction) -> Tensor:
        """Which classes the image is likely to show."""
        classes = torch.arange(self.outputs, device=prediction.label.device)
        return ((prediction.label[..., None] == classes) & (prediction.confidence[..., None] >= _LIKELY)).any(
            1
        )


def _detect(pixels: Tensor, net: Any) -> Detections:
    return net.detect(pixels)


def _unpadded(pixels: Tensor, frames: Frames) -> list[Tensor]:
    sizes = frames.input_size.long().tolist()
    return [image[:, :height, :width] for image, (width, height) in zip(pixels, sizes, strict=True)]


def _agreed(draws: Iterable[_Draw]) -> tuple[Detections, Frames, Evidence, Tensor]:
    """The boxes without noise, what the draws say of them, and each image's mutual information in nats, summed over boxes."""
    (found, frames), *noisy = draws
    pairs = [counterparts(found, each) for each, _ in noisy] or [(found.score, found.boxes)]
    scores, corners = (torch.stack(each) for each in zip(*pairs, strict=True))
    spread = (corners - found.boxes).abs().mean(0)
    evidence = Evidence(scores.mean(0), (spread[..., :2] + spread[..., 2:]) / 2)
    information = (_entropy(evidence.score) - _entropy(scores).mean(0)).clamp_min(0) * (found.score > 0)
    return found, frames, evidence, information.sum(1)


def _entropy(chance: Tensor) -> Tensor:
    return sum((-each * each.clamp_min(_LEAST_CONFIDENCE).log() for each in (chance, 1 - chance)), 0 * chance)


def _joined(batches: Sequence[BoxPrediction]) -> BoxPrediction:
    """The batches as one prediction, in which only the fields that matching needs are joined."""
    names = ("corners", "label", "score", "confidence")
    joined: Any = {name: torch.cat([getattr(each, name).cpu() for each in batches]) for name in names}
    return replace(batches[0], **joined)
