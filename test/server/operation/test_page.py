"""The web page in Chromium. The scheduler says what each message scripts."""

import contextlib
import http.client
import json

import pytest
from playwright.sync_api import expect, sync_playwright

from operation.support import COMPLETIONS, program, scrape, wait_for_metric
from scripted import FAIL, WAIT
from serving import Server

KEY = "sk-page"
MARKUP = "<script>window.hit = 1</script><img src=x onerror='window.hit = 1'>"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
CHAT = "**/v1/chat/completions"
CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Tromsø"}}</tool_call>'
at_both_widths = pytest.mark.parametrize("width", [pytest.param(1400, marks=pytest.mark.slow), 360])

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def server(script_model):
    flags = ["--tool-call-parser", "hermes", "--reasoning-parser", "qwen3", "--api-key", KEY, "--context-length", 4096]
    with Server(script_model, *flags, "--served-model-name", MARKUP, scripted=True) as server:
        yield server


@pytest.fixture
def width():
    return 1400


@pytest.fixture
def locked(browser, server, width):
    """The page, asking for the key. It must raise no error, and ask nothing of any other server."""
    page, errors, urls = browser.new_page(viewport={"width": width, "height": 800}), [], []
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


def talk(page, *answers):
    """Adds a round for each answer."""
    for answer in answers:
        rounds = page.get_by_role("button", name="Retry").count()
        say(page, f"«{answer}»")
        expect(page.get_by_role("button", name="Retry")).to_have_count(rounds + 1)


def press(page, name, index=0):
    page.get_by_role("button", name=name, exact=True).nth(index).click()


@contextlib.contextmanager
def panel(page, name):
    """On a phone, each panel is a tab."""
    has_tabs = page.locator("nav").is_visible()
    if has_tabs:
        press(page, name)
    yield
    if has_tabs:
        press(page, "Chat")


def use_tools_and_reasoning(page):
    with panel(page, "Setup"):
        page.get_by_label("Tool use").select_option("auto")
        page.get_by_label("Reasoning").select_option("true")


def chart_value(page, title):
    return page.locator("figure", has_text=title).locator("b").first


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

    page.on("dialog", lambda dialog: dialog.accept())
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
    aborted = scrape(server)("sglang:num_aborted_requests_total")
    say(page, f"«So far{WAIT}»")
    expect(page.locator(".answer")).to_have_text("So far")
    expect(page.locator("figure", has_text="Requests").locator("b").first).to_have_text("1")
    page.get_by_role("button", name="Stop").click()
    wait_for_metric(server, "sglang:num_aborted_requests_total", aborted + 1)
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


@pytest.mark.parametrize(("width", "cut"), [(1400, "stop"), (360, "limit")])
def test_half_a_call_is_marked_and_left_out_of_later_messages(page, cut):
    use_tools_and_reasoning(page)
    half = '<tool_call>{"name": "get_weather", "arguments": {"city": "Os'
    if cut == "stop":
        say(page, f"«Two cities.</think>{CALL}{half}{WAIT}»")
        expect(page.locator(".call pre").last).to_have_text('{"city": "Os')
        press(page, "Stop")
    else:
        with panel(page, "Setup"):
            page.get_by_label("Max tokens").fill("250")
        say(page, f"«Two cities.</think>{CALL}{half}{'lo ' * 300}»")
    expect(page.locator(".call").last).to_contain_text("cut off")
    with page.expect_request(CHAT) as sent:
        talk(page, "Hm.</think>Still here.")
    expect(page.locator(".answer").last).to_have_text("Still here.")
    _, assistant, _, _ = sent.value.post_data_json["messages"]
    assert [call["function"]["arguments"] for call in assistant["tool_calls"]] == ['{"city": "Tromsø"}']


def test_throughput_moves_during_a_request_that_is_not_streamed(page, server):
    expect(chart_value(page, "Throughput")).to_have_text("0")
    with contextlib.closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        body = {"prompt": f"«Fewer than sixty-four tokens.{WAIT}»", "max_tokens": 63}
        connection.request("POST", COMPLETIONS, json.dumps(body), {"x-api-key": KEY})
        expect(chart_value(page, "Throughput")).not_to_have_text("0")


