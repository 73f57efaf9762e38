"""COCO, YOLO and VOC folders, as tools write them."""

import json
import shutil
import threading

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from torch.testing import assert_close
from toy_detector import NAMES, scenes, write_coco, write_voc, write_yolo

from uqconvert.data.base import DataSpec
from uqconvert.data.boxes.annotations import CROWD, DIFFICULT
from uqconvert.data.boxes.data import open_boxes
from uqconvert.data.preprocessing.detection import DetectionPreprocessing, Frames
from uqconvert.data.targets import Objects
from uqconvert.errors import UQError, UQWarning
from uqconvert.model.groups import groups_of

PAIRS = sorted(scenes(6, 0), key=lambda pair: -len(pair[1]["labels"]))
WRITERS = {"coco": write_coco, "yolo": write_yolo, "voc": write_voc}
LABELS = {"coco": "annotations.json", "yolo": "labels/val/000.txt", "voc": "Annotations/000.xml"}


def opened(data, split="val", names=NAMES, preprocessing=DetectionPreprocessing(), **more):  # noqa: B008
    return open_boxes(data, DataSpec(Objects(2), preprocessing, names, **more), split, False)


def truths(data):
    return [truth for _, (_, targets) in data.numbered(4) for truth in targets or ()]


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def assert_as_written(data):
    for found, (_, target) in zip(truths(data), PAIRS, strict=True):
        assert_close(found.boxes, torch.tensor(target["boxes"]).float().view(-1, 4))
        assert found.labels.tolist() == target["labels"]


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_format_gives_the_same_objects(kind, encoding, tmp_path):
    file = WRITERS[kind](tmp_path, PAIRS) / LABELS[kind]
    file.write_text(file.read_text() + "\n\n", encoding, newline="\r\n")
    assert_as_written(opened(tmp_path, "test"))


def test_the_layouts_of_published_sets(tmp_path):
    coco, yolo, voc = (write(tmp_path / name, PAIRS) for name, write in WRITERS.items())
    (coco / "annotations").mkdir()
    (coco / "images").rename(coco / "val2017")
    (coco / "annotations.json").rename(coco / "annotations/instances_val2017.json")
    for other in ("instances_train2017", "captions_val2017"):
        (coco / f"annotations/{other}.json").write_text("{}")
    roboflow = write_coco(tmp_path / "roboflow/valid", PAIRS).parent
    write_coco(roboflow / "train", PAIRS[:1])
    edit(roboflow / "valid/annotations.json", '"000.png"', r'"C:\\Users\\me\\000.png"')
    (voc / "ImageSets/Main").mkdir(parents=True)
    (voc / "ImageSets/Main/val.txt").write_text("".join(f"{at:03}\n" for at in range(6)))
    (voc / "ImageSets/Main/train.txt").write_text("000\n")
    places = [
        coco,
        coco / "annotations/instances_val2017.json",
        roboflow,
        voc,
        voc / "ImageSets/Main/val.txt",
    ]
    for place in (*places, yolo / "data.yaml", yolo / "images/val"):
        assert_as_written(opened(place))
    for place in (coco, voc, roboflow):
        with pytest.raises(UQError, match="no test"):
            opened(place, "test")


def test_crowds_and_difficult_objects_keep_their_kind(tmp_path):
    edit(write_coco(tmp_path / "c", PAIRS) / LABELS["coco"], '"iscrowd": 0', '"iscrowd": 1')
    edit(write_voc(tmp_path / "v", PAIRS) / LABELS["voc"], "<difficult>0", "<difficult>1")
    assert [truths(opened(tmp_path / name))[0].kinds[0] for name in "cv"] == [CROWD, DIFFICULT]


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        ("coco", '"bbox": [', '"bbox": [9', "annotations.json gives 000.png a box.*outside"),
        ("coco", '"bbox": [', '"bbox": [1, ', r"annotations.json\['annotations'\]\[0\]\['bbox'\]"),
        ("coco", '"red"', '"blue"', r"annotations.json gives 00\d.png the class 'blue'"),
        ("coco", '"id": 7, "name"', '"id": 8, "name"', "category id 7"),
        ("coco", '"width": ', '"width": 1', "says that 005.png is 1"),
        ("coco", '"005.png"', '"gone.png"', "gone.png"),
        ("coco", '"id": 499', '"id": 500', "Several images"),
        ("yolo", " 0.", " 7.", "000.txt gives 000.png a box.*outside"),
        ("yolo", " 0.", "5 0.", "Line 1 of .*000.txt has the class"),
        ("yolo", " 0.", " 0,", "Line 1 of .*000.txt is not five numbers"),
        ("voc", "<xmax>", "<xmax>9", "000.xml gives 000.png a box.*outside"),
        ("voc", "<name>", "<name>dark", "000.xml gives 000.png the class 'dark"),
        ("voc", "</annotation>", "", "000.xml is not a VOC annotation"),
    ],
)
def test_a_fault_names_its_file(kind, old, new, message, tmp_path):
    edit(WRITERS[kind](tmp_path, PAIRS) / LABELS[kind], old, new)
    with pytest.raises(UQError, match=message):
        opened(tmp_path)


