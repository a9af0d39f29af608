"""A fake Hugging Face Hub on loopback, with the routes for uploading and downloading a repo."""

import base64
import hashlib
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlparse

from tests.lm.stand_in_hub import COMMIT, Replies

REPOSITORY = r"/api/(?:model|space|dataset)s/([^/]+/[^/]+)"


class ErrorResponse(NamedTuple):
    """The reply to each POST whose path contains `route`."""

    route: str
    status: int
    body: dict


class AccountHandler(Replies):
    def do_POST(self):
        hub, path = self.server, urlparse(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if hub.error_response and hub.error_response.route in path:
            headers = {"Content-Type": "application/json", "X-Request-Id": "Root=1-abc"}
            return self.send(
                hub.error_response.status, json.dumps(hub.error_response.body).encode(), headers
            )
        if path == "/api/repos/create":
            request = json.loads(body) | {"token": self.headers["Authorization"]}
            hub.created.append(request)
            name = f"{request['organization']}/{request['name']}"
            is_private = request.get("private") or request.get("visibility") == "private"
            if is_private and name not in hub.repositories:
                hub.private_names.add(name)
            hub.repositories.setdefault(name, {})
            hub.hardware.setdefault(name, {"current": None, "requested": request.get("hardware")})
            prefix = "spaces/" if request.get("type") == "space" else ""
            return self.send_json({"url": f"{hub.address}/{prefix}{name}"})
        if "/preupload/" in path:
            upload_mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.send_json(
                {"files": [file | upload_mode for file in json.loads(body)["files"]]}
            )
        if match := re.match(f"{REPOSITORY}/commit/", path):
            hub.commits += 1
            files = hub.repositories[match[1]]
            for change in map(json.loads, body.splitlines()):
                if change["key"] == "file":
                    files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
                elif change["key"] == "deletedFile":
                    del files[change["value"]["path"]]
            address = f"{hub.address}/{match[1]}/commit/{COMMIT}"
            return self.send_json({"commitUrl": address, "commitOid": COMMIT})
        return self.send_json({})

    def do_GET(self):
        path, repositories = unquote(urlparse(self.path).path), self.server.repositories
        if match := re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path):
            content = repositories[match[1]][match[2]]
            return self.send(200, content, {"ETag": hashlib.sha1(content).hexdigest()})
        if not (match := re.match(REPOSITORY, path)):  # the client makes other requests once
            return self.send(404, b"")
        name = match[1]
        if "/tree/" in path:
            return self.send_json(
                [
                    {
                        "type": "file",
                        "path": file,
                        "size": len(content),
                        "oid": hashlib.sha1(content).hexdigest(),
                    }
                    for file, content in repositories[name].items()
                ]
            )
        if name not in repositories:
            return self.send(404, b"", {"X-Error-Code": "RepoNotFound"})
        if path.endswith("/runtime"):
            return self.send_json({"stage": "SLEEPING", "hardware": self.server.hardware[name]})
        private = name in self.server.private_names
        siblings = [{"rfilename": file} for file in repositories[name]]
        return self.send_json({"id": name, "sha": COMMIT, "siblings": siblings, "private": private})

    do_HEAD = do_GET


@contextmanager
def fake_hub_account():
    """Yield the server. Set its `error_response` to make it refuse some requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), AccountHandler) as hub:
        hub.address, hub.error_response, hub.commits = (
            f"http://127.0.0.1:{hub.server_port}",
            None,
            0,
        )
        hub.created, hub.repositories, hub.hardware = [], defaultdict(dict), {}
        hub.private_names = set()
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()
