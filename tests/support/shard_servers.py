"""Servers on loopback: a proxy that drops connections, and stand-ins for GCS and the Hub."""

import contextlib
import json
import os
import re
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

HOST = "127.0.0.1"


@contextlib.contextmanager
def _running(server):
    server.daemon_threads, server.port = True, server.server_address[1]
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


def dropping_proxy(port, every):
    """Forwards to a port, and cuts a connection each time that it has passed `every` bytes back."""

    def forward(client, upstream):
        with contextlib.suppress(OSError):
            while chunk := client.recv(2**16):
                upstream.sendall(chunk)
            upstream.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), socket.create_connection((HOST, port)) as upstream:
                threading.Thread(target=forward, args=(self.request, upstream), daemon=True).start()
                while chunk := upstream.recv(2**16):
                    server.passed += len(chunk)
                    if server.passed > every:
                        server.passed, server.dropped = 0, server.dropped + 1
                        self.request.sendall(chunk[: len(chunk) // 2])
                        break
                    self.request.sendall(chunk)
                self.request.shutdown(socket.SHUT_RDWR)

    server = socketserver.ThreadingTCPServer((HOST, 0), Handler)
    server.passed = server.dropped = 0
    return _running(server)


def store(folder):
    """Serves a folder as `gs://bucket` and as `hf://datasets/owner/repo`.

    It gives only the answers that listing and reading need. A range comes back short the first
    time, and always if the file's name has `cursed` in it.
    """
    asked = set()

    def inside(path):
        return sorted((folder / path).iterdir()) if (folder / path).is_dir() else []

    def entry(path):
        name, size = str(path.relative_to(folder)), path.stat().st_size
        kind = "directory" if path.is_dir() else "file"
        return {"type": kind, "path": name, "name": name, "size": size, "oid": "0"}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            path, query = unquote(url.path), parse_qs(url.query)
            if file := re.fullmatch(
                r"(/download/storage/v1/b/bucket/o|.*/resolve/[^/]+)/(.*)", path
            ):
                return self.send_range(folder / file[2])
            if tree := re.fullmatch(r"/api/datasets/owner/repo/tree/[^/]+/?(.*)", path):
                return self.send_json([entry(each) for each in inside(tree[1])])
            if re.fullmatch(r"/api/datasets/owner/repo(/revision/[^/]+)?", path):
                return self.send_json({"id": "owner/repo"})
            if re.fullmatch(r"/storage/v1/b/bucket/o/?", path):
                found = [entry(each) for each in inside(query.get("prefix", [""])[0])]
                items = [each for each in found if each["type"] == "file"]
                prefixes = [f"{each['name']}/" for each in found if each not in items]
                return self.send_json({"items": items, "prefixes": prefixes})
            if (one := folder / path.removeprefix("/storage/v1/b/bucket/o/").lstrip("/")).is_file():
                return self.send_json(entry(one))
            return self.send(404, b"{}")

        def send_range(self, path):
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            content = path.read_bytes()[first : last + 1]
            is_short = "cursed" in path.name or (path, first) not in asked
            asked.add((path, first))
            self.send(206, content[:-1] if is_short else content)

        def send_json(self, value):
            self.send(200, json.dumps(value).encode())

        def send(self, status, content):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    return _running(ThreadingHTTPServer((HOST, 0), Handler))


def environment(port, home):
    """Variables that keep gcsfs and the Hub's client on that port, and from any credentials.

    The clients read them on import, so they need a process that starts from nothing.
    """
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    return kept | {
        "HOME": str(home),
        "STORAGE_EMULATOR_HOST": f"http://{HOST}:{port}",
        "FSSPEC_GS_TOKEN": "anon",
        "FSSPEC_CONFIG_DIR": os.devnull,
        "NO_GCE_CHECK": "true",
        "GCSFS_NO_TELEMETRY": "1",  # It would ask a metadata address where it runs.
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It would ask Google for the bucket's type.
        "HF_ENDPOINT": f"http://{HOST}:{port}",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        "HF_HUB_DISABLE_XET": "1",
    }
