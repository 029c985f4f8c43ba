"""report.html in a real browser, on sweeps with simulated answers."""

import json
import re

import pytest
import yaml
from playwright.sync_api import expect

from fixtures.simulated import simulate_sweep
from qa_dist.config.site import Site
from qa_dist.data.formats import synthetic
from qa_dist.report.page import write_report
from qa_dist.sweep.sweep_directory import SweepDirectory

pytestmark = pytest.mark.slow

NAME_TO_ESCAPE = "<script>alert(1)</script> & $é$"
MARKUP = "🎉 </script><img src=x onerror=alert(1)> &amp; =cmd() "


def build_report(directory, grid, get_accuracy):
    dev = synthetic.generate_questions(60, seed=2, unanswerable=True)
    for paragraph in dev["data"][0]["paragraphs"]:
        paragraph["context"] = MARKUP + paragraph["context"]
        for answer in (answer for entry in paragraph["qas"] for answer in entry["answers"]):
            answer["answer_start"] += len(MARKUP)
    (directory / "dev.json").write_text(json.dumps(dev))
    grid = {"base": "demo", "data.dev": "dev.json", "seeds": [1, 2]} | grid
    (directory / "grid.yaml").write_text(yaml.safe_dump(grid, sort_keys=False))
    simulate_sweep(directory / "grid.yaml", directory, get_accuracy, Site())
    write_report(SweepDirectory(directory))
    return directory / "report.html"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """16 configurations, of which the number of layers matters most, and one is unfinished."""

    def get_accuracy(config):
        model = config.model
        if (model.cell, model.modeling_layers, model.dropout) == ("gru", 0, 0.3):
            return 0.99 if config.train.seed == 1 else None
        return 0.4 + 0.3 * model.modeling_layers + 0.1 * (model.cell == "lstm")

    grid = {
        "variants": {NAME_TO_ESCAPE: {"model.cell": "lstm"}, "plain": {}},
        "axes": {"model.modeling_layers": [0, 1], "model.dropout": [0.1, 0.15, 0.2, 0.3]},
        "claims": [{"better": "plain*=1 *0.2", "than": "plain*=0 *0.2"}],
    }
    return build_report(tmp_path_factory.mktemp("report"), grid, get_accuracy)


def read_column(page, number):
    return page.locator(f".leaderboard tbody tr:visible td:nth-child({number})").all_inner_texts()


def test_it_opens_with_the_verdicts_and_marks_them_provisional(page):
    claim, best, unfinished = page.locator(".verdicts li").all_inner_texts()[:3]
    assert "better than plain modeling_layers=0 dropout=0.2 is confirmed." in claim
    assert best.startswith(NAME_TO_ESCAPE)
    assert "highest F1 among those that have finished" in best
    assert re.match(r"plain \S+=0 dropout=0.3 is higher so far, with 9\d", unfinished)
    assert "not started" in page.locator(".leaderboard tbody tr").last.inner_text()
    assert "An axis is unbalanced if" in page.inner_text("section")
    assert read_column(page, 9)[0] == "best (provisional)"
    assert {"AvNA", "NLL", "Share of variation"} <= set(page.locator("dt").all_inner_texts())


def test_the_keyboard_sorts_and_reaches_the_answers(page):
    def press_tab_until(selector):
        for _ in range(100):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab does not reach {selector}")

    press_tab_until(".leaderboard th:nth-child(4) button")
    page.keyboard.press("Enter")
    ascending = read_column(page, 4)
    assert ascending == sorted(ascending, key=float)
    page.keyboard.press("Enter")
    assert read_column(page, 4) == ascending[::-1]
    press_tab_until(".choice-b")
    page.keyboard.press("ArrowDown")
    assert page.input_value(".choice-b") == "2"
    press_tab_until(".next")
    page.keyboard.press("Enter")
    assert page.inner_text(".position").startswith("2 of")


