"""qa-dist sweep: plan a grid, then preview it, or submit it and wait."""

from argparse import Namespace
from functools import cache, partial
from pathlib import Path

from rich.filesize import decimal as format_size

from qa_dist.commands.watch import format_command, print_decision, wait_for_sweep
from qa_dist.config.checks import get_small_batch_warning
from qa_dist.config.settings import parse_overrides
from qa_dist.config.site import Site, load_site
from qa_dist.control.reconcile import (
    LaunchRequest,
    build_job_request,
    decide_actions,
    defer_later_stages,
    estimate_launch_disk,
    reconcile_sweep,
)
from qa_dist.jobs.queue_snapshot import poll_runs
from qa_dist.jobs.schedulers import Scheduler, create_scheduler
from qa_dist.jobs.snapshot import create_code_snapshot
from qa_dist.planning.cost import CostEstimator
from qa_dist.planning.grid import Grid, expand_grid
from qa_dist.planning.plan import Plan, make_plan
from qa_dist.planning.study import list_future_specs
from qa_dist.results.leaderboard import refresh_leaderboard
from qa_dist.runs.footprint import Footprint
from qa_dist.sweep.sweep_directory import SweepDirectory


def run_command(options: Namespace) -> int:
    sweep = SweepDirectory((options.out or Path("sweeps", Path(options.grid).stem)).absolute())
    sweep.check_ownership()
    scheduler = create_scheduler(options.cluster, sweep)
    overrides = parse_overrides(options.overrides)
    site = load_site(options.site)
    grid = expand_grid(options.grid, site.cluster, overrides)
    plan = plan_sweep(grid, site, scheduler, options.dry_run)
    if options.dry_run:
        _preview_sweep(plan, scheduler, options.rerun)
        return 0

    launch = LaunchRequest(grid, plan, options.overrides, options.rerun, not options.no_wait)
    supervisor = reconcile_sweep(launch, scheduler, partial(print_decision, sweep))
    refresh_leaderboard(sweep)
    if options.no_wait:
        print(f"follow it with: {format_command('status', sweep)}")
        return 0
    return wait_for_sweep(sweep, scheduler.max_poll_seconds, supervisor)


def plan_sweep(grid: Grid, site: Site, scheduler: Scheduler, is_dry_run: bool = False) -> Plan:
    """Prepare the data and plan the runs. Raise InputError for anything that could not run."""
    print_once = cache(partial(print, flush=True))
    plan = make_plan(grid, site, scheduler.sweep, print_once)
    configs = [spec.config for spec in plan.specs.values()]
    scheduler.check_resources([config.cluster for config in configs], is_dry_run)
    for config in configs:
        if warning := get_small_batch_warning(config.train.batch_size, config.cluster.world_size):
            print_once(warning)
    return plan


def _preview_sweep(plan: Plan, scheduler: Scheduler, rerun_pattern: str | None) -> None:
    sweep = scheduler.sweep
    variables = create_code_snapshot(plan.list_models())
    plan = plan.advance(sweep)
    decision = decide_actions(poll_runs(sweep, plan.manifest), rerun_pattern)
    decision = defer_later_stages(sweep, plan, decision)
    for run in decision.runs:
        print(f"{run.state:9} {run.label}  ({run.directory.name})")
    print_decision(sweep, decision)
    if not decision.to_start:
        return
    replaced_runs = {run.directory for run in decision.to_replace}
    estimator = CostEstimator(sweep, replaced_runs, scheduler.count_packed_runs)
    specs = [plan.specs[run.directory.name] for run in decision.to_start]
    if plan.study:
        for bound, is_upper_bound in ("least", False), ("most", True):
            cost = estimator.estimate_cost(
                specs + list_future_specs(plan.study, plan.manifest, is_upper_bound)
            )
            print(f"the study needs at {bound} {cost.run_count} runs, {cost.step_count:,} steps")
            for line in cost.describe_hours():
                print(f"  {line}")
    else:
        for line in estimator.estimate_cost(specs).describe_hours():
            print(line)
    request = build_job_request(plan, decision, "preview", variables)
    print(_describe_memory([request.footprints[name] for name in request.resources]))
    disk = estimate_launch_disk(sweep, plan, decision)
    print(disk.describe() if disk.kept_bytes else "disk: up to a few hundred MB for each run")
    for script in scheduler.format_scripts(request, scheduler.plan_submissions(request)):
        print(f"\n{script}")
    disk.check_fit()


def _describe_memory(footprints: list[Footprint]) -> str:
    largest = Footprint(*map(max, zip(*footprints, strict=True)))
    return (
        f"memory: up to about {format_size(largest.gpu_bytes)} on each rank's GPU and "
        f"{format_size(largest.gpu_host_bytes)} on its host, or {format_size(largest.cpu_bytes)} "
        "without a GPU"
    )