@pytest.mark.parametrize("action", ["Resend", "Retry", "Send results", "New chat"])
def test_what_deletes_turns_asks_first_and_spares_the_draft(page, action):
    use_tools_and_reasoning(page)
    talk(page, f"Look.</think>{CALL}", "Hm.</think>Second.", "Hm.</think>Third.")
    page.get_by_label("Message").fill("my draft")
    page.get_by_label("Result").fill("«Hm.</think>Cold.»")
    if action == "Resend":
        press(page, "Edit")
        page.get_by_label("Edited text").first.fill("«Hm.</think>Edited.»")

    page.once("dialog", lambda dialog: dialog.dismiss())
    with page.expect_event("dialog"):
        press(page, action)
    expect(page.locator(".answer")).to_have_text(["", "Second.", "Third."])

    page.once("dialog", lambda dialog: dialog.accept())
    press(page, action)
    left = {"Resend": ["Edited."], "Retry": [""], "Send results": ["", "Cold."], "New chat": []}
    expect(page.locator(".answer")).to_have_text(left[action])
    expect(page.get_by_label("Message")).to_have_value("my draft")


def test_example_spares_the_draft_and_the_settings(page):
    page.get_by_label("Tool use").select_option("auto")
    page.get_by_label("Message").fill("my draft")
    press(page, "Why does a banyan tree have so many trunks?")
    expect(page.locator(".user")).to_have_count(1)
    expect(page.get_by_label("Message")).to_have_value("my draft")
    expect(page.get_by_label("Tool use")).to_have_value("auto")


@at_both_widths
def test_reload_keeps_all_that_was_typed(page):
    use_tools_and_reasoning(page)
    settings = {"System prompt": "Be brief.", "Temperature": "0.3", "Tools, as JSON": '[{"name": "get_weather"}]'}
    with panel(page, "Setup"):
        for label, text in settings.items():
            page.get_by_label(label).fill(text)
    talk(page, f"Look.</think>{CALL}")
    page.get_by_label("Result").fill("Cold.")
    say(page, f"«Hm.</think>So far{WAIT}»")
    expect(page.locator(".answer").last).to_have_text("So far")
    page.get_by_label("Message").fill("«Hm.</think>my draft»")

    page.reload()
    for label, text in (settings | {"Tool use": "auto", "Result": "Cold."}).items():
        expect(page.get_by_label(label)).to_have_value(text)
    expect(page.locator("details p")).to_have_text(["Look.", "Hm."])
    with page.expect_request(CHAT) as sent:
        press(page, "Send")
    contents = [message["content"] for message in sent.value.post_data_json["messages"]]
    assert contents[:1] + contents[3:] == [
        "Be brief.",
        "Cold.",
        f"«Hm.</think>So far{WAIT}»",
        "So far",
        "«Hm.</think>my draft»",
    ]


@at_both_widths
def test_prompt_that_is_too_long_stays_in_the_box_and_blocks_nothing(page):
    too_long = "too long " * 2000
    say(page, too_long)
    expect(page.get_by_role("alert")).to_contain_text("tokens")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    assert page.get_by_label("Message").input_value() == too_long

    say(page, "a\n" * 500 + "«Fits.»")
    expect(page.locator(".answer")).to_have_text("Fits.")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.get_by_role("button", name="Edit")).to_be_in_viewport()


@at_both_widths
def test_focus_stays_in_the_box_and_a_double_click_only_sends(page):
    use_tools_and_reasoning(page)
    box = page.get_by_label("Message")
    talk(page, f"Look.</think>{CALL}")
    expect(box).to_be_focused()

    box.fill(f"«Hm.</think>So far{WAIT}»")
    page.get_by_role("button", name="Send", exact=True).dblclick(delay=50)
    expect(page.locator(".streaming .answer")).to_have_text("So far")
    expect(box).to_be_focused()
    press(page, "Stop")
    expect(page.locator(".assistant").last).to_contain_text("Stopped")
    expect(box).to_be_focused()
    expect(page.locator(".user")).to_have_count(2)


