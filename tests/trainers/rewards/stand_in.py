"""A judge's server on loopback, with the two routes of OpenAI's API that preftune uses."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "wise"


def mark(text):
    return sum(map(ord, text)) % 11


def by_marks(case):
    if "reply" in case:
        return f"It has merits.\n\nScore: {mark(case['reply'])}"
    a, b = mark(case["A"]), mark(case["B"])
    return f"Both have merits.\nWinner: {'tie' if a == b else 'AB'[b > a]}"


class StandIn(ThreadingHTTPServer):
    """`answer` turns a case into the judge's words, or into (status, body). With a `key`, it takes no other."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer, self.key, self.requests = by_marks, None, []

    @property
    def cases(self):
        return list(map(_case, self.requests))

    def settings(self, rubric="Be kind."):
        return "reward=judge", f"reward.url={self.url}", f"reward.model={MODEL}", f"reward.rubric='{rubric}'"


def _case(request):
    return json.loads(request["messages"][-1]["content"].splitlines()[-1])


def error(status, message):
    return status, {"error": {"message": message}}


def completion(words, finish_reason="stop"):
    choice = {"index": 0, "message": {"role": "assistant", "content": words}, "finish_reason": finish_reason}
    return 200, {"id": "1", "object": "chat.completion", "created": 0, "model": MODEL, "choices": [choice]}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(*self.refusal("/v1/models") or (200, {"object": "list", "data": [{"id": MODEL}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if refusal := self.refusal("/v1/chat/completions"):
            return self.send(*refusal)
        if request["model"] != MODEL:
            return self.send(*error(404, f"The model {request['model']} does not exist."))
        self.server.requests.append(request)
        answer = self.server.answer(_case(request))
        self.send(*(answer if isinstance(answer, tuple) else completion(answer)))

    def refusal(self, route):
        if self.path != route:
            return error(404, "Not Found")
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return error(401, f"Incorrect key: {self.headers['Authorization']}")

    def send(self, status, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (("Content-Type", "application/json"), ("Content-Length", len(data)), ("retry-after-ms", 1)):
            self.send_header(name, str(value))
        with suppress(ConnectionError):  # the client has stopped waiting
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
