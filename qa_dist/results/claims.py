"""Judge the comparisons that a grid names in advance."""

from dataclasses import replace

from qa_dist.results.ranking import Ranking
from qa_dist.results.tables import Row, Table
from qa_dist.scoring.verdicts import Family
from qa_dist.sweep.manifest import Claim

_COLUMNS = (
    *("better", "than", "difference", "ci_low", "ci_high", "p_value", "verdict"),
    *("seeds_needed", "dataset", "scoring"),
)
_CLAIM_VERDICTS = {"better": "confirmed", "worse": "refuted"}


def build_claims_table(claims: list[Claim], rankings: list[Ranking]) -> Table:
    """A claim whose runs are unfinished is undecided, and has no figures."""
    rows = []
    for claim in claims:
        row: Row = {"better": claim.better, "than": claim.than, "verdict": "undecided"}
        for ranking in rankings:
            if indices := ranking.find_indices(claim.better, claim.than):
                row |= describe_comparison(narrow_family(ranking.family, len(claims)), *indices)
                row["verdict"] = _CLAIM_VERDICTS.get(row["verdict"], row["verdict"])
                configuration = ranking.entries[0].configuration
                row |= {"dataset": configuration.dataset, "scoring": configuration.scoring}
        rows.append({key: value for key, value in row.items() if value is not None})
    return Table(list(_COLUMNS), rows)


def narrow_family(family: Family, planned_count: int) -> Family:
    """For comparisons that were chosen in advance."""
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
    }
