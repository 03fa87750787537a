"""The table of test/failure-kinds.md, and those of its invariants that span several features."""

import ast
import re
import time

import pytest

from serving import ROOT, Server, wait_until

UNPICKLES = re.compile(r"pickle\.(loads?|Unpickler)|.*\.recv_pyobj|dist\.\w+_object(_list)?|multiprocessing\..*")


def test_every_test_that_the_table_names_exists():
    rows = [row for row in (ROOT / "test/failure-kinds.md").read_text().splitlines() if row.startswith("| **")]
    assert len(rows) >= 26
    for row in rows:
        assert (named := re.findall(r"`([\w/]+\.py)::(\w+)`", row)), row
        for file, name in named:
            assert f"def {name}(" in (ROOT / "test" / file).read_text(), (file, name)


def test_nothing_is_unpickled_but_tensors():
    sources = [path for package in ("python", "sgl-kernel") for path in (ROOT / package).rglob("*.py")]
    calls = [node for path in sources for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)]
    calls = [(ast.unparse(call.func), call) for call in calls if isinstance(call.func, ast.Attribute)]
    assert [name for name, _ in calls if UNPICKLES.fullmatch(name)] == []
    loads = [ast.unparse(call) for name, call in calls if name == "torch.load"]
    assert loads and all("weights_only=True" in load for load in loads)


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "role"), [("--tp-size", "rank-1"), ("--dp-size", "scheduler-of-replica-1")])
def test_ranks_and_replicas_sleep_when_idle_and_each_counts_for_health(tiny_model, flag, role):
    with Server(tiny_model, "--device", "cpu", "--max-total-tokens", 1024, flag, 2) as server:
        child = server.child(role)
        assert server.request("/health_generate")[0] == 200
        time.sleep(4)  # for the collection of garbage that follows a quiet moment
        before = sum(child.cpu_times()[:2])
        time.sleep(2)
        assert sum(child.cpu_times()[:2]) - before < 0.2
        child.suspend()
        wait_until(lambda: server.request("/health")[0] == 503)
        child.resume()
        assert server.request("/health_generate")[0] == 200
