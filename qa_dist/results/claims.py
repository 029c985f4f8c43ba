"""Judge the comparisons that a grid names in advance."""

from dataclasses import replace

from qa_dist.results.ranking import Ranking
from qa_dist.results.tables import Row, Table
from qa_dist.scoring.verdicts import Family
from qa_dist.sweep.manifest import Claim

_COLUMNS = (
    *("better", "than", "difference", "ci_low", "ci_high", "p_value", "verdict"),
    *("seeds_needed", "dataset", "scoring", "selection_allowance"),
)
_TEST_SET_COLUMNS = ("difference", "verdict")
_CLAIM_VERDICTS = {"better": "confirmed", "worse": "refuted"}


def build_claims_table(claims: list[Claim], rankings: dict[str, list[Ranking]]) -> Table:
    """Judge each claim on the dev set and on every test set. `rankings` is by the set's name."""
    test_set_names = [name for name in rankings if name != "dev"]
    rows = []
    for claim in claims:
        row: Row = {"better": claim.better, "than": claim.than, "verdict": "undecided"}
        row |= _judge_claim(claim, len(claims), rankings["dev"])
        for name in test_set_names:
            if judgement := _judge_claim(claim, len(claims), rankings[name]):
                row |= {f"{name}_{key}": judgement[key] for key in _TEST_SET_COLUMNS}
        rows.append({key: value for key, value in row.items() if value is not None})
    test_columns = (f"{name}_{key}" for name in test_set_names for key in _TEST_SET_COLUMNS)
    return Table([*_COLUMNS, *test_columns], rows)


def _judge_claim(claim: Claim, claim_count: int, rankings: list[Ranking]) -> Row:
    """Return an empty row unless both sides are finished, on different runs."""
    for ranking in rankings:
        indices = ranking.find_indices(claim.better, claim.than)
        if indices and indices[0] != indices[1]:
            row = describe_comparison(narrow_family(ranking.family, claim_count), *indices)
            row["verdict"] = _CLAIM_VERDICTS.get(row["verdict"], row["verdict"])
            configuration = ranking.entries[0].configuration
            return row | {"dataset": configuration.dataset, "scoring": configuration.scoring}
    return {}


def narrow_family(family: Family, planned_count: int) -> Family:
    """Return the family with the correction for comparisons that were chosen in advance."""
    return replace(family, difference_count=planned_count, equivalence_count=planned_count)


def describe_comparison(family: Family, first: int, second: int) -> Row:
    comparison = family.compare(first, second)
    low, high = comparison.difference.interval
    return {
        "difference": comparison.difference.value,
        "ci_low": max(low, -100.0),
        "ci_high": min(high, 100.0),
        "p_value": comparison.p_value,
        "verdict": comparison.verdict,
        "seeds_needed": family.count_missing_seeds(comparison),
        "selection_allowance": min(comparison.selection_allowance, 100.0),
    }
