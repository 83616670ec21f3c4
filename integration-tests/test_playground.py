"""The playground in headless Chromium."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="needs Chromium")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def page(server):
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
