"""Derive a sweep's tables from its runs, and write them."""

import os
from dataclasses import dataclass
from functools import cached_property

from qa_dist.errors import InputError, format_suggestion
from qa_dist.results.claims import build_claims_table
from qa_dist.results.columns import build_leaderboard_table, build_runs_table
from qa_dist.results.effects import build_effects_table
from qa_dist.results.ranking import Entry, Ranking, build_entries, group_entries, rank_entries
from qa_dist.results.tables import Table
from qa_dist.results.trials import build_tuning_table
from qa_dist.sweep.manifest import SweepManifest
from qa_dist.sweep.run import Run, read_runs
from qa_dist.sweep.sweep_directory import SweepDirectory


@dataclass
class Leaderboard:
    sweep: SweepDirectory
    manifest: SweepManifest
    runs: list[Run]
    entries: list[Entry]  # in the order of `table`
    rankings: dict[str, list[Ranking]]  # by the set's name

    @property
    def is_provisional(self) -> bool:
        return self.manifest.has_further_rounds or any(run.state != "done" for run in self.runs)

    @property
    def test_set_names(self) -> list[str]:
        return [name for name in self.rankings if name != "dev"]

    @cached_property
    def table(self) -> Table:
        return self.build_table("dev")

    @cached_property
    def effects_table(self) -> Table:
        return build_effects_table(self.rankings["dev"])

    @cached_property
    def claims_table(self) -> Table:
        return build_claims_table(self.manifest.claims, self.rankings)

    @cached_property
    def tuning_table(self) -> Table:
        return build_tuning_table(self.entries)

    def group_by_dev_set(self) -> list[list[Entry]]:
        return group_entries(self.entries, "dev")

    def get_rankings(self, set_name: str) -> list[Ranking]:
        if set_name not in self.rankings:
            suggestion = format_suggestion(set_name, self.rankings)
            raise InputError(
                f"--on {set_name!r}: the last sweep command scored no such set{suggestion}"
            )
        return self.rankings[set_name]

    def build_table(self, set_name: str) -> Table:
        """Build the leaderboard as it is ranked and judged on this set."""
        self.get_rankings(set_name)
        entries = [entry for group in group_entries(self.entries, set_name) for entry in group]
        return build_leaderboard_table(entries, set_name)


def build_leaderboard(sweep: SweepDirectory) -> Leaderboard:
    manifest = sweep.read_manifest()
    runs = read_runs(sweep, manifest)
    entries = build_entries(sweep, manifest, runs)
    set_names = dict.fromkeys(
        name for configuration in manifest.configurations for name in configuration.scored_sets
    )
    rankings = {name: rank_entries(entries, name, manifest.margin) for name in set_names}
    ordered_entries = [entry for group in group_entries(entries, "dev") for entry in group]
    return Leaderboard(sweep, manifest, runs, ordered_entries, rankings)


def refresh_leaderboard(sweep: SweepDirectory) -> Leaderboard:
    """Rebuild and write the tables under one lock, so that runs that end together all appear."""
    with sweep.hold_lock("leaderboard"):
        leaderboard = build_leaderboard(sweep)
        leaderboard.table.write(sweep / "leaderboard.csv")
        leaderboard.effects_table.write(sweep / "effects.csv")
        for name, table in (
            ("claims", leaderboard.claims_table),
            ("tuning", leaderboard.tuning_table),
        ):
            if sweep.has_user_file(f"{name}.csv"):
                continue
            if table.rows:
                table.write(sweep / f"{name}.csv")
            else:  # an earlier grid may have had some
                (sweep / f"{name}.csv").unlink(missing_ok=True)
        build_runs_table(leaderboard.entries).write(sweep / "runs.csv")
    return leaderboard


def open_leaderboard(sweep: SweepDirectory) -> Leaderboard:
    """Return the leaderboard, and refresh the tables unless the sweep is read-only."""
    if os.access(sweep.path, os.W_OK):
        return refresh_leaderboard(sweep)
    return build_leaderboard(sweep)