def test_classes_are_never_guessed(tmp_path):
    (write_yolo(tmp_path / "y", PAIRS) / "data.yaml").unlink()
    with pytest.raises(UQError, match="nothing names them"):
        opened(tmp_path / "y")
    with pytest.raises(UQError, match="the model has no names"):
        opened(write_voc(tmp_path / "v", PAIRS), names=None)
    assert not opened(tmp_path / "y", wants_labels=False).labelled


def marked(orientation, folder, as_stored):
    """One image with a white rectangle and an EXIF turn, labelled before or after the turn."""
    pixels, exif = np.zeros((30, 50, 3), np.uint8), Image.Exif()
    pixels[4:12, 8:28], exif[ExifTags.Base.Orientation] = 255, orientation
    Image.fromarray(pixels).save(path := folder / f"{orientation}.png", exif=exif)
    with Image.open(path) as image:
        seen = image.copy() if as_stored else ImageOps.exif_transpose(image)
    x0, y0, x1, y1 = seen.getbbox()
    return (
        {"id": orientation, "file_name": path.name, "width": seen.width, "height": seen.height},
        {"image_id": orientation, "category_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0]},
    )


@pytest.mark.parametrize("as_stored", [True, False])
def test_boxes_follow_every_exif_turn(as_stored, tmp_path):
    images, objects = zip(*(marked(each, tmp_path, as_stored) for each in range(1, 9)), strict=True)
    content = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "red"}]}
    (tmp_path / "all.json").write_text(json.dumps(content))
    for _, ((pixels, _), (truth,)) in opened(tmp_path).numbered(1):
        assert truth.boxes.tolist() == [list(Image.fromarray(pixels[0, 0].numpy()).getbbox())]
    (tmp_path / "all.json").write_text(
        json.dumps(content | {"images": images[2:3], "annotations": objects[2:3]})
    )
    with pytest.warns(UQWarning, match="do not show whether it was applied: 3.png"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("resizing", "size"), [("edges", (90, 100)), ("squash", (60, 90)), ("letterbox", (120, 80))]
)
def test_boxes_stay_on_their_objects_through_resizing_and_flips(resizing, size):
    pixels, box = np.zeros((30, 50, 3), np.uint8), [8, 4, 28, 12]
    pixels[4:12, 8:28] = 255
    data = opened(
        [(pixels, {"boxes": [box], "labels": [0]})] * 8, preprocessing=DetectionPreprocessing(resizing, size)
    )
    (((x, packed), targets),) = data.batches(8, augment=True)
    frames, given = Frames.of(x, packed), torch.stack([each.boxes for each in targets])
    seen = torch.tensor([[Image.fromarray((each[0] > 0.7).numpy()).getbbox()] for each in x]).float()
    assert_close(frames.in_input(given), seen, atol=1.01, rtol=0)
    assert_close(frames.in_file(frames.in_input(given)), given)
    assert len(given.unique(dim=0)) == 2


def test_an_unreadable_image_is_left_out_with_its_objects(tmp_path):
    shutil.copy(write_coco(tmp_path, PAIRS) / "annotations.json", tmp_path / "images/001.png")
    with pytest.warns(UQWarning, match="1 of 6 images are unreadable"):
        assert [len(each.labels) for each in truths(opened(tmp_path))] == [
            len(target["labels"]) for at, (_, target) in enumerate(PAIRS) if at != 1
        ]


def test_training_labels_never_stand_in_for_another_split(tmp_path):
    coco, yolo = write_coco(tmp_path / "c", PAIRS), write_yolo(tmp_path / "y", PAIRS)
    file = (coco / "annotations.json").rename(coco / "instances_train.json")
    for part in ("images", "labels"):
        (yolo / part / "val").rename(yolo / part / "train")
    edit(yolo / "data.yaml", "val:", "train: images/train\nval:")
    for place in (coco, yolo):
        with pytest.raises(UQError, match="no val labels"):
            opened(place)
        assert_as_written(opened(place, "train"))
    for place in (file, yolo / "images/train"):
        assert_as_written(opened(place))


def move(root, stems, into, *parts):
    for part in parts:
        (root / part / into).mkdir()
        for file in (file for stem in stems for file in list((root / part).glob(f"{stem}.*"))):
            file.rename(root / part / into / file.name)


