"""The names and the prefix that a server answers under."""

import pytest

from serving import Server

KEY = {"x-api-key": "sk-names"}


@pytest.fixture(scope="module")
def server(script_model):
    flags = "--served-model-name", "first", "second", "--root-path", "/llm/", "--api-key", "sk-names", "--enable-lora"
    with Server(script_model, *flags, "--max-model-len", "2M", scripted=True) as server:
        yield server


def test_every_served_name_is_listed_and_answered(server):
    client = server.openai().with_options(api_key="sk-names")
    assert [model.id for model in client.models.list()] == ["first", "second"]
    assert client.completions.create(model="second", prompt="«a»").model == "first"
    assert server.open("/v1/completions", {"model": "third", "prompt": "«a»"}, headers=KEY).status == 404


def test_listed_length_is_what_the_pool_holds(server):
    client = server.openai().with_options(api_key="sk-names")
    assert client.models.retrieve("second").max_model_len == 16 * 65536  # the scripted scheduler's pages


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_routes_and_keys_work_alike_with_the_root_path_and_without(server, prefix):
    statuses = [server.open(prefix + path).status for path in ("/health", "/", "/page/main.js", "/v1/models")]
    assert statuses == [200, 200, 200, 401]
    assert server.open(f"{prefix}/v1/models", headers=KEY).status == 200
    assert b'"servers":[{"url":"/llm"}]' in server.open(f"{prefix}/openapi.json", headers=KEY).read()
