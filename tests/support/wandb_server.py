"""A stand-in for W&B's server on loopback, with what the real client needs to log in and sync."""

import base64
import contextlib
import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789abcdef" * 2 + "deadbeef"


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(lambda: defaultdict(list))
        """The lines of each run's files. A chunk replaces what lies at its offset."""

    def history(self, name):
        return [json.loads(line) for line in self.runs[name]["wandb-history.jsonl"]]

    def answer(self, operation, variables):
        name, project = variables.get("name"), {"name": "twinstep", "entity": {"name": "ada"}}
        if operation == "Viewer":
            return {"viewer": {"id": "1", "entity": "ada", "username": "ada"}}
        if operation == "UpsertBucket":
            self.runs[name]
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if operation == "RunResumeStatus":
            return {
                "model": project | {"bucket": self._status(name) if name in self.runs else None}
            }
        if operation == "CreateRunFiles":
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        if operation == "CreateArtifact":
            return {"createArtifact": {"artifact": {"id": "1", "state": "COMMITTED"}}}
        return {}

    def _status(self, name):
        history = self.runs[name]["wandb-history.jsonl"]
        return {
            "id": name,
            "name": name,
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "summaryMetrics": "{}",
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        sent = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        if (
            self.headers["Authorization"]
            != f"Basic {base64.b64encode(f'api:{KEY}'.encode()).decode()}"
        ):
            self.reply(401, {"errors": [{"message": "user is not logged in"}]})
        elif self.path == "/graphql":
            operation = re.search(r"(?:query|mutation)\s+(\w+)", sent["query"])[1]
            self.reply(200, {"data": self.server.answer(operation, sent.get("variables") or {})})
        else:
            for file, chunk in sent.get("files", {}).items():
                lines = self.server.runs[self.path.split("/")[-2]][file]
                lines[chunk["offset"] : chunk["offset"] + len(chunk["content"])] = chunk["content"]
            self.reply(200, {})

    def reply(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
