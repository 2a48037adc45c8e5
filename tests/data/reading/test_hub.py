"""A hub dataset that was downloaded once loads without a network."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import pytest
from huggingface_hub import HfFileSystem, constants

from conf.schema import Source
from data.errors import UserError
from tests.data.samples import BEGIN, pair, write_jsonl

OLD, NEW = "a" * 40, "b" * 40
COMMITS = {"v1": OLD, "main": NEW, OLD: OLD, NEW: NEW}
NAMES = [f"{part}/{split}.jsonl" for part in ("art", "zoo") for split in ("train", "test")]
CARD = """---
configs:
- {config_name: paint, data_files: [{split: train, path: art/train.jsonl}, {split: spare, path: art/test.jsonl}]}
- {config_name: pets, data_files: [{split: train, path: zoo/train.jsonl}, {split: test, path: zoo/test.jsonl}]}
---
"""


def content(commit, name):
    if name == "README.md":
        return Hub.card.encode()
    return json.dumps(pair(f"{commit[0]}:{name.removesuffix('.jsonl')}")).encode() if name in NAMES else None


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's interface as the library needs for the dataset me/mine."""

    card = "Pairs."

    def answer(self):
        kind, revision, name = (*unquote(urlsplit(self.path).path).partition("me/mine/")[2].split("/", 2), "", "")[:3]
        commit = COMMITS.get(revision, NEW)
        entries = [
            {"type": "file", "path": n, "oid": n, "size": len(content(commit, n))} for n in (*NAMES, "README.md")
        ]
        entries += [{"type": "directory", "path": part, "oid": part} for part in ("art", "zoo")]
        asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if kind == "resolve":
            body = content(commit, name)
        elif kind == "tree":
            is_deep = "recursive=true" in self.path.lower()
            below = [e for e in entries if e["path"].startswith(f"{name}/".lstrip("/"))]
            found = [e for e in below if is_deep or e["path"].rpartition("/")[0] == name]
            body = json.dumps(found).encode() if found else None
        elif kind == "paths-info":
            body = json.dumps([e for e in entries if f"paths={e['path']}&" in unquote(asked) + "&"]).encode()
        else:
            body = json.dumps({"id": "me/mine", "sha": commit}).encode()
        self.send_response(200 if body else 404)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body or b"").hexdigest()}
        headers |= {"Content-Length": str(len(body or b""))} | ({} if body else {"X-Error-Code": "EntryNotFound"})
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if body and self.command != "HEAD" else b"")

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def disconnect(tmp_path, monkeypatch):
    """Serves a stand-in for the hub on loopback, until this is called."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {"HF_ENDPOINT": address, "HF_DATASETS_CACHE": tmp_path / "datasets"}.items():
        monkeypatch.setattr(datasets.config, name, value)
    for name in ("USE_PARQUET_EXPORT", "HF_UPDATE_DOWNLOAD_COUNTS", "HF_HUB_OFFLINE"):  # the first two ask other hosts
        monkeypatch.setattr(datasets.config, name, False)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def go_offline():
        for module in (datasets.config, constants):
            monkeypatch.setattr(module, "HF_HUB_OFFLINE", True)
        HfFileSystem.clear_instance_cache()

    yield go_offline
    server.shutdown()
    server.server_close()
    HfFileSystem.clear_instance_cache()


@pytest.fixture
def prompts(corpora, tokenizer):
    """The training prompts, then the held-out ones."""

    def read(**settings):
        sides = corpora(Source(path="me/mine", chat=False, **settings))
        return [tokenizer.decode(ids).removeprefix(BEGIN) for side in sides for ids in side.column("prompt_ids")]

    return read


def test_a_downloaded_dataset_loads_without_a_network_as_it_did_with_one(disconnect, prompts):
    asked = [{}, {"subset": "art"}, {"subset": "zoo"}, {"revision": "v1"}, {"revision": OLD, "subset": "art"}]
    online = [prompts(**settings) for settings in asked]
    assert online[:2] == [["b:art/train", "b:zoo/train", "b:art/test", "b:zoo/test"], ["b:art/train", "b:art/test"]]
    assert len(set(map(tuple, online))) == len(asked)
    disconnect()
    assert [prompts(**settings) for settings in asked] == online


@pytest.mark.parametrize("settings", [{}, {"subset": "zoo"}, {"subset": "art", "revision": "v1"}])
def test_no_other_subset_or_revision_stands_in_for_one_that_was_not_downloaded(settings, disconnect, prompts):
    prompts(subset="art")
    disconnect()
    with pytest.raises(UserError, match=r"(?s)me/mine.*network"):
        prompts(**settings)


def test_another_programs_download_loads_too_but_not_as_another_revision(disconnect, prompts):
    datasets.load_dataset("me/mine")
    disconnect()
    assert prompts() == prompts(revision="main") == ["b:art/train", "b:zoo/train", "b:art/test", "b:zoo/test"]
    with pytest.raises(UserError, match=f"commit {NEW}, which may not be v1"):
        prompts(revision="v1")


def test_a_subset_names_a_config_or_a_folder_and_a_wrong_one_gets_the_list(disconnect, prompts, monkeypatch):
    monkeypatch.setattr(Hub, "card", CARD)
    assert prompts(subset="pets") == prompts(subset="zoo") == ["b:zoo/train", "b:zoo/test"]
    for subset in (None, "plants"):
        with pytest.raises(UserError, match=r"Its configs are: paint, pets\. .*data\.sources\.local\.subset"):
            prompts(subset=subset)
    disconnect()
    assert prompts(subset="pets") == ["b:zoo/train", "b:zoo/test"]


def test_only_the_splits_that_are_read_are_downloaded(disconnect, prompts, monkeypatch, tmp_path):
    monkeypatch.setattr(Hub, "card", CARD)
    assert prompts(subset="paint") == ["b:art/train"]
    assert [file.name for file in (tmp_path / "hub").rglob("*.jsonl")] == ["train.jsonl"]
    disconnect()
    assert prompts(subset="paint") == ["b:art/train"]
    with pytest.raises(UserError, match=r"\(spare\) was never downloaded"):
        prompts(subset="paint", eval_split="spare")


def test_the_summary_names_the_commit(disconnect, corpora):
    def commits(**settings):
        return [side.summary()["sources"]["mine"]["revision"] for side in corpora(Source(path="me/mine", **settings))]

    assert (commits(revision="v1"), commits(streaming=True)) == ([OLD, OLD], [NEW, NEW])
    disconnect()
    assert commits(revision="v1") == [OLD, OLD]


def test_a_clone_of_a_dataset_has_its_configs(load, tmp_path):
    for name in NAMES:
        write_jsonl(tmp_path / "clone" / name, [pair()] * (2 if "zoo" in name else 1))
    (tmp_path / "clone" / "README.md").write_text(CARD)
    assert len(load(Source(path=str(tmp_path / "clone"), subset="pets"))) == 2