def test_images_in_subfolders_are_all_read_and_form_groups(tmp_path):
    yolo, voc = write_yolo(tmp_path / "y", PAIRS), write_voc(tmp_path / "v", PAIRS)
    move(yolo, ["000", "001"], "test_track", "images/val", "labels/val")
    move(yolo, ["002"], "yard", "images/val", "labels/val")
    move(voc, ["000", "001"], "test_track", "JPEGImages", "Annotations")
    move(voc, ["002"], "yard", "JPEGImages", "Annotations")
    for place in (yolo / "images/val", voc):
        assert_as_written(opened(place))
        assert groups_of(opened(place), "folder").ids.tolist() == [1, 1, 2, 0, 0, 0]
    voc = write_voc(tmp_path / "splits", PAIRS)
    move(voc, ["000", "001"], "val", "JPEGImages", "Annotations")
    move(voc, ["00?"], "train", "JPEGImages", "Annotations")
    assert [opened(voc, split).size for split in ("val", "train")] == [2, 4]


def test_ids_are_in_the_order_of_the_file_of_labels(tmp_path):
    content = json.loads((file := write_coco(tmp_path, PAIRS) / LABELS["coco"]).read_text())
    content["images"] = [content["images"][at] for at in (2, 0, 5, 1, 3, 4)]
    file.write_text(json.dumps(content))
    data, ids = opened(file), [each["file_name"] for each in content["images"]]
    found = groups_of(data, ids, "by")
    assert [str(tmp_path / "images" / name) for name in found.names[found.ids]] == [
        *map(data.name_of, range(6))
    ]
    assert groups_of(data.take([4, 1, 0]), ["a", "b", "b"]).ids.tolist() == [0, 1, 1]


def test_yolo_as_cvat_and_roboflow_write_it(tmp_path):
    edit(write_yolo(tmp_path, PAIRS) / "data.yaml", "images/val", "val.txt")
    (tmp_path / "val.txt").write_text("".join(f"data/images/val/{at:03}.png\n" for at in range(6)))
    rows = np.loadtxt(file := tmp_path / LABELS["yolo"])
    np.savetxt(file, [[c, x - w / 2, y, x + w / 2, y - h / 2, x, y + h / 2] for c, x, y, w, h in rows])
    assert_as_written(opened(tmp_path))
    np.savetxt(file, np.pad(rows, ((0, 0), (0, 6))))
    edit(tmp_path / "data.yaml", "val:", "kpt_shape: [2, 3]\nval:")
    assert_as_written(opened(tmp_path))
    assert opened(tmp_path / "data.yaml", wants_labels=False).size == 6


def test_no_image_is_skipped_or_taken_for_another(tmp_path):
    edit(write_coco(tmp_path, PAIRS) / LABELS["coco"], '"005.png"', '"gone/000.png"')
    with pytest.raises(UQError, match=r"names both 'gone/000.png' and '000.png'"):
        opened(tmp_path)
    PAIRS[0][0].save(tmp_path / "own.png")
    assert opened([tmp_path], wants_labels=False).size == 7


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_boxes_of_a_pil_image_follow_its_exif_turn(orientation, tmp_path):
    image = Image.open(tmp_path / marked(orientation, tmp_path, True)[0]["file_name"])
    ((_, ((pixels, _), (truth,))),) = opened([(image, {"boxes": [image.getbbox()], "labels": [0]})]).numbered(
        1
    )
    assert truth.boxes.tolist() == [list(Image.fromarray(pixels[0, 0].numpy()).getbbox())]


def test_no_object_is_of_the_background(tmp_path):
    for data in (PAIRS, write_coco(tmp_path, PAIRS)):
        with pytest.raises(UQError, match="this detector's background"):
            truths(open_boxes(data, DataSpec(Objects(2), DetectionPreprocessing(), NAMES), "val", True))


@pytest.mark.filterwarnings("ignore:1 of 6 images are unreadable")
def test_threads_decode_the_same_batches_for_an_accelerator(tmp_path, monkeypatch):
    (write_yolo(tmp_path, PAIRS) / "images/val/002.png").write_bytes(b"")
    threads, prepared = set(), DetectionPreprocessing.prepared

    def noted(*arguments):
        threads.add(threading.current_thread())
        return prepared(*arguments)

    def passes(device):
        data = opened(tmp_path, device=torch.device(device))
        return [*data.numbered(4), *data.batches(3, shuffle=True, augment=True)]

    expected = passes("cpu")
    monkeypatch.setattr(DetectionPreprocessing, "prepared", noted)
    assert_close(passes("meta"), expected, rtol=0, atol=0)
    assert threads and threading.current_thread() not in threads
