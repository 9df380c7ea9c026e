"""A stand-in for the Hugging Face hub on the loopback device: as much of its API as a push and a load use."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _answer(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def do_POST(self):
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != "Bearer good":
            return self._answer({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization'] or 'me'}/{asked['name']}"
            private = asked.get("private", asked.get("visibility") == "private")
            self.server.repos.setdefault(name, {"private": private, "files": {}})
            return self._answer({"url": f"{self.server.url}/{name}"})
        if "/preupload/" in path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self._answer({"files": [file | plain for file in json.loads(body)["files"]]})
        if found := re.fullmatch("/api/models/(.*)/commit/main", path):
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "deletedFile":
                    del self.server.repos[found[1]]["files"][line["value"]["path"]]
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.repos[found[1]]["files"] |= {f["path"]: base64.b64decode(f["content"]) for f in files}
            return self._answer(
                {"commitUrl": f"{self.server.url}/{found[1]}/commit/{COMMIT}", "commitOid": COMMIT}
            )
        return self._answer({})

    def do_GET(self):
        found = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(.*)", unquote(urlsplit(self.path).path))
        if not found or (repo := self.server.repos.get(found[2])) is None:
            return self._answer({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        files = repo["files"]
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if found[3].startswith("/resolve/"):
            name = found[3].split("/", 3)[3]
            return self._answer(files[name], ETag=digests[name], X_Repo_Commit=COMMIT)
        if found[3].startswith("/tree/"):
            return self._answer(
                [{"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files]
            )
        siblings = [{"rfilename": name} for name in files]
        return self._answer({"id": found[2], "sha": COMMIT, "private": repo["private"], "siblings": siblings})

    do_HEAD = do_GET


@contextlib.contextmanager
def local_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repos, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
