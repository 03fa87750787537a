"""The Ray Data stage, on a local Ray that has only loopback."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from checkpoints import write_checkpoint
from operation.support import program
from serving import ENVIRONMENT

# Without the first, Ray learns its address from the route to a public one, and listens there.
LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_job_survives_a_killed_actor_and_a_killed_engine_and_returns_every_row_once(tmp_path):
    pytest.importorskip("ray")
    own_network = [program("unshare"), "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*own_network, "true"]).returncode:
        pytest.skip("needs namespaces")
    # Without this file, Ray asks the clouds' metadata services where it is, even with usage reporting off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    model = write_checkpoint(tmp_path / "model")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for Ray's sockets
        job = [sys.executable, Path(__file__).with_name("ray_job.py"), model, folder]
        command = [*own_network, "sh", "-c", f'{program("ip")} link set lo up && "$@"', "sh", *job]
        subprocess.run(command, env=ENVIRONMENT | LOCAL | {"HOME": str(tmp_path)}, check=True, timeout=850)
