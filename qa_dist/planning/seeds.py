"""Decide which configurations get further seeds. It is pure."""

from collections.abc import Sequence

from qa_dist.scoring.statistics import PairedScores
from qa_dist.scoring.verdicts import Family

# Below this chance that all seeds would settle a comparison, it is stopped for futility.
MIN_SETTLING_PROBABILITY = 0.2


def select_next_seed_counts(
    scores: PairedScores,
    seed_stages: Sequence[Sequence[int]],
    margin: float,
    claims: Sequence[tuple[int, int]],
    claim_count: int,
) -> dict[int, int]:
    """Return the next seed count, by index, of each side of a comparison that could be settled.

    `claim_count` includes the claims that are about other dev sets.
    """
    best = int(scores.means.argmax())
    leaderboard = Family.of_leaderboard(scores, seed_stages, margin)
    claim_family = Family(scores, seed_stages, margin, claim_count, claim_count)
    pairs = [(leaderboard, index, best) for index in range(len(scores.means)) if index != best]
    pairs += [(claim_family, *claim) for claim in claims]

    next_counts = {
        index: next(count for count in stages if count > scores.seed_counts[index])
        for index, stages in enumerate(seed_stages)
        if stages and scores.seed_counts[index] < stages[-1]
    }
    selected = set()
    for family, first, second in pairs:
        extendable = next_counts.keys() & {first, second}
        comparison = family.compare(first, second)
        if (
            extendable
            and comparison.verdict == "undecided"
            and comparison.difference.covers_seeds
            and family.estimate_settling_probability(comparison) >= MIN_SETTLING_PROBABILITY
        ):
            fewest = min(scores.seed_counts[index] for index in extendable)
            selected |= {index for index in extendable if scores.seed_counts[index] == fewest}
    return {index: next_counts[index] for index in sorted(selected)}
