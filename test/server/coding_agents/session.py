"""Runs real clients against one server, and writes what happened to a JSON file for each.

    unshare -rnm python -m coding_agents.session TEMPLATE FOLDER NODE_MODULES CLIENT...

FOLDER holds the model. The clients contact their makers by default, so this runs only where there is no network.
"""

import json
import random
import socket
import subprocess
import sys
from pathlib import Path

from PIL import Image

from coding_agents.clients import CLIENTS
from coding_agents.director import Director, Step
from coding_agents.models import DIALECTS
from operation.support import program
from serving import Server

CONTEXT = 20480
# Clients put their folder's path into prompts and results, so a random name would move the cached share between runs.
MOUNT_POINT = Path("/var/tmp")


def first_turn(client, work):
    (work / "tide.txt").write_text("low\n")
    (work / "moon.txt").write_text("waxing\n")
    Image.new("RGB", (32, 32), "teal").save(work / "chart.png")
    return [
        Step("parallel calls", client.parallel("tide.txt", "moon.txt")),
        client.malformed(),
        Step("edit", [client.edit()]),
        Step("image", [client.view("chart.png")]),
        *client.late_tool(),
        Step("first answer", text="The tide is high."),
    ]


def second_turn(client, work, used):
    """Two results nearly fill the context, and a third overflows it."""

    def write(name, tokens):
        """Each digit is a token."""
        digits = random.Random(name)
        (work / name).write_text("".join(f"{digits.randrange(10**198, 10**199)}\n" for _ in range(tokens // 200)))

    for name in "north.txt", "south.txt":
        write(name, (int(0.90 * CONTEXT) - used) // 2)
    write("east.txt", int(0.12 * CONTEXT))
    return [
        Step("long results", client.parallel("north.txt", "south.txt")),
        Step("overflow", [client.read("east.txt")]),
        Step("second answer", text="The harbour is deep."),
    ]


def converse(director, kind, modules, home):
    work = home / "work"
    work.mkdir(parents=True)
    client = kind(modules, home, director.url, CONTEXT)
    environment = {"HOME": str(home), "PATH": "/usr/bin:/bin", **client.environment}

    def say(text, steps, resume):
        director.plan(steps)
        command = client.command(text, resume)
        run = subprocess.run(
            command, env=environment, cwd=work, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
        )
        return {"status": run.returncode, "output": run.stdout, "log": run.stderr}

    director.exchanges = []
    turns = [say("Correct the tide table.", first_turn(client, work), resume=False)]
    if not director.steps:
        used = director.exchanges[-1]["prompt"]
        turns.append(say("How deep is the harbour?", second_turn(client, work, used), resume=True))
    return {"turns": turns, "exchanges": director.exchanges, "tide": (work / "tide.txt").read_text()}


def main(template, folder, modules, *names):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "This needs a network namespace of its own."
    subprocess.run([program("ip"), "link", "set", "lo", "up"], check=True)
    subprocess.run([program("mount"), "--bind", folder, MOUNT_POINT], check=True)
    flags = ["--device", "cpu", "--max-total-tokens", 4 * CONTEXT, "--chunked-prefill-size", 128]
    flags += ["--custom-logit-processors", "recite=logit_processors:recite"]
    with Server(MOUNT_POINT / "model", *flags) as server:
        director = Director(server, DIALECTS[template])
        for name in names:
            report = converse(director, CLIENTS[name], Path(modules), MOUNT_POINT / name)
            (MOUNT_POINT / f"{name}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
