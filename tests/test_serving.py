"""examples/serve.py, as a real server on loopback."""

import http.client
import io
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import uvicorn
from commands import image_folders
from networks import filled, small_cnn
from PIL import Image

import uqconvert as uq
from examples import serve

pytestmark = pytest.mark.filterwarnings("ignore::uqconvert.UQWarning")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = image_folders(tmp_path_factory.mktemp("images"), count=12, side=8)
    model = uq.calibrate(uq.convert(filled(small_cnn()), "abnn", preprocessing={"input_size": 8}), folder)
    server = uvicorn.Server(uvicorn.Config(serve.app_for(model, max_bytes=5000), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        yield model, sorted(folder.rglob("*.png")), listener.getsockname()[1]
        server.should_exit = True
        thread.join()


def post(port, body):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/predict", body)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def test_concurrent_requests_get_their_own_answers(served):
    model, files, port = served
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda file: post(port, file.read_bytes()), files))
    for file, (status, (answer,)) in zip(files, replies, strict=True):
        p = model.predict(model.preprocess(file)[None])
        assert status == 200 and answer["is_ood"] == p.is_ood.item()
        assert answer["ood_score"] == pytest.approx(p.ood_score.item())


def test_bad_uploads_are_refused(served):
    port = served[2]
    assert post(port, b"x" * 5001)[0] == post(port, io.BytesIO(b"x" * 5001))[0] == 413
    assert post(port, b"no image") == (422, {"detail": "The body is not an image that can be read."})
    Image.new("L", (9, 30)).save(file := io.BytesIO(), "JPEG")
    assert post(port, file.getvalue())[0] == 200
