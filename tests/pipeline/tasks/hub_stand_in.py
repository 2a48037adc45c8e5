"""As much of the Hugging Face hub as an upload uses, on loopback. Weights arrive by Git LFS, and the rest inline."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN, READ_TOKEN = "hf_standInWrites", "hf_standInReads"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.answer(self.path.partition("?")[0], body)
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = serve

    def answer(self, path, body):
        hub, token = self.server, self.headers.get("Authorization", "").removeprefix("Bearer ")
        if path.startswith("/blobs/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if token not in (TOKEN, READ_TOKEN):
            return 401, {"error": f"Unknown token {token}"}
        if token != TOKEN and (self.command != "GET" or path.endswith("/write")):
            return 403, {"error": "This token may only read"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            hub.repos[name] = Repo(asked.get("private", asked.get("visibility") == "private"))
            return 200, {"url": f"{hub.url}/{name}"}
        if path.endswith("/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/blobs/new"}}}
            return 200, {"transfer": "basic", "objects": [blob | upload for blob in json.loads(body)["objects"]]}
        name, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?([^/]*).*", path).groups()
        if not (repo := hub.repos.get(name)):
            return 404, {"error": "Repository not found"}
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return 200, {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}
        if action == "commit":
            return self.commit(name, repo, body)
        return 200, {"id": name, "private": repo.private, "siblings": [{"rfilename": path} for path in repo.files]}

    def commit(self, name, repo, body):
        if self.server.refuses_commits:
            return 400, {"error": "Out of storage"}
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del repo.files[value["path"]]
            elif kind == "lfsFile":
                repo.files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
        repo.commits += 1
        return 200, {"commitUrl": f"{self.server.url}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.url, hub.repos, hub.blobs, hub.refuses_commits = f"http://127.0.0.1:{hub.server_port}", {}, {}, False
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
