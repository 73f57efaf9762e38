"""`uqconvert serve`, as a real server on loopback, and `to_records`."""

import base64
import http.client
import io
import json
import pickle
import re
import shlex
import signal
import socket
import tempfile
import threading
import time
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import speech_models
import text_models
import tifffile
import torch
import transformers
import writers
from commands import image_folders, run
from every_task import JOBS
from networks import filled, mlp, segmenter, small_cnn
from PIL import Image
from test_docs import blocks
from toy_detector import scenes, toy_model

import uqconvert as uq
from uqconvert.checkpoints.sources import load_source
from uqconvert.serving import running
from uqconvert.serving.answering import Answerer, cheapest_runs
from uqconvert.serving.batching import Batcher
from uqconvert.serving.limits import Limits
from uqconvert.serving.reading import Reader
from uqconvert.serving.uploads import Upload

pytestmark = pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")
COLUMNS = list("abcdef")
TEXTS = [text for text, _ in text_models.reviews(12, seed=5)]


class Client:
    def __init__(self, port):
        self.port = port

    def connection(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def send(self, method, path, body=None, headers=()):
        with self.connection() as connection:
            connection.request(method, path, body, dict(headers))
            reply = connection.getresponse()
            return reply.status, json.load(reply) if "json" in reply.getheader(
                "content-type"
            ) else reply.read()

    def post(self, body, query=""):
        return self.send("POST", f"/predict{query}", json.dumps(body) if isinstance(body, list) else body)

    def form(self, files, query=""):
        """Each is a file's name and its content. With no name, it is a field of text."""
        body = b"".join(
            f"--cut\r\nContent-Disposition: form-data; name=file{f'; filename={json.dumps(name)}' * bool(name)}\r\n\r\n".encode()
            + content
            + b"\r\n"
            for name, content in files
        )
        headers = {"Content-Type": "multipart/form-data; boundary=cut"}
        return self.send("POST", f"/predict{query}", body + b"--cut--\r\n", headers)

    def health(self):
        return self.send("GET", "/health")[1]

    def wait_for(self, queued):
        deadline = time.monotonic() + 30
        while self.health()["queued"] != queued:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture(scope="module")
def serve():
    """The servers all stop at the end, since each takes a while to notice."""
    started = []

    def start(model, **limits):
        listener, server = running.listen("127.0.0.1", 0), running.server_for(model, Limits(**limits))
        client = Client(listener.getsockname()[1])
        client.server, client.thread = (
            server,
            threading.Thread(target=server.run, args=[[listener]], daemon=True),
        )
        client.thread.start()
        started.append(client)
        return client

    yield start
    for each in started:
        each.server.should_exit = True
    for each in started:
        each.thread.join()


@pytest.fixture
def printed(capsys, monkeypatch):
    """The rows of `predict --json` for a model in memory."""

    def rows(model, *words):
        monkeypatch.setattr("uqconvert.cli.predict.load_converted", lambda *_, **__: model)
        status, out, errors = run(capsys, "predict", "model.safetensors", *words, "--json")
        assert not status, errors
        return list(map(json.loads, out.splitlines()))

    return rows


def assert_same(found, wanted, but=("warnings",)):
    """Floats may differ by rounding, and all else must be equal, the order of the keys too."""
    if isinstance(wanted, dict):
        assert [key for key in found if key not in but] == [key for key in wanted if key not in but]
        for key in wanted.keys() - set(but):
            assert_same(found[key], wanted[key])
    elif isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair, but)
    else:
        assert found == (pytest.approx(wanted, rel=1e-3, abs=1e-4) if isinstance(wanted, float) else wanted)