def test_server_that_is_down_is_shown_as_such(browser, script_model):
    with Server(script_model, scripted=True) as server, browser.new_page() as page:
        page.goto(server.url)
        say(page, f"«So far{WAIT}»")
        expect(chart_value(page, "Requests")).to_have_text("1")
        server.process.kill()
        expect(page.locator(".assistant .fault")).to_contain_text("closed before the reply ended")
        expect(page.locator("figure b")).to_have_text(["–"] * 10)
        say(page, "my draft")
        expect(page.locator("#message-fault")).to_contain_text("The server cannot be reached")
        expect(page.get_by_label("Message")).to_have_value("my draft")


@pytest.mark.slow
@at_both_widths
def test_chart_tells_where_earlier_tokens_came_from(browser, tiny_model, tmp_path, width):
    flags = "--device", "cpu", "--max-total-tokens", 512, "--enable-hierarchical-cache", "--hicache-ratio", 1
    with Server(tiny_model, *flags) as server, browser.new_page(viewport={"width": width, "height": 800}) as page:
        page.goto(server.url)
        chart = page.locator("figure", has_text="Earlier tokens")
        values = chart.locator("b")
        with panel(page, "Live"):
            expect(chart.locator("figcaption span")).to_have_text(["0device", "0host", "0recomputed"])
            # The pool holds two of these prompts, and with the tier five.
            for line, seeds in enumerate([(0, 0), (1, 2, 3, 0), (4, 5, 6, 7, 8, 9, 10, 11, 1, 2, 3)]):
                expect(values).to_have_text(["0"] * 3)
                for seed in seeds:
                    server.post(COMPLETIONS, prompt=[seed + 10] * 193, max_tokens=1)
                expect(values.nth(line)).not_to_have_text("0")
                expect(values.nth((line + 1) % 3)).to_have_text("0")
            chart.scroll_into_view_if_needed()
            assert chart.evaluate("figure => figure.scrollWidth <= figure.clientWidth")
            page.screenshot(path=tmp_path / "page.png")


def test_new_tool_is_sent_unless_the_user_turned_tools_off(page):
    tools = page.get_by_label("Tools, as JSON")
    tools.fill('[{"name": "tide"}]')
    with page.expect_request(CHAT) as sent:
        talk(page, "Yes.")
    assert sent.value.post_data_json["tools"] == [{"type": "function", "function": {"name": "tide"}}]

    page.get_by_label("Tool use").select_option("")
    tools.fill('[{"name": "moon"}]')
    expect(page.get_by_label("Tool use")).to_have_value("")
    expect(page.get_by_text("these tools are not sent")).to_be_visible()


@pytest.mark.parametrize("width", [360])
def test_slips_in_the_tools_are_named_within_sight(page):
    page.set_viewport_size({"width": 360, "height": 560})
    slips = {
        'tide.port has the type "strng"': {"parameters": {"properties": {"port": {"items": {"type": "strng"}}}}},
        'tide has "input_schema"': {"input_schema": {"type": "object"}},
        'tide requires "prot"': {"parameters": {"properties": {"port": {}}, "required": ["prot"]}},
    }
    with panel(page, "Setup"):
        for complaint, slip in slips.items():
            page.get_by_label("Tools, as JSON").fill(json.dumps([{"name": "tide", **slip}]))
            expect(page.locator("#tools-fault")).to_contain_text(complaint)
            expect(page.locator("#tools-fault")).to_be_in_viewport(ratio=1)
    say(page, "my draft")
    expect(page.locator("#message-fault")).to_contain_text('tide requires "prot"')


def test_lone_sample_is_a_dot_that_can_be_seen(page):
    expect(chart_value(page, "Requests")).to_have_text("0")
    talk(page, "Once.")
    expect(chart_value(page, "Time to first token")).not_to_have_text("–")
    paths = page.locator("figure", has_text="Time to first token").locator(".stroke")
    assert paths.evaluate_all(
        "paths => paths.some(path => path.getAttribute('d') && parseFloat(getComputedStyle(path).strokeWidth) >= 6)"
    )
