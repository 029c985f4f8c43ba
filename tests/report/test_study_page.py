"""The report of a whole study, with tuning, test sets and an outside system, in a real browser."""

import json
import re

import pytest
import yaml

from fixtures.simulated import simulate_answers, simulate_run
from qa_dist.cli import main
from qa_dist.data.formats import synthetic
from qa_dist.data.store.encoded_file import get_test_sets
from qa_dist.jobs.local import LocalScheduler
from qa_dist.report.page import write_report
from qa_dist.runs.result_files import write_test_set_files
from qa_dist.storage import write_text
from qa_dist.sweep.sweep_directory import SweepDirectory

pytestmark = pytest.mark.slow

PREFIX = "a-long-name-that-every-variant-of-this-study-has-"
HIDDEN_SIZES = {"tuned": 10, "retuned": 11, "plain": 12, "twin": 13, "weak": 14, "noisy": 15}
DEV_ACCURACIES = {"tuned": 0.9, "retuned": 0.6, "plain": 0.75, "twin": 0.75, "weak": 0.5}
SENTENCES = {"war": " A war began.", "inside": " It was warm toward noon."}


def get_accuracy(config, set_name):
    [name] = [name for name in HIDDEN_SIZES if HIDDEN_SIZES[name] == config.model.hidden_size]
    if name == "noisy":
        return [0.05, 0.7, 0.1][config.train.seed % 3]
    if name == "tuned" and set_name == "news":
        return 0.3
    return DEV_ACCURACIES[name]


def simulate_jobs(scheduler, request, *_):
    for run in map(scheduler.sweep.get_run, request.resources):
        spec = run.read_spec()
        if spec.config.train.lr > 10:
            run.divergence_marker.touch()
            continue
        simulate_run(run, spec, get_accuracy(spec.config, "dev"))
        write_text(run.weights_file, "")
        for name, file in get_test_sets(spec.data).items():
            if (name, spec.config.model.hidden_size) != ("wiki", HIDDEN_SIZES["weak"]):
                answers = simulate_answers(spec, file, get_accuracy(spec.config, name))
                write_test_set_files(run, name, file, answers)


