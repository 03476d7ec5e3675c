"""A model hub on loopback, with as much of Hugging Face's protocol as a download takes."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    """It holds the one repository team/model. `commit` gives it a new revision."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.token, self.failures_left, self.downloads = {}, None, 0, []
        url = f"http://127.0.0.1:{self.server_port}"
        self.variables = {"HF_ENDPOINT": url, "HF_HOME": str(cache), "no_proxy": "127.0.0.1"}
        self.environment = os.environ | self.variables
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def commit(self, files):
        revision = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[revision] = files
        return revision


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        asked = re.fullmatch(r"(/api/models)?/team/model(?:/(\w+)/(\w+))?(?:/([^?]*))?(?:\?.*)?", self.path)
        revision = asked and (asked[3] if asked[3] not in (None, "main") else list(hub.commits)[-1])
        if hub.failures_left:
            hub.failures_left -= 1
            return self._reply(503)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._reply(401)
        if (files := hub.commits.get(revision)) is None:
            return self._reply(404)
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if asked[2] == "resolve":
            hub.downloads.append(asked[4])
            return self._reply(200, files[asked[4]], {"X-Repo-Commit": revision, "ETag": f'"{digests[asked[4]]}"'})
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
        self._reply(200, json.dumps(tree if asked[2] == "tree" else {"id": "team/model", "sha": revision}).encode())

    do_HEAD = do_GET

    def _reply(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, text in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass
