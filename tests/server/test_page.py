"""The chat page, in a real browser."""

import base64
import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import lmcast
from tests.checkpoints import editing_json
from tests.reciting import CUE, REPORT
from tests.serving import serving
from tests.vision import random_image

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
CODE = "if a < b:\n    print('<i>')\n"
MARKDOWN = (
    f"# Title\n\n**Strong** {MARKUP} ![cat](http://127.0.0.1:9/cat.png) [run](javascript:alert(1))"
    f"\n\n- one\n- two\n\n| a | b |\n|--:|---|\n| 1 | 2 |\n\n```python\n{CODE}```"
)
SLOW = {"max_tokens": -1, "ignore_eos": True, "n": 8}  # an answer that takes long to end


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        assert "CI" not in os.environ
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def server(built, reciter, tmp_path_factory):
    source = shutil.copytree(reciter.parent / "source", tmp_path_factory.mktemp("own") / "source")
    with editing_json(source / "generation_config.json") as config:
        config |= {"do_sample": True, "temperature": 0.6, "top_k": 20}
    thinker = lmcast.compile(source, source.parent / "bundle", quant="f32")
    models = thinker, built("idefics3", "f32", chunk=50), "-a", "thinker", "-a", "seer"
    with serving(*models, "--max-body", "1MB", key=None) as server:
        yield server


class Chat:
    """A page, with the requests that it has sent. `answer` decides the fate of the next."""

    def __init__(self, page, url):
        self.page, self.sent, self.held, self.answer = page, [], [], {}
        self.text, self.alert = page.get_by_label("Message"), page.get_by_role("alert")
        self.answers, self.attached = page.locator(".assistant"), page.locator("#attachments img")
        page.route("**/completions", self._route)
        page.goto(url)

    def _route(self, route):
        self.sent.append(route.request.post_data_json)
        if callable(self.answer):
            self.answer(route)
        else:
            route.continue_(post_data=self.sent[-1] | self.answer)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def choose(self, model):
        self.page.get_by_label("Model", exact=True).select_option(model)

    def say(self, text, waits=True):
        count = len(self.sent)
        self.text.fill(text)
        self.button("Send").click()
        while len(self.sent) == count:
            self.page.wait_for_timeout(10)
        if waits:
            expect(self.button("Stop")).to_be_hidden()

    def reload(self):
        self.page.wait_for_timeout(100)  # for the browser to finish storing
        self.page.reload()


@pytest.fixture
def visit(browser, server):
    """A function that opens the page in a new profile. A script's error fails the test."""
    contexts, errors = [], []

    def open_page(url=server.url, **options):
        contexts.append(context := browser.new_context(**options))
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("request", lambda r: r.url.startswith(url) or errors.append(r.url))
        return Chat(context.new_page(), url)

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []


@pytest.fixture
def chat(visit):
    chat = visit(permissions=["clipboard-read", "clipboard-write"])
    expect(chat.page.get_by_label("Model", exact=True)).to_have_value("thinker")
    return chat


@pytest.fixture
def photo(tmp_path):
    random_image(30, 21).save(path := tmp_path / "small.png")
    return path


def streaming(*texts, end="data: [DONE]\n\n"):
    chunks = ({"choices": [{"delta": {"content": text}}]} for text in texts)
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + end
    return lambda route: route.fulfill(body=body, content_type="text/event-stream")


def test_markdown_is_shown_and_code_is_copied_but_no_text_becomes_markup_or_loads(chat):
    chat.answer = streaming(*re.findall(".{1,7}", MARKDOWN, re.S))
    chat.say(MARKUP)
    shown = chat.answers.locator(".markdown")
    expect(shown.locator("h1, strong, li, td")).to_have_text(
        ["Title", "Strong", "one", "two", "1", "2"]
    )
    expect(shown).to_contain_text(MARKUP)
    expect(chat.page.locator(".said")).to_have_text(MARKUP)
    assert chat.page.locator("#log :is(img, b, i), nav b").count() == 0
    assert [link.inner_text() for link in shown.locator("a").all()] == ["cat"]
    shown.get_by_role("button", name="Copy").click()
    expect(chat.button("Copied")).to_be_visible()
    assert (chat.page.evaluate("navigator.clipboard.readText()"), chat.page.title()) == (
        CODE,
        "lmcast",
    )


def test_a_thought_is_folded_away_and_is_sent_back(chat):
    chat.say(CUE)
    expect(chat.answers.locator(".markdown")).to_have_text(REPORT)
    expect(chat.answers.locator("small")).to_contain_text("tokens/s")
    expect(thought := chat.page.get_by_text("Done, then.")).to_be_hidden()
    chat.page.get_by_text("Thought", exact=True).click()
    expect(thought).to_be_visible()
    chat.say("More")
    assert chat.sent[1]["messages"][1]["reasoning_content"] == "Done, then."


