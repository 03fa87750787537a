"""Schemathesis, with bodies drawn from the server's own OpenAPI document, valid and not."""

import subprocess
import sys
from pathlib import Path

import pytest

from serving import Server

KEY = "sk-fuzz"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_no_request_gets_a_5xx(tiny_model, tmp_path):
    flags = ["--device", "cpu", "--context-length", 256, "--max-total-tokens", 8192, "--admin-api-key", KEY]
    with Server(tiny_model, *flags) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += ["--checks", "not_a_server_error", "--seed", "1", "--max-examples", "50", "--request-timeout", "60"]
        command += [
            "--suppress-health-check",
            "all",
            "--continue-on-failure",
            "--header",
            f"Authorization: Bearer {KEY}",
        ]
        # A paused engine would leave the other requests waiting, and a profile is written wherever it is told.
        # An update would look for a checkpoint, or a trainer, wherever it is told.
        command += ["--exclude-path-regex", "pause|sleep|start_profile|release_memory|from_disk|init_weights"]
        assert subprocess.run(command, cwd=tmp_path).returncode == 0
        assert server.request("/health_generate")[0] == 200 and "Traceback" not in server.log()
