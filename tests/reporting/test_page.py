"""The page in a real browser."""

import shutil

import pytest

from ddw.layout import Project
from ddw.project.reports import mark_outdated

pytestmark = pytest.mark.slow

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def page(browser, good, good_report):
    """Fails its test if the page logs anything, or asks for anything but itself."""
    page, noise, address = browser.new_page(), [], (good / "report.html").as_uri()
    page.on("console", lambda message: noise.append(message.text))
    page.on("pageerror", lambda error: noise.append(str(error)))
    page.on("request", lambda request: noise.append(request.url))
    page.goto(address)
    yield page
    page.close()
    assert [line for line in noise if not line.startswith("data:")] == [address]


def test_a_files_name_stays_text(page):
    assert page.inner_text("h1") == "Supported by the data"
    assert page.inner_text(".name").startswith('<b>&"x')
    assert '/<b>&"x.mrc' in page.inner_text(".tomogram dl")
    assert page.locator("b").all_inner_texts() == ["XY", "XZ", "YZ"]


def test_the_rise_of_a_priors_loss_is_explained(page):
    assert "A rise early in the fitting loss is normal" in page.inner_text("body")


def test_the_controls_change_the_picture(page):
    plane = page.locator(".plane").first
    frame, seen = plane.locator(".frame"), []
    for act in (
        lambda: page.fill(".split", "0"),
        lambda: page.fill(".split", "100"),
        lambda: plane.locator(".depth").fill("0"),
        lambda: frame.click(position={"x": frame.bounding_box()["width"] / 4, "y": 20}),
    ):
        act()
        seen.append(frame.screenshot())
    assert len(set(seen)) == 4
    assert page.input_value(".split") == "25"
    assert plane.locator("output").inner_text() == "z = 1"
    assert plane.locator(".mask").is_visible()
    page.uncheck(".show-mask")
    assert plane.locator(".mask").is_hidden()
    plain = frame.screenshot()
    page.check(".show-doubt")
    assert plane.locator(".doubt").is_visible()
    page.uncheck(".show-doubt")
    page.check(".show-raw")
    assert frame.screenshot() != plain
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_fits_and_its_scale_bar_is_true(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    frame, bar = (page.locator(name).first for name in (".frame", ".scale"))
    nanometres = 80 * 1.25 * bar.bounding_box()["width"] / frame.bounding_box()["width"]
    assert bar.inner_text() == f"{nanometres:.0f} nm"


def test_an_outdated_report_is_still_whole_under_its_notice(browser, good, good_report, tmp_path):
    shutil.copy(good / "report.html", tmp_path)
    for _ in range(2):
        mark_outdated(Project(tmp_path))
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    report = page.frame_locator("iframe")
    assert page.inner_text("h1") == "Out of date"
    assert report.locator(".name").inner_text().startswith('<b>&"x')
    assert report.locator(".plane output").first.inner_text().startswith("z = ")
