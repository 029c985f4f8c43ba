"""Test one pair of configurations."""

import json
import math

from qa_dist.errors import InputError
from qa_dist.results.claims import describe_comparison, narrow_family
from qa_dist.results.leaderboard import Leaderboard
from qa_dist.results.sentences import describe_missing_seeds
from qa_dist.results.tables import Row
from qa_dist.sweep.names import find_name


def compare_configurations(
    leaderboard: Leaderboard, patterns: tuple[str, str], set_name: str, as_json: bool
) -> str:
    all_names = [entry.name for entry in leaderboard.entries]
    names = [find_name(pattern, all_names) for pattern in patterns]
    pair = "{!r} and {!r}".format(*patterns)
    if names[0] == names[1]:
        raise InputError(f"{pair} are the same configuration")
    for ranking in leaderboard.get_rankings(set_name):
        if indices := ranking.find_indices(*names):
            break
    else:
        raise InputError(f"{pair} are not both finished on the same {set_name} set")
    if indices[0] == indices[1]:
        raise InputError(f"{pair} have equal settings and share their runs")

    planned = describe_comparison(narrow_family(ranking.family, 1), *indices)
    post_hoc = describe_comparison(ranking.family, *indices)
    scoring = ranking.entries[0].configuration.scored_sets[set_name].scoring
    if as_json:
        fields = {"a": names[0], "b": names[1], "on": set_name, "scoring": scoring, **planned}
        fields |= {f"post_hoc_{key}": post_hoc[key] for key in ("p_value", "verdict")}
        if fields["seeds_needed"] == math.inf:  # which JSON cannot hold
            fields["seeds_needed"] = None
        return json.dumps(fields, indent=2)

    lines = []
    scores = ranking.family.scores
    for letter, index, name in zip("AB", indices, names, strict=True):
        seeds = "no seeds" if scores.is_fixed[index] else f"seeds {scores.seed_counts[index]}"
        lines.append(f"{letter}  F1 {scores.means[index]:.2f}  {seeds}  {name}")
    interval = f"{planned['ci_low']:+.2f} to {planned['ci_high']:+.2f}"
    lines.append(
        f"A - B = {planned['difference']:+.2f} F1, 95% interval {interval} "
        f"({set_name}, {scoring} scoring)"
    )
    if planned["p_value"] is None:
        lines.append("No verdict: with one seed, seed noise is unknown and not in the interval.")
    else:
        margin = leaderboard.manifest.margin
        lines.append(f"If this pair was chosen in advance: {_format_verdict(planned, margin)}.")
        lines.append(f"If it was picked from the leaderboard: {_format_verdict(post_hoc, margin)}.")
    return "\n".join(lines)


def _format_verdict(row: Row, margin: float) -> str:
    conclusions = {
        "better": "A is better",
        "worse": "B is better",
        "equivalent": f"they are equivalent within {margin:g} F1",
        "undecided": f"undecided; {describe_missing_seeds(row)}",
    }
    return f"p = {row['p_value']:.3g}, {conclusions[row['verdict']]}"
