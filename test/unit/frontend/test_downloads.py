"""The hub's real client, against a hub on loopback."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from serving import ENVIRONMENT

COMMIT = "a" * 40
FILES = {
    "config.json": b"{}" + b" " * 100,
    "chat_template.jinja": b"default",
    "additional_chat_templates/tool_use.jinja": b"tools",
    "original/params.json": b"{}",
    "model.safetensors": b"weights",
}
LOCATE = """
import time
from banyan.hub.checkpoint import locate
from banyan.settings.config import ModelConfig, StartupError
time.sleep = lambda seconds: None  # between the client's attempts
try:
    print(locate("org/model", ModelConfig("org/model")))
except StartupError as error:
    print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.begin()

    def do_GET(self):
        content = self.begin()
        self.wfile.write(b"" if self.server.cuts and self.path.endswith("config.json") else content)

    def begin(self):
        if "/tree/" in self.path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": oid(data)} for name, data in FILES.items()
            ]
            content = json.dumps(listing).encode()
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in FILES]
            content = json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            content = FILES[self.path.replace("%2F", "/").partition(f"{COMMIT}/")[2]]
        self.send_response(200)
        for header in {"Content-Length": len(content), "X-Repo-Commit": COMMIT, "ETag": f'"{oid(content)}"'}.items():
            self.send_header(*header)
        self.end_headers()
        return content


def oid(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


@pytest.fixture
def locate(tmp_path):
    """What a process prints that looks the model up, since the client reads the hub's address as it is imported."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        environment = ENVIRONMENT | {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path), "no_proxy": "127.0.0.1"}

        def locate(cuts):
            hub.cuts = cuts
            command = [sys.executable, "-c", LOCATE]
            return subprocess.run(
                command, env=environment, stdout=subprocess.PIPE, text=True, check=True
            ).stdout.strip()

        yield locate
        hub.shutdown()


def test_cut_download_is_one_clear_error_and_the_next_start_gets_every_template(locate):
    assert "The download of 'org/model' failed" in locate(cuts=True)
    folder = Path(locate(cuts=False))
    fetched = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert fetched == {"config.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"}