def test_the_settings_start_from_the_models_own_and_reach_the_request(chat):
    chat.button("Settings").click()
    expect(temperature := chat.page.get_by_label("Temperature")).to_have_value("0.6")
    chat.page.get_by_label("System prompt").fill("Be brief.")
    chat.page.get_by_label("Most tokens").fill("2")
    chat.say("Hi")
    (sent,) = chat.sent
    assert (sent["temperature"], sent["top_k"], sent["max_tokens"]) == (0.6, 20, 2)
    assert sent["messages"][0] == {"role": "system", "content": "Be brief."}
    expect(chat.answers).to_contain_text("cut off at the most tokens")
    chat.choose("seer")
    expect(temperature).to_have_value("0.8")


def test_chats_and_a_draft_survive_a_reload_and_are_listed(chat, photo):
    chat.answer = streaming("Yes")
    chat.say("First")
    chat.button("New chat").click()
    chat.choose("seer")
    chat.say("Second")
    chat.page.get_by_label("Images").set_input_files(photo)
    expect(chat.attached).to_have_count(1)
    chat.text.fill("Unsent")
    chat.reload()
    expect(chat.page.locator("nav .title")).to_have_text(["Second", "First"])
    expect(chat.text).to_have_value("Unsent")
    expect(chat.attached).to_have_count(1)
    chat.button("First").click()
    expect(chat.page.locator(".said, .markdown")).to_have_text(["First", "Yes"])
    chat.page.once("dialog", lambda dialog: dialog.accept())
    chat.button("Delete chat").first.click()
    chat.reload()
    expect(chat.page.locator("nav .title")).to_have_text(["First"])


def test_a_second_tab_erases_no_turn_of_the_first(chat, server):
    chat.answer = streaming("Yes")
    chat.say("First")
    chat.page.wait_for_timeout(100)
    other = Chat(chat.page.context.new_page(), server.url)
    expect(other.answers).to_have_count(1)
    chat.say("Second")
    other.text.fill("A draft")
    other.button("New chat").click()
    chat.reload()
    expect(chat.page.locator(".said")).to_have_text(["First", "Second"])
    expect(chat.page.locator("nav .title")).to_have_count(2)


def test_a_message_is_edited_and_an_answer_made_again_and_later_turns_are_kept(chat):
    chat.answer = streaming("Old")
    chat.say("One")
    chat.say("Two")
    chat.answer = streaming("New")
    chat.button("Regenerate").last.click()
    expect(turns := chat.page.locator(".said, .markdown")).to_have_text(
        ["One", "Old", "Two", "New"]
    )

    chat.button("Edit").first.click()
    chat.page.get_by_label("Edited text").fill("Uno")
    chat.answer = lambda route: route.abort()
    chat.button("Save").click()
    expect(chat.alert).to_contain_text("may have stopped")
    expect(chat.page.get_by_label("Edited text")).to_have_value("Uno")
    chat.answer = streaming("Nuevo")
    chat.button("Save").click()
    expect(turns).to_have_text(["Uno", "Nuevo"])
    chat.button("Before a change: One").click()
    expect(turns).to_have_text(["One", "Old", "Two", "New"])


def test_progress_shows_and_neither_a_double_click_nor_an_early_stop_loses_the_question(
    chat, photo
):
    chat.choose("seer")
    chat.answer = chat.held.append
    chat.page.get_by_label("Images").set_input_files(photo)
    chat.text.fill("What is this?")
    chat.button("Send").dblclick()
    expect(chat.page.get_by_role("status")).to_have_text("Reading the prompt… 1 s")
    chat.text.fill("And this?")
    chat.button("Stop").click()
    expect(chat.text).to_have_value("What is this?\n\nAnd this?")
    expect(chat.attached).to_have_count(1)
    assert len(chat.sent) == 1 and chat.answers.count() == 0


def test_an_answer_that_is_stopped_or_cut_keeps_its_words_and_says_so(chat):
    chat.answer = SLOW
    chat.say(CUE, waits=False)
    expect(chat.answers.locator(".markdown")).to_contain_text("say")
    chat.button("Stop").click()
    expect(chat.answers).to_contain_text("You stopped this answer.")
    chat.answer = streaming("Half an ans", end='data: {"choi')
    chat.say("Again")
    expect(chat.alert).to_contain_text("connection to the server was lost")
    chat.reload()
    expect(chat.answers.last).to_contain_text(re.compile("Half an ans.*was cut off"))


