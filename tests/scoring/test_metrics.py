import json
from typing import get_args

import pytest

from qa_dist.config.schema import Scoring
from qa_dist.scoring.metrics import SCORERS
from tests.helpers import get_cli_error, invoke_cli


@pytest.mark.parametrize(
    ("prediction", "golds", "exact", "f1"),
    [
        ("The  Oak!", ["oak"], 1, 1),
        ("old old oak", ["elm", "an old oak tree"], 0, 2 / 3),
        ("", [], 1, 1),
        ("oak", [], 0, 0),
        ("", ["oak", "the"], 0, 0),
        (None, [], 0, 0),
    ],
)
def test_score_answer_returns_exact_match_and_f1(prediction, golds, exact, f1):
    assert SCORERS["squad"].score_answer(prediction, golds)[:2] == pytest.approx((exact, f1))


@pytest.mark.parametrize(
    ("scoring", "prediction", "gold", "exact", "f1"),
    [
        ("korquad", "《청산》(시집)", "청산 시집", 1, 1),
        ("korquad", "청산시집", "청산 시집", 0, 1),
        ("mlqa-en", "“The” oak", "oak", 1, 1),
        ("mlqa-en", "a", "the", 1, 0),
        ("mlqa-es", "¿la casa?", "una casa roja", 0, 2 / 3),
        ("mlqa-vi", "chiếc xe", "xe", 1, 1),
        ("mlqa-ar", "الكتاب،", "كتاب", 1, 1),
        ("mlqa-hi", "दिल्ली।", "नई दिल्ली", 0, 2 / 3),
        ("mlqa-zh", "1987年", "1987 年5月", 0, 2 / 3),
        ("jsquad", "Tokyo  タワー。", "tokyo タワー", 1, 1),
        ("jsquad", "a b", "ab", 0, 4 / 5),
        ("cmrc", "《Oak》（北港）", "oak北港", 1, 1),
        ("cmrc", "北港 old oak", "北港old oak", 0, 1),
        ("cmrc", "1,200.5元", "1,200.5", 0, 2 / 3),
        ("characters", "東京タワー。", "タワー", 0, 3 / 4),
    ],
)
def test_each_scorer_has_its_own_normalization(scoring, prediction, gold, exact, f1):
    assert SCORERS[scoring].score_answer(prediction, [gold])[:2] == pytest.approx((exact, f1))


def test_the_schema_lists_every_scorer():
    assert set(get_args(Scoring)) == {"auto", *SCORERS}


def test_published_predictions_get_their_official_scores(capsys, real_site):
    directory = real_site.files["squad-1.1-dev"].parent
    scores_path = directory / "published-predictions" / "expected.json"
    if not scores_path.exists():
        pytest.skip("this site has no published predictions")
    for name, expected in json.loads(scores_path.read_text()).items():
        output = invoke_cli(
            capsys, "evaluate", directory / expected.pop("data"), scores_path.with_name(name)
        ).out
        assert json.loads(output) == pytest.approx(expected, abs=1e-6)


def test_a_missing_id_scores_zero_and_is_reported(capsys, tiny_config_path, tmp_path):
    (tmp_path / "p.json").write_text("{}")
    output = invoke_cli(
        capsys, "evaluate", tiny_config_path.with_name("dev.json"), tmp_path / "p.json"
    )
    assert "28 of 28 ids are missing" in output.err
    scores = json.loads(output.out)
    assert (scores["f1"], scores["NoAns_exact"], scores["total"]) == (0, 0, 28)


def test_swapped_arguments_are_rejected(capsys, tiny_config_path):
    dev = tiny_config_path.with_name("dev.json")
    assert "'data' should be text" in get_cli_error(capsys, "evaluate", dev, dev)
