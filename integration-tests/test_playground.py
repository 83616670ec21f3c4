"""The playground in headless Chromium."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from pictures import file_of, picture

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="needs Chromium")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page(request):
    server = request.getfixturevalue(getattr(request, "param", "server"))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page(viewport={"width": 1100, "height": 680})
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(str(server.base_url.join("/playground")))
        page.get_by_label("Temperature").fill("0")
        yield page
        assert all(url.startswith((str(server.base_url), "data:")) for url in requested)
        browser.close()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    expect(page.locator("#send")).to_have_text("Send", timeout=120_000)
    return page.locator(".assistant").last


def test_a_chat_shows_each_answers_speed_and_cached_tokens(page):
    expect(page.locator("#model")).to_contain_text("SmolLM2-135M-Instruct")
    expect(page.get_by_role("button", name="Attach")).to_be_hidden()
    expect(say(page, "What is the capital of France?")).to_contain_text("is Paris.")
    answer = say(page, "And of Italy?")
    expect(answer).to_contain_text("Rome")
    expect(answer.locator(".stats")).to_have_text(
        re.compile(r"[\d.]+ tok/s .* 32 of \d+ prompt tokens cached")
    )

    page.get_by_label("Most new tokens").fill("9000")
    expect(say(page, "Go on.").locator(".error")).to_contain_text("limit of 8192")
    page.get_by_text("New chat").click()
    expect(page.locator("article")).to_have_count(0)


@pytest.mark.parametrize("page", ["vision_server"], indirect=True)
def test_a_picture_is_attached_and_is_cached_for_the_next_question(page):
    def attach(mime="image/png", **files):
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Attach").click()
        chooser.value.set_files(
            [{"name": name, "mimeType": mime, "buffer": own} for name, own in files.items()]
        )

    page.get_by_label("Most new tokens").fill("8")
    attach("audio/wav", voice=b"RIFF")
    expect(say(page, "Who is this?").locator(".error")).to_contain_text("takes no audio")
    expect(page.locator(".user audio")).to_have_count(1)
    attach(broken=b"no picture")
    expect(say(page, "What is this?").locator(".error")).to_contain_text("image 1: it is broken")
    attach(boat=file_of(picture(80, 64, 11)), unwanted=file_of(picture(9, 9)))
    page.get_by_alt_text("unwanted").click()
    expect(say(page, "What is this?").locator(".stats")).to_contain_text(" 0 of 1")
    expect(page.locator(".user").last.locator("img")).to_have_js_property("naturalWidth", 80)
    expect(say(page, "And its colour?").locator(".stats")).to_contain_text(
        re.compile(r" (96|1\d\d) of 1\d\d prompt tokens cached")
    )


def test_markup_from_the_model_and_the_user_stays_text(page):
    markup = '<script>document.title="hit"</script><img src=x onerror="document.title=1">'

    def force_the_output(route):
        body = route.request.post_data_json | {
            "response_format": {"type": "choice", "value": [markup]}
        }
        route.continue_(post_data=json.dumps(body))

    page.route("**/v1/chat/completions", force_the_output)
    expect(say(page, markup).locator(".text")).to_have_text(markup)
    expect(page.locator(".user")).to_have_text(markup)
    expect(page.locator("#log script, #log img")).to_have_count(0)
    assert page.title() == "Outrider playground"
