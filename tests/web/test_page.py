"""The live page in headless Chromium."""

import http.server
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from blockmark import Keyring, Ledger
from tests.conftest import human_text, marked_text, pieces, require
from tests.ledger.conftest import written
from tests.test_weave import as_text, pooling_key, woven

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@pytest.fixture(scope="module")
def browser():
    require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    expect.set_options(timeout=15_000)
    yield page
    page.close()
    assert errors == []


def test_a_stream_is_watched_as_it_arrives_and_stays_text(page, serve, key):
    api, requested = serve(), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(api.address)
    opening, marked = "😀" * 40 + MARKUP + " " + human_text(1, 400), marked_text(key, 7)
    events = pieces(MARKUP, opening + marked, 100)
    api.post(events[:5])
    page.locator("#streams button", has_text="pending").click()
    expect(page.locator("#detail-reason")).to_contain_text("Still arriving")
    api.post([*events[5:], {"id": "plain", "text": human_text(2)}])
    expect(page.locator("#detail-text")).to_have_text(opening + marked)
    expect(page.locator("#detail-reason")).to_contain_text("The id is 7")
    stream = api.stream(MARKUP)
    ((start, end),) = stream["spans"]
    assert page.locator("#detail-text mark").text_content() == (opening + marked)[start:end]
    expect(page.locator("#curve circle")).to_have_count(len(stream["history"]))
    expect(page.locator("#detail-blocks .marked")).to_have_count(stream["blocks_matched"])
    expect(page.locator("#alerts button")).to_contain_text(MARKUP)
    expect(page.locator("#share-note")).to_have_text("1 flagged, 50% of all")
    for chart in ("traffic", "share", "ratios"):
        expect(page.locator(f"#{chart} rect.marked")).to_have_count(1)
    assert (page.locator("img, b").count(), page.title()) == (0, "Blockmark")
    assert all(url.startswith(api.address) for url in requested)


def test_an_alert_is_settled_in_place_with_its_account_and_changes(page, serve, keyring, tmp_path):
    api = serve()
    with Ledger(tmp_path / "state" / "ledger.sqlite") as ledger:
        words = written(keyring, ledger, MARKUP, 120).split()
    page.goto(api.address)
    api.post({"id": "a", "text": " ".join([*words[:40], "nevermore", *words[40:80], *words[81:]])})
    expect(page.locator("#alerts button")).to_contain_text(f"{MARKUP}, altered")
    expect(page.locator("#detail-reason")).to_contain_text(f"The account is {MARKUP}. Altered")
    expect(page.locator("#detail-text del")).to_have_text("nevermore")
    expect(page.locator("#detail-text ins")).to_have_count(1)
    assert page.locator("img, b").count() == 0


def test_a_pasted_text_is_checked_behind_the_token(page, serve, key):
    page.goto(serve(token="a-long-enough-token").address)
    page.fill("#token", "a-long-enough-token")
    page.click("#login button")
    expect(page.locator("#status")).to_contain_text("Live")
    for text, reason in ((marked_text(key, 9), "The id is 9"), (human_text(1), "No mark"), ("hi", "too few")):
        page.fill("#paste-text", text)
        page.click("#paste button")
        expect(page.locator("#detail-reason")).to_contain_text(reason)


def test_another_sites_page_can_neither_post_nor_read(page, serve):
    api = serve()

    class Blank(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Blank) as other:
        threading.Thread(target=other.serve_forever).start()
        try:
            page.goto(f"http://localhost:{other.server_port}/")
            script = """async (address) => {
                const body = JSON.stringify({id: "forged", text: "x"});
                await fetch(`${address}/v1/events`, {method: "POST", mode: "no-cors", body}).catch(() => {});
                return fetch(`${address}/v1/summary`).then(() => "read", () => "blocked");
            }"""
            assert page.evaluate(script, api.address) == "blocked"
        finally:
            other.shutdown()
    assert api.stream("forged") is None


def test_a_flagged_author_is_shown(page, serve, tmp_path):
    api, weave = serve(), pooling_key()
    Keyring([weave]).save(tmp_path / "keys.json")
    api.service.wait_for("reloaded")
    api.post([{"author": MARKUP, "text": as_text(woven(weave, 41, 14, seed=seed))} for seed in range(10)])
    page.goto(api.address)
    page.locator("#alerts button", has_text=f"Author {MARKUP}").click()
    expect(page.locator("#detail-reason")).to_contain_text("in 10 posts. The id is 41")
    expect(page.locator("#curve circle")).to_have_count(10)
