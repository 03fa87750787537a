"""The files of docker/, before the programs that read them. No image is built. nginx is in test_balancers.py."""

import json
import os
import shutil
import subprocess
from urllib.parse import quote

import kubernetes_validate
import pytest
import yaml

from banyan.settings.command_line import Parser
from banyan.settings.compatibility import check_ranks
from banyan.settings.flags import build_config
from operation.support import COMPLETIONS, DOCKER, free_port, pointed_at, program, running
from serving import Client, Server, wait_until


def check_launch(arguments, grace_seconds):
    config = build_config(Parser().read(arguments))
    assert config.access.api_key and config.http.shutdown_delay + config.http.shutdown_timeout < grace_seconds


def test_compose_file():
    command = [program("docker-compose"), "-f", DOCKER / "compose.yaml", "config", "--format", "json"]
    printed = subprocess.check_output(command, env=os.environ | {"MODEL": "org/model", "API_KEY": "key"})
    services = json.loads(printed)["services"]
    mounts = [volume for service in services.values() for volume in service["volumes"] if volume["type"] == "bind"]
    assert mounts and all(os.path.isfile(mount["source"]) for mount in mounts)
    assert services["replica-a"]["stop_grace_period"] == "2m0s"
    check_launch(services["replica-a"]["command"], 120)


def test_kubernetes_manifests():
    manifests = list(yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text()))
    for manifest in manifests:
        kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)
    pod = manifests[0]["spec"]["template"]["spec"]
    check_launch(pod["containers"][0]["args"], pod["terminationGracePeriodSeconds"])


def test_leader_worker_set():
    group, *others = yaml.safe_load_all((DOCKER / "leaderworkerset.yaml").read_text())
    template = group["spec"]["leaderWorkerTemplate"]
    pods = [template[role] for role in ("leaderTemplate", "workerTemplate")]
    for manifest in *others, *(pod | {"apiVersion": "v1", "kind": "Pod"} for pod in pods):
        kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)
    for index, pod in enumerate(pods):
        given = {"LWS_GROUP_SIZE": template["size"], "LWS_WORKER_INDEX": index, "LWS_LEADER_ADDRESS": "banyan-0.banyan"}
        [container] = pod["spec"]["containers"]
        words = [word.replace("$(", "{").replace(")", "}").format(API_KEY="key", **given) for word in container["args"]]
        check_launch(words, pod["spec"]["terminationGracePeriodSeconds"])
        check_ranks(config := build_config(Parser().read(words)))
        assert len(config.parallel.node_ranks) == int(container["resources"]["limits"]["nvidia.com/gpu"])


def test_promtool_accepts_the_settings_and_the_alerts():
    subprocess.run([program("promtool"), "check", "config", DOCKER / "prometheus.yml"], check=True)


@pytest.mark.slow
def test_every_query_of_the_dashboard_and_the_alerts_finds_data_in_prometheus(script_model, tmp_path):
    panels = json.loads((DOCKER / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    rules = yaml.safe_load((DOCKER / "alerts.yml").read_text())["groups"][0]["rules"]
    queries += [rule["expr"].rsplit(" ", 2)[0] for rule in rules]  # without the comparison
    prometheus, address = program("prometheus"), f"127.0.0.1:{free_port()}"

    def has_data(query):
        first.stream(COMPLETIONS, prompt="«the tide»")
        found = Client(f"http://{address}").request(f"/api/v1/query?query={quote(query)}")[1]["data"]["result"]
        return any(series["value"][1] != "NaN" for series in found)

    with Server(script_model, scripted=True) as first, Server(script_model, scripted=True) as second:
        (tmp_path / "prometheus.yml").write_text(pointed_at("prometheus.yml", [first, second]))
        shutil.copy(DOCKER / "alerts.yml", tmp_path)
        flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
        with running([prometheus, *flags, f"--web.listen-address={address}"], f"http://{address}/-/ready"):
            for query in queries:
                wait_until(lambda query=query: has_data(query), 60)
