"""A local mock of the Hugging Face Hub, with enough of its API to stream one dataset."""

import hashlib
import io
import json
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlparse

import pyarrow
import pyarrow.parquet

NAME, COMMIT = "roneneldan/TinyStories", "a" * 40


def parquet(texts, row_group_size=200):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), file, row_group_size=row_group_size)
    return file.getvalue()


class Replies(BaseHTTPRequestHandler):
    def send_json(self, value):
        self.send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def send(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body),
            "X-Repo-Commit": COMMIT,
            **dict(headers),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub(files, faults=lambda request: None):
    """Yield the server's URL, and a count of the bytes that it has sent of each file.

    Files under slow/ arrive at 1 MB a second, and files under stalled/ stop after their first MB.
    `faults` maps a request, such as "GET /path", to an error status, seconds of delay, or None.
    """
    fetched, closing = Counter(), threading.Event()
    directories = {
        str(directory) for name in files for directory in PurePosixPath(name).parents
    } - {"."}

    def entry(path):
        kind, content = ("file", files[path]) if path in files else ("directory", b"")
        return {
            "type": kind,
            "path": path,
            "size": len(content),
            "oid": hashlib.sha1(content).hexdigest(),
        }

    class Handler(Replies):
        def fails(self):
            fault = faults(f"{self.command} {self.path}")
            if isinstance(fault, int):
                headers = {"Retry-After": 41} if fault == 429 else {}
                self.send(fault, b"", headers | {"X-Error-Message": "The Hub is busy"})
                return True
            closing.wait(fault or 0)
            return False

        def do_GET(self):
            if self.fails():
                return None
            url = urlparse(self.path)
            path = unquote(url.path)
            if match := re.fullmatch(f"/datasets/{NAME}/resolve/[^/]+/(.+)", path):
                return self.send_file(match[1])
            if match := re.fullmatch(f"/api/datasets/{NAME}/tree/[^/]+/?(.*)", path):
                deep = "recursive=true" in url.query.lower()
                inside = re.escape(match[1] + "/" * bool(match[1])) + (".+" if deep else "[^/]+")
                listed = [name for name in (*directories, *files) if re.fullmatch(inside, name)]
                if listed:
                    return self.send_json([entry(name) for name in listed])
            elif re.fullmatch(f"/api/datasets/{NAME}(/revision/.+)?", path):
                siblings = [{"rfilename": name} for name in files]
                return self.send_json({"id": NAME, "sha": COMMIT, "siblings": siblings})
            return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET

        def do_POST(self):
            request = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            if not self.fails():
                self.send_json(
                    [entry(path) for path in request["paths"] if path in (*files, *directories)]
                )

        def send_file(self, name):
            if name not in files:
                return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                status, body = 206, files[name][int(span[1]) : int(span[2]) + 1]
            else:
                status, body = 200, files[name]
            self.send(status, b"", {"ETag": entry(name)["oid"], "Content-Length": len(body)})
            if self.command == "GET":
                with suppress(ConnectionError):
                    self.send_slowly(name, body)

        def send_slowly(self, name, body, piece=1 << 15):
            for start in range(0, len(body), piece):
                if name.startswith("stalled/") and fetched[name] >= 1 << 20:
                    return closing.wait()
                fetched[name] += len(body[start : start + piece])
                self.wfile.write(body[start : start + piece])
                if name.startswith("slow/"):
                    time.sleep(piece / (1 << 20))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            closing.set()
            server.shutdown()
