"""Claude Code, Codex and opencode, unmodified, each through two user turns on each of four templates.

The scheduler, the cache and the grammars are real. Only the model's choice of tokens is scripted.
"""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from coding_agents.clients import CLIENTS, PACKAGES
from coding_agents.director import SUMMARY
from coding_agents.models import DIALECTS, write_model
from coding_agents.session import CONTEXT
from operation.support import program
from serving import ENVIRONMENT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def modules(pytestconfig):
    """The clients' own binaries come in packages for each platform, so no install script has to run."""
    folder = pytestconfig.cache.mkdir("agents")
    flags = "--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"
    subprocess.run([program("npm"), "install", "--prefix", folder, *flags, *PACKAGES], check=True)
    return folder / "node_modules"


@pytest.fixture(scope="module")
def reports_on(modules, request):
    """Each client's report on a template. All the clients that were selected share one server."""
    isolated = [program("unshare"), "--map-root-user", "--net", "--mount"]
    if subprocess.run([*isolated, program("ip"), "link", "set", "lo", "up"]).returncode:
        pytest.skip("needs network namespaces")
    selected = [item.callspec.params for item in request.session.items if item.module is request.module]

    @functools.cache
    def run(template):
        clients = [params["client"] for params in selected if params["template"] == template]
        with tempfile.TemporaryDirectory() as folder:
            write_model(Path(folder, "model"), template, CONTEXT)
            command = [*isolated, sys.executable, "-m", "coding_agents.session", template, folder, modules, *clients]
            subprocess.run(command, env=ENVIRONMENT, check=True)
            return {client: json.loads(Path(folder, f"{client}.json").read_text()) for client in clients}

    return run


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("template", DIALECTS)
def test_client_finishes_two_turns_with_its_loop_cached(reports_on, template, client):
    report = reports_on(template)[client]
    exchanges = [exchange for exchange in report["exchanges"] if exchange["step"] != "title"]
    for exchange in exchanges:
        print(*(exchange.get(key) for key in ("step", "status", "prompt", "cached")), sep="\t")
    steps = [exchange["step"] for exchange in exchanges]
    for exchange in exchanges:
        assert "prompt" in exchange or "maximum context length" in exchange["reply"], exchange["reply"][-1000:]

    first, second = report["turns"]
    assert first["status"] == 0 and "The tide is high." in first["output"], first["log"]
    assert report["tide"] == "high\n"
    loop = exchanges[: steps.index("first answer") + 1]
    history = json.dumps(loop[-1]["request"])
    assert "waxing" in history and CLIENTS[client].COMPLAINT in history and CLIENTS[client].IMAGE in history
    least = min(exchange["cached"] / exchange["prompt"] for exchange in loop[1:])
    print(f"{client} on {template}: at least {least:.1%} cached")
    assert least >= 0.98

    assert "The harbour is deep." in second["output"], second["log"]
    # Long results are new text, so of this prompt it is the part before them that has to be cached.
    before, after = exchanges[steps.index("overflow") - 1 : steps.index("overflow") + 1]
    assert after["cached"] >= 0.98 * before["prompt"]
    assert "compaction" in steps[steps.index("overflow") :] and steps[-1] == "second answer"
    assert SUMMARY in json.dumps(exchanges[-1]["request"])
