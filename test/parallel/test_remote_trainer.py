"""A trainer on another host sends a tensor to two ranks. Each host is a network namespace that the test makes."""

import os
import shutil
import subprocess
import sys

import pytest

from serving import ENVIRONMENT

ADDRESSES = {"server": "10.203.0.1", "trainer": "10.203.0.2"}
JOIN = f"group = WeightGroup({ADDRESSES['trainer']!r}, 29500, {{rank}}, 3, backend='gloo', seconds=60)"
IMPORTS = """
import sys, pathlib, psutil, torch
from banyan.distributed.weight_group import WeightGroup
from banyan.distributed.world import World
from banyan.settings.config import Config, ParallelConfig
"""
RANK = f"""{IMPORTS}
rank = int(sys.argv[1])
World(Config(parallel=ParallelConfig(tp_size=2)), rank, pathlib.Path(sys.argv[2]))
print(*{{each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}})
{JOIN.format(rank="rank + 1")}
print(group.receive(torch.int64, (3,), torch.device("cpu")).tolist())
"""
TRAINER = f"""{IMPORTS}
{JOIN.format(rank=0)}
group.broadcast(torch.tensor([1, 2, 3]))
sys.stdin.read()
"""


@pytest.fixture
def hosts():
    names = {role: f"banyan-{role}-{os.getpid()}" for role in ADDRESSES}
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names["server"]]).returncode:
        pytest.skip("needs the right to make network namespaces")
    commands = [
        f"netns add {names['trainer']}",
        f"-n {names['server']} link add wire type veth peer name wire netns {names['trainer']}",
    ]
    for role, name in names.items():
        commands += [f"-n {name} address add {ADDRESSES[role]}/24 dev wire"]
        commands += [f"-n {name} link set wire up", f"-n {name} link set lo up"]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.slow
def test_ranks_meet_on_loopback_and_still_reach_a_trainer_on_another_host(hosts, tmp_path):
    def start(role, program, *arguments, **variables):
        command = ["ip", "netns", "exec", hosts[role], sys.executable, "-c", program, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, env=ENVIRONMENT | variables, text=True, **pipes)

    trainer = start("trainer", TRAINER, GLOO_SOCKET_IFNAME="wire")
    ranks = [start("server", RANK, rank, tmp_path) for rank in range(2)]
    try:
        assert [rank.communicate(timeout=200)[0] for rank in ranks] == ["127.0.0.1\n[1, 2, 3]\n"] * 2
    finally:
        for process in trainer, *ranks:
            process.kill()
            process.wait()
