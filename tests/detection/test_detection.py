"""The task from end to end, on a toy detector with a user's adapter."""

import json
import re
from pathlib import Path

import pytest
import torch
import toy_detector
from commands import run
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.testing import assert_close
from torchvision.ops import box_iou
from toy_detector import NAMES, Grid, scenes, toy_model, write_coco, write_voc, write_yolo

import uqconvert as uq
from uqconvert.data.boxes.annotations import CROWD, DIFFICULT, ORDINARY, TrueBoxes
from uqconvert.tasks.detection.adapters import Detections
from uqconvert.tasks.detection.matching import counterparts, match

VAL, TEST = scenes(120, 0), scenes(40, 1)


@pytest.fixture(scope="module")
def model():
    return uq.calibrate(toy_model(), VAL, min_precision=0.85, min_recall=0.7)


def predicted(model, pairs):
    return model.predict(model.preprocess([image for image, _ in pairs]))


def test_matching_is_greedy_and_ignores_crowds_and_difficult_objects():
    big, other = [0, 0, 100, 100], [200, 0, 300, 100]
    truth = TrueBoxes(
        torch.tensor([[400.0, 0, 410, 10], big, other]),
        torch.tensor([0, 0, 0]),
        torch.tensor([ORDINARY, CROWD, DIFFICULT]),
    )
    boxes = torch.tensor(
        [[400.0, 0, 410, 10], [401, 0, 410, 10], [5, 5, 9, 9], [5, 5, 9, 9], other, [205, 5, 209, 9]]
    )
    found = match(boxes, torch.tensor([0, 0, 0, 1, 0, 0]), torch.tensor([0.5, 0.9, 1, 1, 1, 1]), truth, 0.5)
    assert found.object.tolist() == [-1, 0, -1, -1, -1, -1]
    assert found.wrong.tolist() == [True, False, False, True, False, True]


def test_draws_are_matched_by_overlap_and_not_by_place():
    boxes, labels = (
        torch.tensor([[[0.0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]]]),
        torch.tensor([[0, 0, 0]]),
    )
    anchor = Detections(boxes, torch.ones(1, 3), labels, labels)
    draw = Detections(boxes.flip(1) + 1, torch.tensor([[0.3, 0.2, 0.1]]), torch.tensor([[1, 0, 0]]), labels)
    scores, corners = counterparts(anchor, draw)
    assert_close(
        (scores, (corners - boxes)[0, :, 0]), (torch.tensor([[0.1, 0.2, 0]]), torch.tensor([1.0, 1, 0]))
    )


def test_the_rows_show_what_evaluate_reports(model):
    right, accepted, found, covered = 0, 0, 0, 0
    for rows, (_, target) in zip(predicted(model, TEST).boxes, TEST, strict=True):
        for row in rows:
            true, name = torch.tensor(target["boxes"]).view(-1, 4), [NAMES[each] for each in target["labels"]]
            overlaps = box_iou(torch.tensor([row["box"]]), true)[0]
            own = [
                box
                for box, each, at in zip(true, name, overlaps, strict=True)
                if each == row["class"] and at >= 0.5
            ]
            right, accepted, found = (
                right + (row["accepted"] and bool(own)),
                accepted + row["accepted"],
                found + len(own),
            )
            outwards, inner, outer = map(torch.tensor, ([-1, -1, 1, 1], row["inner"], row["outer"]))
            covered += sum(
                ((box - inner) * outwards >= 0).all() & ((outer - box) * outwards >= 0).all() for box in own
            )
    audit, objects = uq.evaluate(model, TEST)["decisions"]["boxes"], sum(len(t["labels"]) for _, t in TEST)
    reported = [
        audit["precision"]["*"]["pooled"],
        audit["recall"]["*"]["pooled"],
        audit["coverage"]["pooled"],
    ]
    assert reported == pytest.approx([right / accepted, found / objects, int(covered) / found])
    assert accepted > 0 and 0.75 < covered / found < 1


def test_an_images_answer_does_not_depend_on_its_batch(model):
    together, alone = predicted(model, TEST[:5]), [predicted(model, [each]) for each in TEST[:5]]
    for name in ("corners", "confidence", "outer", "box_accepted", "ood_score"):
        assert_close(
            getattr(together, name), torch.cat([getattr(each, name) for each in alone]), atol=1e-4, rtol=1e-4
        )


def test_a_flagged_image_has_no_accepted_box(model):
    p = model.predict(model.preprocess(Image.new("RGB", (48, 48), "red")))
    assert p.is_ood.item() and p.boxes[0] and not any(row["accepted"] for row in p.boxes[0])
    assert uq.drift(model, [Image.new("RGB", (48, 48), (200 + at, 0, 0)) for at in range(12)])["drifted"]