@pytest.mark.parametrize("width", [390, 1280])
def test_it_fits_the_window_with_legible_figures(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    get_pixels = """(text) =>
        parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a"""
    assert (
        page.locator("svg:visible text").evaluate_all(
            f"(all) => Math.min(...all.map({get_pixels}))"
        )
        >= 11
    )
    if width == 1280:
        assert page.locator(".scroll").evaluate_all(
            "(all) => all.every((e) => e.scrollWidth <= e.clientWidth)"
        )


def test_no_two_labels_of_a_figure_overlap(page):
    count_overlaps = """(svg) => {
        const boxes = [...svg.querySelectorAll("text")].map((text) => text.getBoundingClientRect());
        return boxes.flatMap((a, i) => boxes.slice(0, i).filter((b) =>
            a.left < b.right && b.left < a.right &&
            a.top + 4 < b.bottom && b.top + 4 < a.bottom)).length;
    }"""
    overlap_counts = [
        figure.evaluate(count_overlaps) for figure in page.locator("svg:visible").all()
    ]
    assert overlap_counts == [0] * 9


def test_the_best_curve_is_on_top_and_any_curve_can_be_isolated(page):
    curves = page.locator(".curves svg").first.locator("[data-series]")
    assert (curves.count(), curves.last.get_attribute("data-series")) == (16, "0")
    page.locator(".highlight").last.select_option("13")
    assert curves.last.get_attribute("data-series") == "13"
    assert page.locator(".curves svg").first.locator(".dimmed").count() == 15
    page.click(".curve-values summary")
    assert page.inner_text(".subject") == read_column(page, 2)[13]
    assert page.locator(".curve-values tbody tr").count() == 30
    assert "its F1 can be above every point" in page.inner_text("section")


def test_the_heat_map_has_the_axes_that_matter_and_the_rows_of_the_effects(page):
    assert page.inner_text(".heat-map caption").startswith(
        "F1 by model.modeling_layers (rows) and variant"
    )
    lstm, gru = map(float, page.locator(".heat-map tr:nth-child(2) td").all_inner_texts())
    effect = page.locator(".effects tr", has_text="model.modeling_layers").locator("td").nth(2)
    assert float(effect.inner_text()) == pytest.approx((4 * lstm + 3 * gru) / 7, abs=0.06)


def test_the_filter_matches_whole_values_and_survives_going_back(page):
    page.fill(".filter", "plain dropout=0.1")
    expected = [f"plain modeling_layers={count} dropout=0.1" for count in (1, 0)]
    assert read_column(page, 2) == expected
    page.goto("about:blank")
    page.go_back()
    expect(page.locator(".leaderboard tbody tr:visible .name")).to_have_text(expected)
    page.fill(".filter", "zzz")
    assert page.inner_text(".filter-status") == "No configuration matches."
    page.fill(".browser input", "zzz")
    assert page.inner_text(".position") == "No question matches."


def test_any_two_configurations_show_where_one_is_right_with_both_spans(page):
    assert page.locator(".choice-a option").count() == 16
    page.select_option(".choice-b", "14")
    page.select_option(".mode", "a")
    for _ in range(5):
        assert "right" in page.inner_text(".score-a")
        assert "wrong" in page.inner_text(".score-b")
        assert page.inner_text(".passage").startswith(MARKUP)
        for span, answer in ("gold", "golds"), ("span-a", "answer-a"), ("span-b", "answer-b"):
            marked = "".join(page.locator(f".passage .{span}").all_inner_texts())
            assert (marked or "(no answer)") == page.inner_text(f".{answer}")
        page.click(".next")
    red, green, blue = json.loads(
        page.locator(".span-a").first.evaluate(
            "(e) => `[${getComputedStyle(e).borderTopColor.slice(4, -1)}]`"
        )
    )
    assert red < max(green, blue)


def test_no_row_is_green_if_none_beats_abstaining_and_short_times_show(page, tmp_path):
    page.goto(
        build_report(tmp_path, {"axes": {"model.cell": ["gru", "lstm"]}}, lambda _: 0).as_uri()
    )
    assert page.locator(".leading").count() == 0
    assert "does better than never answering" in page.inner_text(".verdicts")
    assert page.locator(".cost td:nth-child(4)").all_text_contents() == ["2.5 s"] * 2
