"""A stand-in for the Hugging Face Hub on loopback, which serves folders named OWNER/NAME or datasets/OWNER/NAME."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

from huggingface_hub import constants

COMMIT = "c0ffee" * 6 + "c0de"


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def describe(folder, repo):
    def row(path):
        size = path.stat().st_size
        large = path.suffix in (".safetensors", ".npz", ".mp4")
        lfs = {"lfs": {"sha256": digest(path), "size": size, "pointerSize": 130}} if large else {}
        return {"rfilename": path.relative_to(folder).as_posix(), "size": size, **lfs}

    return {"id": repo, "sha": COMMIT, "siblings": [row(path) for path in sorted(folder.rglob("*")) if path.is_file()]}


@contextlib.contextmanager
def serving(root, cache, monkeypatch):
    """Points the library at `root`. Yields the list of files that are downloaded."""
    downloads = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(self.path.split("?")[0])
            body = None
            headers = {}
            if match := re.fullmatch(r"/api/(models|datasets)/([^/]+/[^/]+)(/revision/.+)?", path):
                folder = root / ("datasets" if match[1] == "datasets" else "") / match[2]
                body = json.dumps(describe(folder, match[2])).encode() if folder.is_dir() else None
            elif (match := re.fullmatch(rf"/(.+?)/resolve/{COMMIT}/(.+)", path)) and (
                root / match[1] / match[2]
            ).is_file():
                file = root / match[1] / match[2]
                body = file.read_bytes()
                headers = {"ETag": f'"{digest(file)}"', "X-Repo-Commit": COMMIT}
                downloads.extend([match[2]] * (self.command == "GET"))
            self.send_response(401 if "gated" in path else 404 if body is None else 200)
            for name, value in (headers | {"Content-Length": len(body or b"")}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        try:
            yield downloads
        finally:
            server.shutdown()