def content(write, *arguments, **options):
    write(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = image_folders(tmp_path_factory.mktemp("images"), count=12, side=8)
    model = uq.calibrate(uq.convert(filled(small_cnn()), "abnn", preprocessing={"input_size": 8}), folder)
    return model, sorted(folder.rglob("*.png"))


@pytest.fixture(scope="module")
def sentiment():
    model = uq.convert(text_models.network(), "source", tokenizer=text_models.tokenizer())
    return uq.calibrate(
        model, pd.DataFrame(text_models.reviews(150), columns=["text", "label"]), max_error=0.6
    )


@pytest.fixture(scope="module")
def table():
    model = uq.convert(
        filled(mlp(2)), "source", task="regression", preprocessing={"columns": COLUMNS, "mean": 1}
    )
    x = torch.from_numpy(random(200, 6))
    return uq.calibrate(model, (x, x[:, :2]))


def text_model(net, **options):
    return uq.convert(net, "source", tokenizer=text_models.tokenizer(), **options)


def outputs_model():
    probabilities = torch.from_numpy(random(120, 3)).softmax(1)
    model = uq.from_outputs("probabilities", class_names=("u", "v", "w"))
    return uq.calibrate(model, (probabilities, probabilities.argmax(1)), max_error=0.2)


ROWS = [dict(zip(COLUMNS[::-1], row, strict=True), id="a") for row in random(4, 6, seed=1).tolist()]
# The model, or its fixture's name, and its inputs as JSON.
JSON_KINDS = {
    "texts": ("sentiment", [{"text": each} for each in (*TEXTS[:4], "good " * 60)]),
    "pairs": (
        lambda: text_model(text_models.network(), text=("one", "two")),
        [{"one": a, "two": b} for a, b in pairwise(TEXTS[:4])],
    ),
    "entities": (
        lambda: text_model(text_models.tagger()),
        [{"text": each} for each in ("Anna met", "in New York " * 30, "the story in Parisville")],
    ),
    "questions": (
        lambda: text_model(text_models.network("BertForQuestionAnswering")),
        text_models.questions(4),
    ),
    "prompts": (
        lambda: uq.convert(
            writers.writer(), "source", tokenizer=writers.tokenizer(), prompt=writers.PROMPT, max_new_tokens=4
        ),
        writers.questions(4),
    ),
    "table": ("table", ROWS),
    "outputs": (outputs_model, [{"w": 0.1, "v": 0.2, "u": 0.7}, {"u": 0, "v": 1, "w": 0}]),
}


@pytest.mark.parametrize("kind", JSON_KINDS)
def test_json_gets_the_rows_of_predict_alone_together_and_in_python(kind, serve, printed, tmp_path, request):
    make, items = JSON_KINDS[kind]
    model = request.getfixturevalue(make) if isinstance(make, str) else make()
    (file := tmp_path / "inputs.json").write_text(json.dumps(items))
    client, wanted = serve(model), printed(model, file)
    but = ("warnings", *["input"] * (kind in ("table", "outputs")))
    status, rows = client.post(items)
    assert status == 200 and (kind != "entities" or rows[1]["entities"])
    assert_same(rows, wanted, but)
    assert_same([client.post([item])[1][0] for item in items], wanted, but)
    assert_same(model.predict(model.preprocess(items)).to_records(), wanted, but)

    # The readers would open a string as a path, were it not within a list.
    status, (named,) = client.post([items[0], str(file)])[0], [client.post([str(file)])[1]]
    assert named[0]["input"] == str(file) and len(named) == 1 if status == 200 else "detail" in named
    for bad in (None, 10**400, "", " ", "\ud800", [], [[]], [1], [None, None], {}, {"other": None}, {"": {}}):
        status, (first, failed, last) = client.post([items[0], bad, items[-1]])
        assert status == 207 and failed.keys() <= {"input", "error", "warnings"}, (bad, failed)
        assert failed["input"] == "body:2" and not re.search(r"(?i)(index|row|example) 0", failed["error"])
        assert_same([first, last], [wanted[0], wanted[-1]], but)

    example = client.send("GET", "/openapi.json")[1]["paths"]["/predict"]["post"]["requestBody"]["content"]
    assert client.post(example["application/json"]["example"])[0] == 200


def image_files():
    pixels = np.random.default_rng(0).integers(256, size=(3, 12, 10), dtype=np.uint8)
    picture = Image.fromarray(pixels.transpose(1, 2, 0))
    return {
        "a.jpg": content(picture.save, "JPEG"),
        "stack.tif": content(tifffile.imwrite, pixels.astype(np.uint16) * 200, photometric="minisblack"),
        "stack.ome.tif": content(tifffile.imwrite, pixels, ome=True, photometric="minisblack"),
        "one.npy": content(np.save, pixels),
    }


def recordings():
    return {
        f"{seed}.{form}": content(
            soundfile.write, speech_models.sound(seed, seconds, rate), rate, format=form
        )
        for seed, (seconds, rate, form) in enumerate(
            [(0.5, 16000, "wav"), (2.6, 8000, "flac"), (0.9, 16000, "wav")]
        )
    }


def audio_classifier(folder):
    torch.manual_seed(0)
    net = transformers.Wav2Vec2ForSequenceClassification(transformers.Wav2Vec2Config(**speech_models.ENCODER))
    return uq.convert(net.eval(), "source", preprocessing=transformers.Wav2Vec2FeatureExtractor())


def masks_model(folder=None):
    model = uq.convert(
        filled(segmenter()), "source", task="segmentation", preprocessing={"input_size": 4, "crop_pct": 0.5}
    )
    return uq.calibrate(model, JOBS["segmentation"].data())


FILE_KINDS = {
    "images": ("pictures", image_files),
    "masks": (masks_model, image_files),
    "boxes": (
        lambda _: uq.calibrate(toy_model(), scenes(60, 0)),
        lambda: {f"{at}.png": content(image.save, "PNG") for at, (image, _) in enumerate(scenes(3, 1))},
    ),
    "arrays": (
        lambda _: uq.convert(filled(mlp()), "source", task="multilabel", example_input=torch.zeros(2, 6)),
        lambda: {"one.npy": content(np.save, random(6)), "many.npz": content(np.savez, x=random(3, 6))},
    ),
    "sounds": (audio_classifier, recordings),
    "speech": (
        lambda folder: uq.convert(load_source(str(speech_models.save_whisper(folder))).net, "source"),
        recordings,
    ),
}


@pytest.mark.parametrize("kind", FILE_KINDS)
def test_files_get_the_rows_of_predict_alone_and_together(
    kind, serve, printed, tmp_path, monkeypatch, request
):
    make, files = FILE_KINDS[kind][0], FILE_KINDS[kind][1]()
    model = request.getfixturevalue(make)[0] if isinstance(make, str) else make(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    for name, own in files.items():
        Path(name).write_bytes(own)
    client, wanted = serve(model), [row for name in files for row in printed(model, name)]
    alone = [row for own in files.values() for row in client.post(own)[1]]
    assert_same(alone, wanted, ("input", "warnings"))

    name, own = next(iter(files.items()))
    path = str(tmp_path / name)
    bad = [
        ("cut", own[:40]),
        ("empty", b""),
        ("path", path.encode()),
        ("json", json.dumps([path]).encode()),
        (path, b"?"),
    ]
    status, rows = client.form([*bad, *files.items()])
    assert status == 207 and all(row["error"] and "upload" not in row["error"] for row in rows[: len(bad)])
    assert_same(rows[len(bad) :], wanted)
    assert client.form([("", path.encode())])[0] == client.post(path.encode())[0] == 422


def test_an_array_file_suits_a_table_and_a_flat_list_is_one_row(serve, table):
    client, x = serve(table), random(3, 6)
    wanted = table.predict(x).to_records()
    assert_same(client.post(content(np.save, x))[1], wanted, ["input"])
    assert_same(client.post(x[0].tolist())[1], wanted[:1], ["input"])
    x[1, 2] = np.nan
    assert ["error" in row for row in client.post(content(np.save, x))[1]] == [False, True, False]


def test_probabilities_are_not_let_in_as_logits_row_by_row(serve):
    logits = torch.from_numpy(random(60, 3))
    client = serve(uq.calibrate(uq.from_outputs("logits"), (logits, logits.argmax(1))))
    status, reply = client.post([*logits[:10].softmax(1).tolist(), None])
    assert status == 422 and "as probabilities do" in reply["detail"]


def test_maps_are_those_that_predict_writes(serve, printed, tmp_path, pictures):
    model, file = masks_model(), pictures[1][0]
    (wanted,), (_, (row,)) = (
        printed(model, file, "--maps", tmp_path),
        serve(model).post(file.read_bytes(), "?maps=true"),
    )
    with np.load(io.BytesIO(base64.b64decode(row["maps"]))) as found, np.load(wanted["maps"]) as written:
        assert found.files == written.files and "ood_map" in found
        assert all(np.allclose(found[name], written[name]) for name in found)
    assert serve(pictures[0]).post(file.read_bytes(), "?maps=true")[0] == 422


def test_records_of_a_prediction(sentiment, pictures):
    model, (file, *_) = pictures
    x = model.preprocess(file)[None].repeat(2, 1, 1, 1)
    x[1] = torch.nan
    p = model.predict(x)
    good, bad = json.loads(json.dumps(p.to_records(), allow_nan=False))
    assert (good["class"], good["confidence"]) == ("abcd"[p.label[0]], p.confidence[0].item())
    assert bad["is_ood"] and bad["ood_score"] is None
    assert pickle.loads(pickle.dumps(p)).to_records() == [good, bad] and "context" not in repr(p)
    with pytest.raises(uq.UQError, match="does not know its model"):
        uq.Prediction().to_records()
    batch = sentiment.preprocess(TEXTS)
    assert type(batch) is dict and TEXTS[0].encode() not in pickle.dumps(batch)
    with pytest.warns(uq.UQWarning, match="no input, truncated or entities"):
        assert "input" not in sentiment.predict({name: t[:1] for name, t in batch.items()}).to_records()[0]


def test_bad_bodies_get_a_cause_and_a_remedy(serve, sentiment):
    client = serve(sentiment, max_inputs=3)
    for body in (
        b" ",
        b"[",
        b"\xff\xfe\xfd",
        b"[" * 100_000,
        b"1" * 5000,
        b"[]",
        b"null",
        b'"a.txt"',
        b'{"text": "a"}',
    ):
        status, reply = client.post(body)
        assert status == 422 and re.search(r"JSON.*\. Send a JSON list", reply["detail"]), body
    assert client.post(TEXTS[:3])[0] == 200
    for status, reply in (client.post(TEXTS[:4]), client.form([("a", json.dumps(TEXTS[:2]).encode())] * 2)):
        assert status == 422 and "--max-inputs" in reply["detail"]
    status, reply = client.post(["", dict.fromkeys(map(str, range(999)), "a")])
    assert status == 422 and "is empty" in reply["detail"] and "999 keys" in reply["rows"][1]["error"]
    for kind in ("multipart/form-data", "multipart/form-data; boundary=cut"):
        assert client.send("POST", "/predict", b"no form", {"Content-Type": kind})[0] == 422
    assert client.form([])[0] == 422 and client.post(["\ufeffgood"])[0] == 200


def test_an_empty_body_is_told_what_to_send(serve, pictures):
    status, reply = serve(pictures[0]).post(b"")
    assert status == 422 and "is empty. Send an image" in reply["detail"]


def test_no_other_text_stands_in_for_a_missing_one(serve, sentiment):
    rows = serve(sentiment).post(
        [{"id": 1, "Text": "good"}, {"id": 2, "author": "Anna Smith"}, ["good", "bad"]]
    )[1]
    assert (
        rows[0]["input"] == "good" and "no column 'text'" in rows[1]["error"] and "pair" in rows[2]["error"]
    )


def test_a_readers_note_goes_to_its_own_row(serve, caplog):
    caplog.set_level("INFO", "uqconvert")
    pair = {"premise": TEXTS[0], "hypothesis": TEXTS[1]}
    plain, noted = serve(text_model(text_models.network())).post(["good", pair])[1]
    assert (
        "warnings" not in plain
        and "sentence pair" in noted["warnings"][0]
        and "sentence pair" not in caplog.text
    )


def test_a_readers_warning_goes_to_its_own_row(serve, sentiment, pictures):
    short, long = serve(sentiment).post(["good", "good " * 60])[1]
    assert "warnings" not in short and long["truncated"] and "index 1" in long["warnings"][0]
    pages, client = content(tifffile.imwrite, np.zeros((5, 8, 8), np.uint8)), serve(pictures[0])
    assert all("Only the first is read" in client.post(pages)[1][0]["warnings"][0] for _ in range(2))


def test_uploads_have_limits_of_size_and_time(serve, pictures):
    client = serve(pictures[0], max_megabytes=0.005, max_upload_seconds=0.5)
    for status, reply in (
        client.post(b"x" * 5001),
        client.post(iter([b"x" * 2000] * 3)),
        client.form([("a", b"x" * 5001)]),
    ):
        assert status == 413 and "--max-megabytes" in reply["detail"]
    for length, wanted in ((10**12, 413), (100, 408)):
        assert client.send("POST", "/predict", None, {"Content-Length": str(length)})[0] == wanted
    assert client.post(iter([pictures[1][0].read_bytes()]))[0] == 200 and client.health()["queued"] == 0


def test_a_text_past_the_requests_tokens_fails_alone(serve):
    status, rows = serve(text_model(text_models.tagger()), max_tokens=100).post(
        ["in " * 60, "in " * 61, "Anna met"]
    )
    assert status == 207 and ["error" in row for row in rows] == [False, True, False]
    assert "Row 1 has 63 tokens" in rows[1]["error"] and "--max-tokens" in rows[1]["error"]


def test_small_files_that_unpack_to_much_are_refused_unread(serve, pictures, monkeypatch):
    client, side = serve(pictures[0], max_unpacked_megabytes=1), 1100
    zeros, zipped = np.zeros((side, side), np.uint8), {"compression": "zlib"}
    bombs = [
        content(Image.fromarray(zeros).save, "PNG"),
        content(Image.fromarray(zeros).save, "GIF"),
        content(Image.new("L", (5000, 1)).save, "PNG"),
        content(tifffile.imwrite, zeros, **zipped),
        content(tifffile.imwrite, zeros.reshape(100, 110, 110), **zipped),
        content(tifffile.imwrite, zeros[:8, :8], tile=(2048, 2048), **zipped),
        content(np.savez_compressed, zeros),
    ]
    for bomb in bombs:
        status, reply = client.post(bomb)
        assert len(bomb) < 30_000 and status == 422 and "--max-unpacked-megabytes" in reply["detail"]
    half = ("half", content(Image.new("L", (400, 400)).save, "PNG"))
    assert ["error" in row for row in client.form([half, half, ("a", pictures[1][0].read_bytes())])[1]] == [
        False,
        True,
        False,
    ]
    # A strip that holds far more than its header says.
    strip = content(
        tifffile.imwrite, iter([zlib.compress(zeros.tobytes())]), shape=(8, 8), dtype="uint8", **zipped
    )
    assert client.post(strip)[0] == 422
    silence = content(soundfile.write, np.zeros((40_000, 8), np.int16), 16000, format="flac")
    status, reply = serve(audio_classifier(None), max_unpacked_megabytes=1).post(silence)
    assert status == 422 and "--max-unpacked-megabytes" in reply["detail"]


def ome_tiff(file_name, own_id, root_id):
    planes = "".join(
        f'<TiffData FirstC="{at}" IFD="{at}" PlaneCount="1"><UUID FileName="{file_name}">{own_id}</UUID></TiffData>'
        for at in range(3)
    )
    description = (
        f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" {root_id}><Image ID="Image:0">'
        f'<Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="8" SizeY="8" SizeC="3" SizeZ="1" SizeT="1">{planes}</Pixels></Image></OME>'
    )
    pixels = np.arange(192, dtype=np.uint8).reshape(3, 8, 8)
    return content(tifffile.imwrite, pixels, description=description, metadata=None, photometric="minisblack")


def test_a_tiff_cannot_name_a_file_on_the_server(serve, pictures, printed, tmp_path):
    model, client = pictures[0], serve(pictures[0])
    tifffile.imwrite(
        private := tmp_path / "private.tif", np.full((3, 8, 8), 7, np.uint8), photometric="minisblack"
    )
    pointer = ome_tiff(private, "urn:other", 'UUID="urn:own"')
    (tmp_path / "pointer.tif").write_bytes(pointer)
    with tifffile.TiffFile(tmp_path / "pointer.tif") as tiff:
        assert tiff.series[0][0].parent.filename == private.name
    status, reply = client.post(pointer)
    assert status == 422 and "planes in other files" in reply["detail"]
    # Without an id of its own, it is taken to mean itself.
    (tmp_path / "own.tif").write_bytes(ome_tiff("own.tif", "urn:own", ""))
    for name in ("own.tif", private):
        assert_same(
            client.post(ome_tiff(name, "urn:own", ""))[1], printed(model, tmp_path / "own.tif"), ["input"]
        )


class Gate:
    """Holds the model until it is opened, and notes the size of each batch."""

    def __init__(self, monkeypatch):
        self.opened, self.sizes = threading.Event(), []

        def answer(answerer, jobs, original=Answerer._answer):
            assert self.opened.wait(60)
            self.sizes.append(len(jobs))
            original(answerer, jobs)

        monkeypatch.setattr(Answerer, "_answer", answer)


def test_waiting_requests_share_a_batch_fill_the_queue_and_are_answered_on_stopping(
    serve, pictures, monkeypatch
):
    (model, files), gate = pictures, Gate(monkeypatch)
    client, files = serve(model, max_queue=8), files[:8]
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda file: client.post(file.read_bytes()), files)
        client.wait_for(queued=8)
        assert client.post(files[0].read_bytes())[0] == 503
        client.server.should_exit = True
        time.sleep(0.25)
        gate.opened.set()
        for file, (status, rows) in zip(files, replies, strict=True):
            assert status == 200
            assert_same(rows, model.predict(model.preprocess(file)[None]).to_records(), ["input"])
    client.thread.join(30)
    assert sum(gate.sizes) == 8 and len(gate.sizes) <= 3 and not client.thread.is_alive()


def test_the_requests_of_clients_that_left_are_not_run(serve, pictures, monkeypatch):
    (model, (file, *_)), gate, started = pictures, Gate(monkeypatch), threading.Event()
    monkeypatch.setattr(
        gate.opened, "wait", lambda seconds, wait=gate.opened.wait: started.set() or wait(seconds)
    )
    client = serve(model, max_queue=2)
    with ThreadPoolExecutor(1) as pool:
        patient = pool.submit(client.post, file.read_bytes())
        assert started.wait(30)
        for _ in range(3):
            with client.connection() as connection:
                connection.request("POST", "/predict", file.read_bytes())
                client.wait_for(queued=2)
            client.wait_for(queued=1)
        gate.opened.set()
        assert patient.result()[0] == 200
    assert client.post(file.read_bytes())[0] == 200
    assert gate.sizes == [1, 1] and client.health()["answered"] == 2


class Touchy(torch.nn.Linear):
    def forward(self, x):
        if (x == 13).any():
            raise RuntimeError("unlucky")
        return super().forward(x)


def test_an_input_that_the_network_fails_on_fails_alone_and_nothing_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    x = random(60, 6)
    model = uq.convert(Touchy(6, 3), "source", example_input=torch.zeros(2, 6))
    uq.calibrate(model, (x, x[:, :3].argmax(1)))
    x[4, 0], reader = 13, Reader(model, Limits())
    batcher = Batcher(reader, answerer := Answerer(model, reader.preprocessing, 100))
    results = [batcher.submit([Upload("a", content(np.save, row))]) for row in x[:7]]
    batcher.start()
    jobs = [each.result(60)[0] for each in results]
    assert "unlucky" in jobs.pop(4).row()["error"] and answerer.recent.report()["examples"] == 6
    assert_same([job.record for job in jobs], model.predict(np.delete(x[:7], 4, 0)).to_records())
    held = [weakref.ref(job.input.example) for job in jobs]
    del results, jobs
    for _ in range(100):
        if all(each() is None for each in held):
            break
        time.sleep(0.01)
    assert all(each() is None for each in held) and not list(tmp_path.iterdir())
    batcher.stop()


def test_a_fault_of_the_model_is_the_servers(serve, table, monkeypatch):
    client = serve(table)
    with monkeypatch.context() as broken:
        broken.setattr("uqconvert.serving.answering.records_in", lambda *_: 1 / 0)
        status, reply = client.post(ROWS)
    assert status == 500 and "division by zero" in reply["detail"] and client.post(ROWS)[0] == 200


def test_runs_are_the_cheapest_of_all_ways_to_cut():
    def cost(runs):
        return sum(10 + len(lengths[run]) * max(lengths[run]) for run in runs)

    for seed in range(20):
        lengths = sorted(np.random.default_rng(seed).integers(1, 40, 7).tolist())
        cuts = ([0, *(at + 1 for at in range(6) if chosen[at]), 7] for chosen in product((0, 1), repeat=6))
        ways = [[slice(*ends) for ends in pairwise(each)] for each in cuts if max(np.diff(each)) <= 3]
        assert (found := cheapest_runs(lengths, 3, 10)) in ways and cost(found) == min(map(cost, ways))


@pytest.mark.parametrize("name", ["sentiment", "table"])
def test_drift_is_that_of_the_latest_inputs(name, serve, request):
    model = request.getfixturevalue(name)
    usual, strange = (
        [text for text, _ in text_models.reviews(60, seed=9)],
        [f"anna {'york ' * at}" for at in range(30)] * 2,
    )
    if name == "table":
        usual, strange = random(60, 6, seed=3).tolist(), (5 + random(60, 6)).tolist()
    client = serve(model, drift_window=60)
    assert client.health()["drift"] is None
    for items, drifted in ((usual, False), (strange, True), (usual, False)):
        for at in range(0, 60, 20):
            assert client.post([*items[at : at + 20], None])[0] == 207
        found, wanted = (
            client.health()["drift"],
            uq.drift(model, items if name != "table" else np.array(items)),
        )
        assert found["drifted"] is drifted and found["examples"] == 60
        assert_same(found, {key: wanted[key] for key in found})
    assert [client.health()[key] for key in ("status", "answered", "failed")] == ["ok", 180, 9]


def test_the_page_loads_only_from_the_server(serve, pictures):
    client = serve(pictures[0])
    links = re.findall(r"""(?:src=|href=|url: )["']([^"']*)""", client.send("GET", "/docs")[1].decode())
    assert len(links) == 4 and all(
        re.match(r"/\w", link) and client.send("GET", link)[0] == 200 for link in links
    )
    with client.connection() as connection:
        connection.request("GET", "/")
        assert connection.getresponse().getheader("location") == "docs"
    assert list(client.send("GET", "/openapi.json")[1]["paths"]) == ["/predict", "/health"]


def test_the_docs_command_listens_on_loopback_and_stops_on_an_interrupt(
    sentiment, tmp_path, monkeypatch, capsys
):
    command, request = map(shlex.split, blocks("docs/serving.md", "sh")[0].splitlines()[1:])
    monkeypatch.chdir(tmp_path)
    uq.save(sentiment, command[2])
    addresses, pool, replies = [], ThreadPoolExecutor(1), []

    def ask(client):
        try:
            return client.post(request[request.index("-d") + 1])
        finally:
            signal.raise_signal(signal.SIGINT)

    def url_of(listener, original=running.url_of):
        addresses.append(listener.getsockname())
        replies.append(pool.submit(ask, Client(addresses[0][1])))
        return original(listener)

    monkeypatch.setattr(running, "url_of", url_of)
    with pool:
        status, out, errors = run(capsys, *command[1:], "--port", 0)
    ((host, port),), (code, rows) = addresses, replies[0].result()
    assert (
        not status and host == "127.0.0.1" and f"http://127.0.0.1:{port}" in out and "Warning" not in errors
    )
    assert code == 200 and {"input", "accepted", "class", "confidence"} <= rows[0].keys()


def test_what_cannot_be_served_is_refused_at_the_start(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, cause in (
            (["--port", taken.getsockname()[1]], "Cannot listen"),
            (["--port", 70000], "Cannot listen"),
            (["--max-queue", 0], "out of range"),
        ):
            status, _, errors = run(capsys, "serve", "model.safetensors", *words)
            assert status == 2 and cause in errors
    ids = torch.zeros(2, 5, dtype=torch.long)
    for model, cause in (
        (uq.from_outputs("logits"), "seen no data"),
        (
            uq.convert(JOBS["tokens"].net(), "source", task="tokens", example_input=ids),
            "no saved preprocessing",
        ),
    ):
        with pytest.raises(uq.UQError, match=cause):
            running.server_for(model, Limits())