def write_inputs(directory):
    for seed, name in enumerate(["news", "wiki", "dev"]):
        questions = synthetic.generate_questions(100, seed=seed)
        paragraphs = questions["data"][0]["paragraphs"]
        for index, paragraph in enumerate(paragraphs):
            paragraph["context"] += SENTENCES["war" if index < 5 else "inside"]
        (directory / f"{name}.json").write_text(json.dumps(questions))
    entries = [entry for paragraph in paragraphs for entry in paragraph["qas"]]
    answers = {entry["id"]: entry["answers"][0]["text"] for entry in entries[:200]}
    answers |= {entry["id"]: "no idea" for entry in entries[200:]}
    (directory / "llm.json").write_text(json.dumps(answers))
    (directory / "study_parts.py").write_text("from qa_dist.model.attention import Dot")
    variants = {name: {"model.hidden_size": size} for name, size in HIDDEN_SIZES.items()}
    variants["tuned"] |= {
        "model.attention": "study_parts:Dot",
        "model.options.url": "https://SECRET@host/",
    }
    variants["tuned"] |= {"tune": {"space": {"train.lr": [0.125, 1000]}}}
    variants["retuned"] |= {"tune": {"space": {"model.dropout": [0.05, 0.35]}}}
    pairs = [("tuned", "plain"), ("weak", "plain"), ("twin", "plain")]
    grid = {
        "base": "demo",
        "data": {"dev": "dev.json", "evals": {"news": "news.json", "wiki": "wiki.json"}},
        "seeds": [1, 2, 3, 4, 5, 6],
        "margin": 6,
        "model.options.account": "SECRET",
        "tune": {"trials": 2},
        "variants": {PREFIX + name: settings for name, settings in variants.items()},
        "predictions": {"llm": {"dev": "llm.json"}},
        "claims": [{"better": PREFIX + better, "than": PREFIX + than} for better, than in pairs],
    }
    (directory / "grid.yaml").write_text(yaml.safe_dump(grid, sort_keys=False))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    write_inputs(directory := tmp_path_factory.mktemp("study"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalScheduler, "submit_jobs", simulate_jobs)
        patch.chdir(directory)
        patch.syspath_prepend(directory)
        for _ in range(2):  # the trials, and then their seeds
            with pytest.raises(SystemExit, match="0"):
                main(["sweep", "--grid", "grid.yaml", "--out", "sweep", "--no-wait"])
    write_report(SweepDirectory(directory / "sweep"))
    return directory / "sweep/report.html"


def read_text(page, selector):
    return "\n".join(page.locator(selector).all_inner_texts()).replace(PREFIX, "")


def read_names(page):
    return read_text(page, ".leaderboard tbody tr:visible .name").split("\n")


def choose_systems(page, *names):
    for letter, name in zip("ab", names, strict=True):
        value = page.get_attribute(f".choice-{letter} [data-name$='{name}']", "value")
        page.select_option(f".choice-{letter}", value)


def test_each_kind_of_claim_and_a_dev_winner_that_loses_on_a_test_set(page):
    verdicts = read_text(page, ".verdicts li")
    assert verdicts.startswith("The claim that tuned is better than plain is not confirmed on news")
    assert "weak is better than plain is refuted" in verdicts
    assert re.search("twin is better than plain is not supported.*equivalent within 6 F1", verdicts)
    assert re.search("tuned is best on dev, but worse than .* on news", read_text(page, ".caveat"))
    assert page.locator(".test-set").count() == 2


def test_settings_and_unequal_tuning_are_in_view(page):
    assert read_text(page, ".verdicts").count("Only tuned was tuned.") == 1
    settings = read_text(page, ".settings tbody tr:visible").split("\n")
    assert "model.attention=study_parts:Dot" in settings[0]
    assert "train.lr=0.125 (tuned)" in settings[0]
    assert sum("(tuned)" in line for line in settings) == 2
    assert re.search(r"had no tuning: .*plain", read_text(page, "section"))
    assert "diverged" in page.locator(".trials td").all_text_contents()


@pytest.mark.parametrize("width", [375, 1280])
def test_long_names_stay_distinct_and_in_view(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    labels = page.locator(".choice-a option").all_inner_texts()
    assert labels[0] == "1. …tuned"
    assert len({label[3:12] for label in labels}) == len(labels)
    choose_systems(page, "plain", "weak")
    assert read_text(page, ".name-a, .name-b") == "plain\nweak"

    verdict = page.locator(".leaderboard tbody td:nth-child(9)").first
    verdict.evaluate("(cell) => cell.scrollIntoView({inline: 'end'})")
    name = page.locator(".leaderboard .name").first.bounding_box()
    assert 0 <= name["x"] < name["x"] + name["width"] <= verdict.bounding_box()["x"] + 1
    assert re.search(r"\t1k\t2.5 s\t", page.locator(".leaderboard tbody tr").first.inner_text())


def test_answers_differ_by_their_text_and_the_counts_are_true(page):
    choose_systems(page, "plain", "llm")
    different_count = int(page.inner_text(".position").split()[-1])
    pairs = page.evaluate(
        """(count) => Array.from({length: count}, () => {
            document.querySelector(".next").click();
            return [".answer-a", ".answer-b"].map((name) => document.querySelector(name).innerText);
        })""",
        different_count,
    )
    assert pairs
    assert all(first != second for first, second in pairs)
    page.select_option(".mode", "all")
    count = int(page.inner_text(".position").split()[-1])
    assert count > different_count
    assert page.inner_text(".mode [value=all]") == f"all {count} disputed questions on this page"
    assert f"different texts for {count} of the 400 questions" in page.inner_text("section")


def test_an_outside_system_and_a_pending_test_set_are_named(page):
    assert "outside system" in page.locator(".leaderboard tr", has_text="llm").inner_text()
    for text, name in zip(page.locator(".absent").all_inner_texts(), ["news", "wiki"], strict=True):
        assert re.match(f"llm is not in this table: it is an outside system.* {name}", text)
    assert "test set pending" in page.locator(".leaderboard tr", has_text="weak").inner_text()
    assert "40 of 40 runs trained, of which 6 have yet" in page.inner_text(".progress")


def test_verdicts_name_the_best_give_reasons_and_sort_by_strength(page):
    verdicts = read_text(page, ".verdicts li")
    assert "Shown to be worse than tuned: " in verdicts
    assert re.search(r"noisy is \S+ F1 behind but undecided, because its 6 seeds vary", verdicts)
    assert "“+N seeds” estimates" in page.inner_text(".legend")
    page.click(".leaderboard th:nth-child(9)")
    cells = page.locator(".leaderboard tbody td:nth-child(9)").all_inner_texts()
    assert [cell.split()[0] for cell in cells[:3]] == ["best", "undecided", "worse"]
    p_values = [float(cell[9:-1]) for cell in cells[2:]]
    assert p_values == sorted(p_values)


def test_a_private_study_shows_no_papers_scores_and_hides_no_option(page):
    assert "SECRET" not in page.content()
    assert "Paper" not in page.inner_text("body")


def test_the_filter_takes_settings_and_explains_an_empty_table(page):
    page.fill(".filter", "model.attention=study_parts:Dot")
    assert read_names(page) == ["tuned"]
    page.fill(".filter", "cell=gru")  # which all the trained ones share
    assert set(read_names(page)) == set(HIDDEN_SIZES)
    page.fill(".filter", "hidden_size=12")
    assert read_names(page) == ["plain"]
    page.click("summary:has-text('trials')")
    assert read_text(page, ".no-rows:visible") == "No row here matches the filter above."


def test_the_search_matches_whole_words_and_marks_them(page):
    page.select_option(".mode", "all")
    page.fill(".browser input", "WAR")
    assert 0 < int(page.inner_text(".position").split()[-1]) <= 20
    assert page.locator(".example .hit").all_inner_texts() == ["war"]


@pytest.mark.parametrize("width", [375, 1280])
def test_intervals_use_the_width_and_their_labels_have_a_column(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    measure_gap = """(svg) => {
        const texts = [...svg.querySelectorAll("text")];
        const labels = texts.filter((text) => /name|-has-/.test(text.textContent));
        const edge = Math.max(...labels.map((label) => label.getBoundingClientRect().right));
        const marks = [...svg.querySelectorAll("path[clip-path]")];
        return Math.min(...marks.map((mark) => mark.getBoundingClientRect().left)) - edge;
    }"""
    figures = page.locator(".intervals svg:visible").all()
    assert len(figures) == 4
    for figure in figures:
        assert figure.bounding_box()["width"] > 0.75 * width
        assert 0 <= figure.evaluate(measure_gap) < width
