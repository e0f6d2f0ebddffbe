"""The pages as Chromium shows them."""

import os
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright
from reporting import factory

from keeptune.reporting.run import render_comparison, render_page
from keeptune.runs.records import Budget

MARKUP = (
    "\"'></title></style></svg><script>window.ran = 1</script>"
    '<img src="pixel.png" onerror="window.ran = 1"><iframe src="frame.html"></iframe>{{ 7 * 7 }}&amp;<!--'
)
# Without these, Chromium itself calls home at every start.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PAGES = {
    "report": render_page,
    "comparison": lambda run: render_comparison({"plain": run, run.result.base: run}),
}


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("The browser tests need chromium on PATH (on Debian: apt-get install chromium).")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=QUIET)
        yield chromium
        chromium.close()


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_context(offline=True).new_page()


@pytest.fixture(scope="module")
def page():
    """Of an ordinary run, with a budget."""
    return render_page(factory.run_data(budget=Budget(limit=0.05, outcome="within", passed=True, reasons=[])))


@pytest.fixture
def show(tab, tmp_path):
    def open_file(html):
        path = tmp_path / "report.html"
        path.write_text(html, encoding="utf-8")
        tab.set_viewport_size({"width": 1280, "height": 720})
        tab.goto(path.as_uri())

    return open_file


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2


@pytest.mark.parametrize("kind", PAGES)
def test_markup_in_users_text_is_shown_and_does_nothing(kind, tab, show):
    requests, messages = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: messages.append(message.text))
    # The policy is taken out, so that it cannot hide a failure to escape.
    html, policies = re.subn(r"<meta http-equiv[^>]+>", "", PAGES[kind](factory.saturated(MARKUP)))
    assert policies == 1
    show(html)

    assert tab.evaluate("window.ran") is None
    assert tab.locator("script, img, iframe").count() == 0
    assert (requests, messages) == ([tab.url], [])
    places = [
        "h1",
        ".faults",
        ".budget",
        ".legend",
        ".forest",
        ".generation > .quote",
        ".answers",
        ".settings",
    ]
    if kind == "report":
        places += [".warnings", ".tokens", ".flip > .quote", ".flip dd.bad"]
    for place in places:
        assert MARKUP in tab.locator(place).first.inner_text(), place


def test_the_optional_sections_keep_markup_as_text_and_fit_any_width(tab, show):
    show(re.sub(r"<meta http-equiv[^>]+>", "", render_page(factory.extended(MARKUP))))
    assert tab.locator("script, img, iframe").count() == 0
    for place in "#verdict .notes", "#repair", "#line", "#now-failing", "#lm-eval", "#prompts .answers":
        assert MARKUP in tab.locator(place).first.inner_text(), place
    show(render_page(factory.extended("W" * 300)))
    for width in 320, 700, 1280:
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width


def test_the_policy_would_stop_a_script_and_stops_nothing_of_ours(tab, show, page):
    messages = []
    tab.on("console", lambda message: messages.append(message.text))
    show(page)
    assert messages == []
    show(page.replace("<main>", "<main><script>window.ran = 1</script>"))
    assert tab.evaluate("window.ran") is None


@pytest.mark.parametrize("kind", PAGES)
def test_nothing_overflows_at_any_width(kind, tab, show, page):
    for html in PAGES[kind](factory.saturated("W" * 300)), *[page] * (kind == "report"):
        show(html)
        for width in 320, 375, 700, 880, 1280:
            tab.set_viewport_size({"width": width, "height": 800})
            assert tab.evaluate("document.documentElement.scrollWidth") <= width


def test_small_forgetting_is_readable_beside_large_learning(tab, show, page):
    show(page)
    general = tab.locator("#to-keep tbody", has_text="general")
    zero, dot, limit = (middle(general.locator(mark)) for mark in (".zero", ".dot", ".limit"))
    assert dot - zero > 30
    assert (dot - zero) / (limit - zero) == pytest.approx(0.02 / 0.0488, abs=0.02)  # ln 1.05 = 0.0488
    # The budget binds the built-in probes as a whole, not one by one.
    assert tab.locator("#to-keep tbody:has(.limit) bdi").all_inner_texts() == ["general", "all built-in"]


def test_tokens_are_shaded_and_carry_their_figures(tab, show, page):
    show(page)
    assert tab.locator("#learned .tokens").inner_text() == factory.TUNE
    token = tab.locator("#forgotten [title]", has_text="Canberra")
    assert token.get_attribute("title") == "loss 0.50 → 2.50 (+2.00)"
    colour = "element => getComputedStyle(element).backgroundColor"
    swatches = [swatch.evaluate(colour) for swatch in tab.locator("#forgotten .swatches span").all()]
    assert len(set(swatches)) == 9
    assert token.evaluate(colour) == swatches[-1]


def test_flips_say_what_the_model_now_says(tab, show, page):
    show(page)
    assert tab.locator("#lost dd.bad").all_inner_texts() == ["Sydney", "a line break", "porridge"]
    assert tab.locator("#gained dd").all_inner_texts() == ["the", "Jupiter"]
