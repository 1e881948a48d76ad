"""A Hugging Face Hub on loopback, from which models can be downloaded, and to which pushed."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class _Hub(BaseHTTPRequestHandler):
    """Every repository is the user `maker`'s. The one called `gated` is that."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        name, *rest = self._place()
        files = self.server.repositories.get(name)
        if files is None:
            return self._answer(401, headers={"X-Error-Code": "RepoNotFound"})
        if rest[:1] == ["tree"]:
            if rest[2:]:
                return self._answer(404, headers={"X-Error-Code": "EntryNotFound"})
            listed = [
                {"type": "file", "path": p, "size": len(d), "oid": _tag(p)}
                for p, d in files.items()
            ]
            return self._answer(body=listed)
        if rest[:1] != ["resolve"]:
            siblings = [{"rfilename": each} for each in files]
            return self._answer(body={"id": f"maker/{name}", "sha": COMMIT, "siblings": siblings})
        if name == "gated":
            return self._answer(401, headers={"X-Error-Code": "GatedRepo"})
        if rest[-1] not in files:
            return self._answer(
                404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
            )
        return self._answer(200, files[rest[-1]], {"X-Repo-Commit": COMMIT, "ETag": _tag(rest[-1])})

    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        name, *rest = self._place()
        home, answer = f"http://127.0.0.1:{self.server.server_port}/maker", {}
        if self.path == "/api/repos/create":
            self.server.created.append(asked := json.loads(data))
            self.server.repositories.setdefault(asked["name"], {})
            answer = {"url": f"{home}/{asked['name']}"}
        elif rest[:1] == ["preupload"]:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [{"path": e["path"]} | plain for e in json.loads(data)["files"]]}
        elif rest[:1] == ["commit"]:
            for line in map(json.loads, data.splitlines()):
                if line["key"] == "file":
                    content = base64.b64decode(line["value"]["content"])
                    self.server.repositories[name][line["value"]["path"]] = content
            answer = {"commitUrl": f"{home}/{name}/commit/{COMMIT}", "commitOid": COMMIT}
        self.wfile.write(self._answer(body=answer))

    def _place(self):
        return self.path.partition("?")[0].partition("/maker/")[2].split("/")

    def _answer(self, status=200, body=b"", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def _tag(name):
    return hashlib.sha1(name.encode()).hexdigest()


@contextmanager
def open_hub(repositories):
    """`repositories` has each one's files by their names. The server has its `url`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.repositories, server.created = repositories, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
