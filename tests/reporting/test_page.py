"""The page in a real browser."""

import shlex
import shutil

import pytest

from ddw.formats.names import is_named
from ddw.layout import Project
from ddw.project.reports import mark_outdated
from ddw.project.results import read_results
from ddw.project.table import Row
from ddw.reporting.pictures import Detail, draw
from ddw.reporting.rendering import render
from ddw.settings.export import ExportSettings
from ddw.tomograms.opening import reopen

pytestmark = pytest.mark.slow

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]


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
    assert set(page.locator("b").all_inner_texts()) == {"XY", "XZ", "YZ"}


def test_the_controls_change_the_overview(page):
    plane = page.locator(".plane").first
    before = plane.locator(".frame").screenshot()
    plane.locator(".depth").fill("0")
    assert plane.locator(".frame").screenshot() != before
    assert plane.locator("output").inner_text() == "z = 1"
    assert plane.locator(".mask").is_visible()
    page.uncheck(".show-mask")
    assert plane.locator(".mask").is_hidden()
    page.check(".show-doubt")
    assert plane.locator(".doubt").is_visible()
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")


def test_a_place_has_every_voxel_and_before_and_after_zoom_together(page):
    sizes = (
        "[...document.querySelectorAll('.pair img')].map(i => [i.naturalHeight, i.naturalWidth])"
    )
    assert page.evaluate(sizes) == [[64, 80]] * 2 + [[40, 80]] * 2
    frames = page.locator(".pair .frame")

    def corners():
        """Of the XY pictures, from their frames."""
        pairs = [
            (frames.nth(n).bounding_box(), frames.nth(n).locator("img").bounding_box())
            for n in (0, 1)
        ]
        return [round(image["x"] - frame["x"]) for frame, image in pairs]

    frames.first.dblclick(position={"x": 100, "y": 50})
    assert page.input_value(".zoom") == "2" and corners() == pytest.approx([-100] * 2, abs=2)
    box = frames.first.bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + 60, box["y"] + 50, steps=4)
    page.mouse.up()
    assert corners() == pytest.approx([-140] * 2, abs=2)
    bar = frames.first.locator(".scale")
    assert (
        bar.inner_text() == f"{80 * 1.25 / 2 * bar.bounding_box()['width'] / box['width']:.0f} nm"
    )


HOSTILE = ["</script><img src=x>", "a'; rm b $(c)", "x,[1]*", "-{{ 1 }}"]


@pytest.fixture(scope="module")
def crowded(browser, good, good_report, tmp_path_factory):
    """500 rows, each with the small pictures that it gets among so many."""
    (result,), one = read_results(Project(good)), good_report["tomograms"][0]
    tomogram = reopen(result.tomogram, good).measured()
    pictures = draw(tomogram, result, None, Detail.for_count(500))
    rows = [
        Row(
            name=name,
            status="supported",
            thickness_nm=7 * n % 499,
            wedge_score=n / 100 - 1,
            result=f"/{n}",
        )
        for n, name in enumerate(HOSTILE + [f"TS_{n}" for n in range(495)])
    ]
    document = good_report | {"tomograms": [one | {"output": row.result} for row in rows]}
    rows.append(Row(name="blank", status="skipped", note="<i>It is blank.</i>"))
    path = tmp_path_factory.mktemp("crowded") / "report.html"
    path.write_bytes(render(document, rows, [pictures] * 499, good, ""))
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.set_default_timeout(200_000)  # on a busy machine; a test bounds the CPU time
    page.goto(path.as_uri())
    yield page
    page.close()
    assert not errors and path.stat().st_size < 30e6


def names(page):
    return page.locator("tbody tr:not([hidden]) .name").all_text_contents()


def test_many_rows_are_sorted_and_filtered(crowded):
    assert names(crowded)[:4] == HOSTILE and len(names(crowded)) == 500
    assert crowded.inner_text("h2").endswith("first: 499 supported, 1 skipped")
    assert crowded.locator("td img").count() == 499 and crowded.locator(".viewer").count() == 1
    for title, firsts in (("thickness", (HOSTILE[0], "TS_281")), ("wedge", (HOSTILE[0], "TS_494"))):
        for first in firsts:
            crowded.click(f"th button:has-text('{title}')")
            assert (names(crowded)[0], names(crowded)[-1]) == (first, "blank")
    crowded.click("th button:has-text('name')")
    crowded.fill("#filter", "ts_4")
    assert names(crowded)[:3] == ["TS_4", "TS_40", "TS_41"]
    assert crowded.inner_text("#count") == "106 of 500"
    crowded.click("tbody tr:not([hidden]) .name")
    crowded.click("#next")
    assert crowded.inner_text("#shown h2") == "TS_40: supported"
    crowded.fill("#filter", "")
    crowded.select_option("#status", "skipped")
    crowded.click("tbody tr:not([hidden]) .name")
    assert names(crowded) == ["blank"]
    assert crowded.inner_text(".tomogram").strip() == "<i>It is blank.</i>"
    crowded.select_option("#status", "")


def test_many_rows_stay_quick(crowded):
    session = crowded.context.new_cdp_session(crowded)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    crowded.click("th button:has-text('rank')")
    crowded.click("tbody .name")
    metrics = session.send("Performance.getMetrics")["metrics"]
    assert 0 < next(one["value"] for one in metrics if one["name"] == "TaskDuration") < 2


def test_the_copied_list_names_the_marked_tomograms_in_a_shell(crowded):
    for name in [*HOSTILE, "TS_1"]:
        crowded.locator(".mark").nth(names(crowded).index(name)).check()
    crowded.select_option("#option", "--leave-out")
    crowded.click("#copy")
    crowded.press("#filter", "Control+v")
    pasted = crowded.input_value("#filter")
    crowded.fill("#filter", "")
    (word,) = shlex.split(pasted)
    option, listed = word.split("=", 1)
    words = ExportSettings(project_dir="p", to="warp", output_dir="o", leave_out=listed).leave_out
    named = [name for name in names(crowded) if any(is_named(name, [], one) for one in words)]
    assert (option, sorted(named)) == ("--leave-out", sorted([*HOSTILE, "TS_1"]))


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