def test_the_three_formats_give_the_same_scores(model, tmp_path):
    results = [
        uq.evaluate(model, write(tmp_path / write.__name__, TEST[:8]))
        for write in (write_coco, write_yolo, write_voc)
    ]
    for other in results[1:]:
        assert other["decisions"]["boxes"] == results[0]["decisions"]["boxes"]
        assert other["model"]["ap"] == pytest.approx(results[0]["model"]["ap"])


def test_rank_finds_missing_misplaced_and_misnamed_boxes(model):
    image = Image.new("RGB", (32, 32))
    image.paste((255, 0, 0), box := (1, 1, 12, 12))
    faults = {"missing": ([], []), "misplaced": ([[7, 1, 18, 12]], [0]), "wrong class": ([box], [1])}
    pairs = [*TEST[:10], *((image, {"boxes": boxes, "labels": labels}) for boxes, labels in faults.values())]
    listed = uq.rank(model, pairs, "label-error", 3)
    assert [(row["index"], row["fault"], row["suggested"]) for row in listed] == [
        (at, fault, "red") for at, fault in enumerate(faults, 10)
    ]
    assert len(uq.rank(model, TEST[:10], "audit", 4)) == 4


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_coco(Path("val"), VAL), write_coco(Path("test"), TEST[:12])
    torch.save(Grid().state_dict(), "grid.pt")
    Path("names.txt").write_text("\n".join(NAMES))
    Path("net.py").write_text("from toy_detector import Grid")
    arch, file = ("--arch", "net.py:Grid"), "grid.source.safetensors"
    describing = ("--task", "detection", "--classes", "names.txt", "--resizing", "none")
    status, out, err = run(
        capsys, "calibrate", "grid.pt", *arch, *describing, "--val", "val", "--min-precision", 0.85
    )
    assert status == 0 and "At least 85% of the accepted boxes are right" in out, err
    status, out, err = run(capsys, "calibrate", file, *arch, "--val", "val", "--min-recall", "red=0.5")
    assert "85% of the accepted boxes" in out and "50% of the objects of the class red" in out, err

    status, out, err = run(
        capsys, "predict", file, "test", *arch, "--json", "--maps", "maps", "--coco", "found.json"
    )
    first, loaded = json.loads(out.splitlines()[0]), uq.load(file, base=Grid())
    assert first["boxes"] == predicted(loaded, TEST[:1]).boxes[0] != []
    with Image.open(first["maps"]) as picture:
        assert picture.size == TEST[0][0].size and picture.tobytes() != TEST[0][0].tobytes()
    assert re.search(
        r"(red|green) \[\d+ \d+ \d+ \d+\] \(", run(capsys, "predict", file, "test/images", *arch)[1]
    )
    assert (
        "not a COCO results"
        in run(capsys, "predict", file, "test", *arch, "--coco", "test/annotations.json")[2]
    )

    result = json.loads(
        run(capsys, "evaluate", file, *arch, "--data", "test", "--json", "--report", "r.html")[1]
    )
    scorer = COCOeval(truth := COCO("test/annotations.json"), truth.loadRes("found.json"), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert 0.5 < result["model"]["ap"] == pytest.approx(scorer.stats[0])
    assert "boxes are listed" in (page := Path("r.html").read_text()) and "accepted boxes are right" in page
    assert '<figure class="large">' in page
    run(capsys, "rank", file, "test", *arch, "--by", "label-error", "--top", 2, "--report", "r.html")
    assert Path("r.html").read_text().count("<img") == 2


@pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")
@pytest.mark.parametrize("method", ["mc-dropout", "abnn", "batch-ensemble"])
def test_a_conversion_runs_the_backbone_once_and_learns(method, tmp_path, monkeypatch):
    model, calls, own = toy_model(method), [], torch.nn.Conv2d.forward
    inputs, targets = (
        model.inputs(model.preprocess([image for image, _ in VAL[:16]])),
        [t for _, t in VAL[:16]],
    )
    before = model.loss_without_noise(inputs, targets)
    uq.finetune(model, VAL[:16], 3, lr=0.1, batch_size=8, augment=False, progress=False)
    assert model.loss_without_noise(inputs, targets) < before
    uq.save(model, tmp_path / "m.safetensors")
    expected = predicted(uq.load(tmp_path / "m.safetensors", base=Grid()), TEST[:2])
    monkeypatch.setattr(
        torch.nn.Conv2d, "forward", lambda self, x: calls.append(self.in_channels) or own(self, x)
    )
    p = predicted(model, TEST[:2])
    assert calls.count(3) == len({image.size for image, _ in TEST[:2]})
    assert p.boxes == expected.boxes and (p.epistemic > 0).all()


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda: uq.calibrate(toy_model(), VAL, max_error=0.1), "Use min_precision"),
        (lambda: uq.calibrate(toy_model(), VAL, min_precision={"*": 0.9, "red": 0.9}), "one or the other"),
        (
            lambda: uq.calibrate(toy_model(), [(VAL[0][0], {"boxes": [[0, 0, 500, 9]], "labels": [0]})]),
            "outside",
        ),
        (
            lambda: uq.calibrate(toy_model(), [(VAL[0][0], {"boxes": [[0, 0, 5, 9]], "labels": [2]})]),
            "2 classes",
        ),
        (lambda: toy_model("laplace"), "cannot convert a detection model"),
        (lambda: toy_model(resizing=None), "how Grid wants its images resized"),
        (lambda: uq.convert(torch.nn.Conv2d(3, 4, 1), "source", task="detection"), "BoxAdapter"),
    ],
)
def test_what_cannot_work_says_why(job, message):
    with pytest.raises(uq.UQError, match=message):
        job()