def test_a_server_that_dies_in_mid_answer_is_named_in_plain_words(visit, reciter):
    with serving(reciter, key=None, status=-9) as server:
        (chat := visit(server.url)).answer = SLOW
        chat.say(CUE, waits=False)
        expect(chat.answers.locator(".markdown")).to_contain_text("say")
        server.process.kill()
    expect(chat.answers).to_contain_text("was cut off")
    expect(chat.alert).to_contain_text("It may have stopped")
    chat.say("Hello?")
    expect(chat.alert).to_contain_text("The server does not answer")
    expect(chat.text).to_have_value("Hello?")


@pytest.mark.parametrize("status", [200, 502])
def test_a_proxys_page_is_named_for_what_it_is(chat, status):
    chat.answer = lambda route: route.fulfill(status=status, body=MARKUP, content_type="text/html")
    chat.say("Hi")
    expect(chat.alert).to_contain_text(
        f"A proxy answered in place of the server, with the status {status}"
    )
    expect(chat.text).to_have_value("Hi")


def test_old_turns_are_dropped_with_a_notice_when_the_context_is_full(chat, photo):
    chat.choose("seer")
    chat.answer = streaming("Fine. " * 40)
    for turn in range(3):
        chat.say(f"Turn {turn}. " * 10)
    chat.answer = {"max_tokens": 1}
    chat.say("?")
    expect(chat.page.locator("#log")).to_contain_text("the turns above were dropped")
    assert chat.sent[-1]["messages"][-1]["content"] == "?" and len(chat.sent[-1]["messages"]) < 7
    expect(chat.answers).to_have_count(4)

    chat.page.get_by_label("Images").set_input_files(photo)
    chat.say("x" * 700)  # this alone is too long
    expect(chat.alert).to_contain_text("too long")
    expect(chat.text).to_have_value("x" * 700)
    expect(chat.attached).to_have_count(1)
    chat.button("New chat").click()
    expect(chat.alert).to_be_empty()
    expect(chat.attached).to_have_count(0)


def test_images_are_pasted_and_dropped_and_a_bad_one_is_named(chat, photo, tmp_path):
    def give(kind, name):
        script = """([kind, name, data]) => {
            const given = new DataTransfer();
            const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt());
            given.items.add(new File([bytes], name, { type: "image/png" }));
            const Event = kind === "paste" ? ClipboardEvent : DragEvent;
            const fields = { clipboardData: given, dataTransfer: given, bubbles: true };
            document.getElementById("text").dispatchEvent(new Event(kind, fields));
        }"""
        chat.page.evaluate(script, [kind, name, base64.b64encode(photo.read_bytes()).decode()])

    give("drop", "early.png")
    expect(chat.alert).to_contain_text("early.png was not attached: this model reads only text")
    chat.choose("seer")
    give("paste", "pasted.png")
    give("drop", "dropped.png")
    (tmp_path / "notes.png").write_text("No image")
    (tmp_path / "huge.png").write_bytes(bytes(900_000))
    chat.page.get_by_label("Images").set_input_files(
        [tmp_path / "notes.png", tmp_path / "huge.png", photo]
    )
    expect(chat.alert).to_contain_text(
        re.compile("notes.png is not an image.*huge.png is too large", re.S)
    )
    chat.button("Remove small.png").click()
    chat.answer = {"max_tokens": 1}
    chat.say("Compare")
    assert [part["type"] for part in chat.sent[0]["messages"][0]["content"]].count("image_url") == 2
    expect(chat.page.locator("#log img")).to_have_count(2)


def test_the_key_is_asked_for_first_and_a_wrong_one_is_named(visit, reciter):
    with serving(reciter, key="secret") as server:
        chat = visit(server.url)
        expect(key := chat.page.get_by_label("API key")).to_be_focused()
        for typed, message in (("wröng€", "refused that API key"), ("secret", re.compile("^$"))):
            key.fill(typed)
            key.press("Enter")
            expect(chat.alert).to_contain_text(message)
        expect(key).to_be_hidden()
        chat.reload()
        chat.say(CUE)
        expect(chat.answers).to_contain_text(REPORT)


def test_on_a_phone_every_button_can_be_tapped(visit, photo):
    chat = visit(viewport={"width": 360, "height": 640}, has_touch=True, is_mobile=True)
    chat.choose("seer")
    chat.answer = streaming(MARKDOWN)
    chat.say("Hi")
    chat.page.get_by_label("Images").set_input_files(photo)
    for opener in ("Settings", "Chats"):
        chat.button(opener).tap()
        for control in chat.page.locator(":is(button, select, input):visible").all():
            box = control.bounding_box()
            assert min(box["width"], box["height"]) >= 44 and box["x"] + box["width"] <= 360
        clipped = "buttons => buttons.filter(b => b.scrollWidth > b.clientWidth).length"
        assert chat.page.locator("header button").evaluate_all(clipped) == 0
    chat.button("Hi").tap()
    expect(chat.page.get_by_role("navigation")).to_be_hidden()
