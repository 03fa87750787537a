"""The web page in Chromium. The scheduler says what each message scripts."""

import json

import pytest
from playwright.sync_api import expect, sync_playwright

from operation.support import program, wait_for_metric
from scripted import FAIL, WAIT
from serving import Server

KEY = "sk-page"
MARKUP = "<script>window.hit = 1</script><img src=x onerror='window.hit = 1'>"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def server(script_model):
    flags = ["--tool-call-parser", "hermes", "--reasoning-parser", "qwen3", "--api-key", KEY]
    with Server(script_model, *flags, "--served-model-name", MARKUP, scripted=True) as server:
        yield server


@pytest.fixture
def locked(browser, server):
    """The page, asking for the key. It must raise no error, and ask nothing of any other server."""
    page, errors, urls = browser.new_page(viewport={"width": 1400, "height": 800}), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(server.url)
    yield page
    page.close()
    assert not errors and all(url.startswith(server.url) for url in urls)


@pytest.fixture
def page(locked):
    give_key(locked, KEY)
    expect(locked.locator("#model")).to_have_text(MARKUP)
    return locked


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Continue").click()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_asks_for_the_key_until_it_is_right_and_remembers_it(locked):
    give_key(locked, "wrong")
    expect(locked.get_by_text("The server refused that key.")).to_be_visible()
    give_key(locked, KEY)
    expect(locked.locator("#model")).to_have_text(MARKUP)
    locked.reload()
    expect(locked.locator("#model")).to_have_text(MARKUP)


def test_round_of_reasoning_call_result_and_answer(page):
    page.get_by_label("Tool use").select_option("auto")
    page.get_by_label("Reasoning").select_option("true")
    page.get_by_label("Tools, as JSON").fill('[{"name": "tide", "parameters": {"type": "object"}}]')
    say(page, '«I need the table.</think><tool_call>{"name": "tide", "arguments": {"port": "Tromsø"}}</tool_call>»')
    expect(page.locator("details p").first).to_have_text("I need the table.")
    expect(page.locator(".call h3")).to_contain_text("tide")
    expect(page.locator(".call pre")).to_have_text('{"port": "Tromsø"}')

    for result in "«Got it.</think>At noon.»", "«Again.</think>At one.»":  # an edited result replaces what followed
        page.get_by_label("Result").fill(result)
        with page.expect_request("**/v1/chat/completions") as sent:
            page.get_by_role("button", name="Send results").click()
        expect(page.locator(".answer").last).to_have_text(result[:-1].partition("</think>")[2])
        body = sent.value.post_data_json
        _, assistant, tool = body["messages"]
        (call,) = assistant["tool_calls"]
        assert body["tools"][0]["function"]["name"] == call["function"]["name"] == "tide"
        assert tool == {"role": "tool", "tool_call_id": call["id"], "content": result}
    expect(page.locator(".assistant")).to_have_count(2)


def test_markup_from_the_model_stays_text(page):
    page.get_by_label("Tool use").select_option("auto")
    page.get_by_label("Reasoning").select_option("true")
    call = {"name": "get_weather", "arguments": {"city": MARKUP}}
    say(page, f"«{MARKUP}</think>{MARKUP}<tool_call>{json.dumps(call)}</tool_call>»")
    expect(page.get_by_role("button", name="Send results")).to_be_visible()
    for part in ".user .text", "details p", ".answer", ".call pre":
        expect(page.locator(part)).to_contain_text(MARKUP)
    assert page.locator("#turns script, #turns img").count() == 0 and page.evaluate("window.hit") is None


def test_reply_shows_while_it_streams_and_stop_aborts_it(page, server):
    say(page, f"«So far{WAIT}»")
    expect(page.locator(".answer")).to_have_text("So far")
    expect(page.locator("figure", has_text="Requests").locator("b").first).to_have_text("1")
    page.get_by_role("button", name="Stop").click()
    wait_for_metric(server, "sglang:num_aborted_requests_total", 1)
    expect(page.locator("figure", has_text="Requests").locator("b").first).to_have_text("0")


def test_faults_are_shown_where_they_belong(page):
    say(page, f"«so{FAIL}»")
    expect(page.locator(".assistant .fault")).to_have_text("The script failed.")
    page.get_by_label("Temperature").fill("500")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".assistant .fault")).to_contain_text("`temperature` must be from 0 to 100")
    page.get_by_label("Tools, as JSON").fill("[{")
    expect(page.locator("#tools-fault")).to_contain_text("not valid JSON")


def test_each_panel_fits_a_phone(page):
    page.set_viewport_size({"width": 340, "height": 640})
    say(page, f"«{'x' * 200}»")
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    for tab, panel in ("Setup", "#setup"), ("Live", "#live"), ("Chat", "#scroller"):
        page.get_by_role("button", name=tab, exact=True).click()
        expect(page.locator(panel)).to_be_in_viewport()
        for part in "html", panel:
            assert page.locator(part).evaluate("node => node.scrollWidth") <= 340
