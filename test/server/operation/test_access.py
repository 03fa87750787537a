"""Keys, CORS, TLS, request ids and the request log."""

import json
import re
import ssl
import subprocess
import urllib.request

import anthropic
import openai
import pytest

from banyan.settings.config import AccessConfig, StartupError
from operation.support import COMPLETIONS, program
from scripted import WAIT
from serving import Server, wait_until

KEY, ADMIN_KEY, ORIGIN = "sk-tide-4417", "sk-harbour-9902", "https://app.example"
USER, ADMIN = {"Authorization": f"Bearer {KEY}"}, {"Authorization": f"Bearer {ADMIN_KEY}"}
PUBLIC = {"/health", "/health_generate", "/ready", "/metrics"}
ADMIN_ROUTES = ["/pause_generation", "/continue_generation", "/set_internal_state", "/start_profile", "/stop_profile"]


@pytest.fixture(scope="module")
def server(script_model):
    flags = ["--api-key", KEY, "--admin-api-key", ADMIN_KEY, "--allowed-origins", f"{ORIGIN}/, https://b.example"]
    with Server(script_model, *flags, "--log-requests", "--log-requests-level", 2, scripted=True) as server:
        yield server


def status(server, path, body=None, headers=None, method=None):
    with server.open(path, body, method, headers) as response:
        return response.status


def logged(server, request_id):
    return json.loads(wait_until(lambda: re.search(rf'http: (\{{"id": "{request_id}".*)\n', server.log()))[1])


def test_every_route_but_probes_metrics_and_the_page_needs_the_key(server):
    with server.open("/openapi.json", headers=USER) as response:
        paths = json.load(response)["paths"]
    assert len(paths) > 25 and paths.keys() > PUBLIC
    for path, methods in (paths | {"/openapi.json": ["get"], "/unknown": ["get"], "/healthy": ["get"]}).items():
        for method in methods:
            found = status(server, re.sub(r"\{.*?\}", "x", path), method=method.upper())
            assert found == (200 if path in PUBLIC else 401), (method, path)
    assert status(server, "/") == status(server, "/page/main.js") == 200
    for path in "/page/../v1/models", "/page/..%2f..%2fapp.py", "/page/__init__.py":
        assert status(server, path) == 404


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (USER, 200),
        (ADMIN, 200),
        ({"x-api-key": KEY}, 200),
        ({"Authorization": f"bearer  {KEY}"}, 200),
        ({"Authorization": "Bearer other", "x-api-key": KEY}, 200),
        ({"Authorization": KEY}, 401),
        ({"Authorization": f"Basic {KEY}"}, 401),
        ({"Authorization": f"Bearer {KEY[:-1]}"}, 401),
        ({"Authorization": "Bearer é", "x-api-key": ""}, 401),
    ],
)
def test_ways_to_send_the_key(server, headers, expected):
    assert status(server, "/v1/models", headers=headers) == expected


def test_each_sdk_passes_with_the_key_and_raises_its_own_error_without(server):
    asking = {"model": "", "messages": [{"role": "user", "content": "«hello»"}], "max_tokens": 20}
    client = anthropic.Anthropic(base_url=server.url, api_key=KEY)
    assert client.messages.create(**asking).content[0].text == "hello"
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client.with_options(api_key="wrong").messages.create(**asking)
    assert refusal.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(openai.AuthenticationError):
        server.openai().chat.completions.create(**asking)
    assert server.openai().with_options(api_key=KEY).chat.completions.create(**asking).choices


def test_routes_that_change_the_server_need_the_admin_key(server):
    for path in [*ADMIN_ROUTES, "/flush_cache", "/abort_request"]:
        assert status(server, path, {}, USER) == 403, path
    assert status(server, "/abort_request", {"rid": "none"}, ADMIN) == 200


@pytest.mark.parametrize("key", ["", "two words", "é"])
def test_key_that_no_client_could_send_is_refused_unprinted(key):
    with pytest.raises(StartupError, match="^--api-key must be one or more printable ASCII characters, without"):
        AccessConfig(api_key=key)


def test_keys_are_in_no_reply_log_or_process_title(server):
    seen = []
    for path in "/server_info", "/metrics", "/openapi.json", f"/unknown?key={KEY}":
        with server.open(path, headers=ADMIN) as response:
            seen.append(response.read().decode() + str(response.headers))
    logged(server, response.headers["x-request-id"])
    seen += [server.log(), *(" ".join(p.cmdline()) for p in [server.process, *server.process.children()])]
    assert not [text for text in seen if KEY in text or ADMIN_KEY in text]


def test_only_listed_origins_pass_cors(server):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, allowed in (ORIGIN, ORIGIN), ("https://other.example", None):
        for method, headers in ("OPTIONS", asking), ("POST", {}):  # a page must be able to read its 401
            with server.open(COMPLETIONS, None, method, headers | {"Origin": origin}) as response:
                assert response.headers["access-control-allow-origin"] == allowed


def test_request_id_is_the_clients_if_it_is_plain(server):
    for sent, kept in ("job-1.a", True), ("two words", False), ("x" * 200, False):
        with server.open("/v1/models", headers={"X-Request-Id": sent}) as response:
            assert re.fullmatch(sent if kept else "[0-9a-f]{32}", response.headers["x-request-id"])


def test_request_log_keeps_text_on_one_line_and_notes_a_departure(server):
    text = "a\nINFO forged \x1b[2J\u2028"
    body = {"prompt": "x" * 3000 + f"«{text}»", "max_tokens": 50, "temperature": 0.5}
    assert status(server, COMPLETIONS, body, USER | {"X-Request-Id": "whole"}) == 200
    line = logged(server, "whole")
    (choice,) = line["choices"]
    assert (line["path"], line["status"], choice["finish"], choice["output"]) == (COMPLETIONS, 200, "stop", text)
    assert choice["sampling"]["temperature"] == 0.5 and choice["prompt"].endswith("»") and len(choice["prompt"]) < 2100
    assert "\x1b" not in server.log() and "\nINFO forged" not in server.log()

    body = {"prompt": f"«so{WAIT}»", "stream": True}
    with server.open(COMPLETIONS, body, headers=USER | {"X-Request-Id": "left"}) as response:
        response.readline()
    assert logged(server, "left")["choices"][0]["finish"] == "abort"


def test_https_and_the_defaults_of_a_server_without_keys(script_model, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    words = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *words.split(), "-out", certificate, "-keyout", key], check=True)
    trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
    with Server(script_model, "--ssl-certfile", certificate, "--ssl-keyfile", key, scripted=True) as server:
        server.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)
        assert server.url.startswith("https://")
        assert "".join(c["choices"][0]["text"] for c in server.stream(COMPLETIONS, prompt="«secret»")) == "secret"
        assert "secret" not in server.log()
        with server.open("/v1/models", headers={"Origin": ORIGIN}) as response:
            assert response.status == 200 and "access-control-allow-origin" not in response.headers
        for path in ADMIN_ROUTES:
            code, error = server.request(path, {})
            assert code == 403 and "--admin-api-key" in error["message"]
        assert status(server, "/abort_request", {"rid": "none"}) == 200

    with Server(script_model, "--ssl-certfile", certificate, wait=False, scripted=True) as server:
        assert server.popen.wait(30) == 1
        assert "--ssl-keyfile" in server.log() and "Traceback" not in server.log()