def test_an_adapter_that_gives_logits_is_refused(monkeypatch):
    own = toy_detector.GridAdapter.candidates
    monkeypatch.setattr(
        toy_detector.GridAdapter, "candidates", lambda *a: own(*a)._replace(scores=own(*a).scores - 1)
    )
    with pytest.raises(uq.UQError, match="outside the range from 0 to 1"):
        toy_model()


def test_the_adapter_in_the_docs(monkeypatch):
    monkeypatch.setattr("uqconvert.tasks.detection.adapters._REGISTERED", [])

    class MyYolo(Grid):
        def forward(self, x):
            logits, centres, sides = (each.flatten(2) for each in super().forward(x))
            return torch.cat([centres, sides, sides, logits.sigmoid()], 1)

    page, names = (Path(__file__).parents[2] / "docs/detection.md").read_text(), {"MyYolo": MyYolo, "uq": uq}
    exec(
        next(each for each in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "BoxAdapter" in each),
        names,
    )
    image = Image.new("RGB", (1280, 1280))
    image.paste((255, 0, 0), box := (34, 34, 60, 60))
    (rows,) = names["model"].predict(names["model"].preprocess(image)).boxes
    assert any(row["class"] == "scratch" and row["box"] == pytest.approx(box, abs=2) for row in rows)


def only_red(pairs):
    own = ([box for box, label in zip(*target.values(), strict=True) if label == 0] for _, target in pairs)
    return [
        (image, {"boxes": boxes, "labels": [0] * len(boxes)})
        for (image, _), boxes in zip(pairs, own, strict=True)
    ]


def test_a_class_that_the_data_does_not_label_is_neither_wrong_nor_accepted(tmp_path):
    (write_voc(val := tmp_path / "val", only_red(VAL)) / "labelmap.txt").write_text(
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\nred:255,0,0::\n"
    )
    uq.save(uq.calibrate(toy_model(), val, min_precision=0.7, min_recall=0.7), tmp_path / "m.safetensors")
    model = uq.load(tmp_path / "m.safetensors", base=Grid())
    sure = [row for rows in predicted(model, TEST).boxes for row in rows if row["score"] > 0.99]
    assert min(row["confidence"] for row in sure) > 0.9 and {row["class"] for row in sure} == set(NAMES)
    assert {row["class"] for row in sure if row["accepted"]} == {"red"}
    assert any("does not label: green" in line for line in model.policy.describe(NAMES))
    assert {row["suggested"] for row in uq.rank(model, val, "label-error", 3)} == {"red"}
    test = tmp_path / "test"
    labels = json.loads((write_coco(test, only_red(TEST)) / "annotations.json").read_text())
    (test / "annotations.json").write_text(json.dumps(labels | {"categories": labels["categories"][:1]}))
    assert uq.evaluate(model, test)["decisions"]["boxes"] == uq.evaluate(model, TEST)["decisions"]["boxes"]


def changed(key, change):
    return [(image, target | {key: list(map(change, target[key]))}) for image, target in VAL[:30]]


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (only_red(VAL[:30]), "classes numbered 1, and no label has them"),
        (changed("labels", lambda label: 1 - label), "probably in another order"),
        (changed("boxes", lambda box: [each / 64 for each in box]), "finds none of"),
    ],
)
def test_labels_that_do_not_fit_the_detector_are_named(pairs, message):
    with pytest.warns(uq.UQWarning, match=message):
        uq.calibrate(toy_model(), pairs, coverage=None, false_alarm=None)


def test_confidences_are_not_fitted_without_an_object():
    with pytest.raises(uq.UQError, match="no labelled object"):
        uq.calibrate(
            toy_model(), [pair for pair in VAL if not pair[1]["labels"]], coverage=None, false_alarm=None
        )


def test_an_adapter_without_suppression_takes_images_with_few_candidates(monkeypatch):
    monkeypatch.setattr(toy_detector.GridAdapter, "nms_iou", None)
    p = predicted(toy_model(), [(Image.new("RGB", (side, side)), None) for side in (32, 64)])
    assert (p.confidence > 0).sum(1).tolist() == [8, 12]
