"""`hf-hub:` names, through the real hub client and a small hub on this machine."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import text_models
import torch
from commands import run
from huggingface_hub import constants, file_download
from safetensors.torch import save

import uqconvert as uq

MAIN, FIRST = "a" * 40, "b" * 40
FOREIGN = save({"weight": torch.ones(2)})


class Hub(BaseHTTPRequestHandler):
    """The server has `repositories`, by name and then by commit, and notes the files that are `downloaded` whole."""

    def do_GET(self):
        path = urlsplit(self.path).path
        name, kind, revision, file = re.fullmatch(
            r"(?:/api/models)?/(\w+/\w+)/(\w+)/([^/]+)/?(.*)", path
        ).groups()
        commit = {"main": MAIN, "refs/pr/1": FIRST}.get(unquote(revision), revision)
        if name not in self.server.repositories:
            return self.answer(404, X_Error_Code="RepoNotFound")
        if (files := self.server.repositories[name].get(commit)) is None:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if kind == "tree":
            listed = [
                {"type": "file", "path": each, "size": len(files[each]), "oid": commit} for each in files
            ]
            return self.answer(200, json.dumps(listed).encode())
        if (content := files.get(unquote(file))) is None:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, content[int(part[1]) : int(part[2]) + 1])
        self.server.downloaded += [file] * (self.command == "GET")
        self.answer(200, content, ETag=hashlib.sha256(content).hexdigest(), X_Repo_Commit=commit)

    do_HEAD = do_GET

    def answer(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    text_models.folder(folder / "plain", text_models.network(num_hidden_layers=1))
    plain = {path.name: path.read_bytes() for path in (folder / "plain").iterdir()}
    files, net = {}, text_models.network(num_hidden_layers=1)
    for method in ("source", "mc-dropout"):
        uq.save(uq.convert(net, method, tokenizer=text_models.tokenizer()), folder / "m.safetensors")
        files[method] = (folder / "m.safetensors").read_bytes()
    others = {"other.safetensors": FOREIGN, "modeling.py": b"raise SystemExit", "weights.pt": b"a pickle"}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as found:
        found.repositories = {
            "owner/one": {
                MAIN: {"model.safetensors": files["source"], **others},
                FIRST: {"old.safetensors": files["mc-dropout"]},
            },
            "owner/two": {
                MAIN: {"a.safetensors": files["source"], "more/b.safetensors": files["mc-dropout"]}
            },
            "owner/plain": {MAIN: plain},
            "owner/both": {MAIN: {**plain, "ours.safetensors": files["mc-dropout"]}},
            "owner/cut": {MAIN: {"model.safetensors": files["source"][:-9]}},
        }
        threading.Thread(target=found.serve_forever, args=[0.01], daemon=True).start()
        yield found
        found.shutdown()


@pytest.fixture(autouse=True)
def hub(server, tmp_path, monkeypatch):
    address, server.downloaded = f"http://127.0.0.1:{server.server_port}", []
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
        # Older clients have their own copies.
        monkeypatch.setattr(file_download, name, value, raising=False)
    assert file_download.hf_hub_url("owner/one", "file").startswith(address)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
    text_models.set_offline(monkeypatch, False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    text_models.write_csv(tmp_path / "val.csv", text_models.reviews(60))


@pytest.mark.parametrize(
    ("name", "file", "method"),
    [
        ("hf-hub:owner/one", "model.safetensors", "source"),
        ("hf-hub:owner/one@refs/pr/1", "old.safetensors", "mc-dropout"),
        (Path(f"hf_hub:owner/one@{FIRST}"), "old.safetensors", "mc-dropout"),
        ("hf-hub:owner/two/more/b.safetensors@main", "more/b.safetensors", "mc-dropout"),
        ("hf-hub:owner/both", "ours.safetensors", "mc-dropout"),
    ],
)
def test_only_the_converted_file_is_fetched_and_it_then_loads_offline(
    name, file, method, server, monkeypatch
):
    assert uq.load(name).title == method
    text_models.set_offline(monkeypatch, True)
    assert uq.load(name).title == method
    assert server.downloaded == [file]


def test_offline_each_revision_is_its_own(monkeypatch):
    names = ("hf-hub:owner/one", "hf-hub:owner/one@refs/pr/1")
    online = [uq.load(name).title for name in names]
    text_models.set_offline(monkeypatch, True)
    assert [uq.load(name).title for name in names] == online == ["source", "mc-dropout"]
    for name in ("owner/one@v3", "owner/two", "owner/two/a.safetensors"):
        with pytest.raises(uq.UQError, match="not in the cache"):
            uq.load(f"hf-hub:{name}")


@pytest.mark.parametrize(
    ("name", "cause", "fetched"),
    [
        ("owner/two", "a.safetensors, more/b.safetensors. Name one, as in hf-hub:owner/two/a.safetensors", 0),
        ("owner/plain", "holds no converted model", 0),
        ("owner/absent", "no such repository", 0),
        ("owner/one@v3", "no such revision", 0),
        ("owner/one/absent.safetensors", "no such file", 0),
        ("owner/one/weights.pt", "names no converted model", 0),
        ("owner/one/other.safetensors", "not written by uqconvert", 1),
        ("owner/cut", "truncated", 1),
    ],
)
def test_what_is_not_one_converted_model_is_refused(name, cause, fetched, server):
    with pytest.raises(uq.UQError, match=cause):
        uq.load(f"hf-hub:{name}")
    assert len(server.downloaded) == fetched


def test_the_commands_take_the_name_and_leave_the_cache_as_it_is(tmp_path, capsys):
    def succeeds(*arguments):
        status, out, errors = run(capsys, *arguments)
        assert status == 0, errors
        return out

    name, val = "hf-hub:owner/one", tmp_path / "val.csv"
    assert len(succeeds("predict", name, val, "--json").splitlines()) == 60
    cached = {path: path.read_bytes() for path in (tmp_path / "cache").rglob("*.safetensors")}
    Path("test.json").write_text(succeeds("evaluate", name, "--data", val, "--json"))
    assert "\n# one\n" in succeeds("card", name, "--results", "test.json")
    assert "converted with source" in succeeds("inspect", name)
    assert succeeds("rank", name, val, "--by", "uncertain")
    assert "Saved one.source.safetensors" in succeeds("calibrate", name, "--val", val)
    assert "Saved one.ensemble.safetensors" in succeeds(
        "ensemble", name, f"{name}@refs/pr/1", "--finetune", 0
    )
    assert "already converted" in run(capsys, "compare", name, "--data", val, "--val", val)[2]
    assert uq.load("one.source.safetensors").policy.decides and not uq.load(name).policy.decides
    assert run(capsys, "calibrate", name, "--val", val, "-o", *cached)[0] == 2
    assert cached == {path: path.read_bytes() for path in cached}


def test_where_a_network_will_do_a_config_means_the_plain_one(capsys):
    for name in ("plain", "both"):
        assert f"from hf-hub:owner/{name}" in run(capsys, "inspect", f"hf-hub:owner/{name}")[1]
    assert "converted with mc-dropout" in run(capsys, "inspect", "hf-hub:owner/both/ours.safetensors")[1]
    assert "no such repository" in run(capsys, "inspect", "hf-hub:owner/absent")[2]
