"""The guards as headless Chromium meets them. Every name here resolves to loopback."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="needs Chromium"),
]
ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
STATUS = "([url, options]) => fetch(url, options).then((answer) => answer.status, () => 'blocked')"
POST = {
    "method": "POST",
    "headers": {"content-type": "application/json"},
    "body": '{"inputs": "A", "parameters": {"max_new_tokens": 1}}',
}


@pytest.fixture(scope="module")
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=ARGUMENTS)
        yield browser.new_page()
        browser.close()


def test_a_page_under_a_foreign_name_can_use_the_server_under_neither_name(page, router):
    page.goto(f"http://other.test:{router.base_url.port}/metrics")
    assert page.evaluate(STATUS, [f"{router.base_url}/generate", POST]) == "blocked"
    assert page.evaluate(STATUS, ["/generate", POST]) == 403
    assert page.evaluate(STATUS, ["/info", {"referrerPolicy": "no-referrer"}]) == 403
    page.goto(f"{router.base_url}/metrics")
    assert (
        page.evaluate(STATUS, [f"http://other.test:{router.base_url.port}/generate", POST]) == 200
    )


def test_the_playground_asks_for_the_key_and_leaves_sampling_to_the_model(page, start_router):
    with start_router("byte_level", "--api-key", "Secret") as router:
        router.force(" north")
        page.goto(f"{router.base_url}/playground")
        expect(page.locator("#model")).to_contain_text("API key", timeout=60_000)
        page.get_by_label("API key").fill("Secret")
        page.get_by_label("Most new tokens").fill("2")
        expect(page.locator("#model")).to_contain_text("fake", timeout=60_000)
        page.get_by_label("Message").fill("Hello")
        with page.expect_request("**/v1/chat/completions") as sent:
            page.get_by_label("Message").press("Enter")
        expect(page.locator(".assistant .text")).to_have_text("north north", timeout=60_000)
    assert set(sent.value.post_data_json) == {"messages", "max_tokens", "stream", "stream_options"}
