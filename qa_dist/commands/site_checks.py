"""The part of `qa-dist doctor` that inspects a compute node and the site's limits."""

import getpass
import shlex
from pathlib import Path

from qa_dist.errors import RunError
from qa_dist.jobs.slurm.queue import run_slurm_command

Findings = dict[str, tuple[str, str]]  # each check's verdict and detail


def format_node_inspection(lock_file: Path, report_file: Path) -> str:
    """Return a shell line that inspects a node while the doctor holds `lock_file`."""
    lock = shlex.quote(str(lock_file))
    report = shlex.quote(str(report_file))
    return (
        "{ nvidia-smi --query-gpu=compute_mode --format=csv,noheader; "
        "command -v nvidia-cuda-mps-control; "
        f'flock --nonblock --conflict-exit-code 99 {lock} true; echo "flock=$?"; '
        '[ -z "$SLURM_JOB_ID" ] || { sbatch --test-only -t1 --partition="$SLURM_JOB_PARTITION" '
        '${SLURM_JOB_ACCOUNT:+"--account=$SLURM_JOB_ACCOUNT"} --wrap true; echo "sbatch=$?"; }; '
        f"}} > {report} 2> /dev/null"
    )


def interpret_node_report(report: str, has_gpu: bool) -> Findings:
    findings = {"locks": ("ok", "flock excludes the compute node")}
    if "flock=99" not in report:
        problem = "flock does not exclude the compute node; results are safe, but work may repeat"
        findings["locks"] = "warning", f"{problem}. On Lustre, ask for the mount option flock"
    if "sbatch=0" in report:
        findings["submission"] = "ok", "a job may submit a study's next round"
    elif "sbatch=" in report:
        advice = "keep the launcher running for tuning or adaptive seeds"
        findings["submission"] = "warning", f"a job may not submit another; {advice}"
    if not has_gpu:
        return findings
    mode = "exclusive" if "Exclusive_Process" in report else "shared"
    findings["packing"] = "ok", f"CUDA MPS is available, and the compute mode is {mode}"
    if "nvidia-cuda-mps-control" not in report:
        problem = f"no nvidia-cuda-mps-control, so each GPU ({mode} mode) takes one run at a time"
        advice = "put it on PATH in cluster.setup, or set cluster.runs_per_gpu=1"
        findings["packing"] = "warning", f"{problem}; {advice}"
    return findings


def check_submit_limit(max_queued: int | None) -> Findings:
    """Compare `max_queued` with the smallest limit of the user's associations and their QOS."""
    try:
        user = getpass.getuser()
        associations = _query_accounting("association", f"user={user}", "format=MaxSubmit,QOS")
        qos_limits = dict(_query_accounting("qos", "format=Name,MaxSubmitPU"))
    except (RunError, KeyError, OSError):
        return {"submit limit": ("skipped", "sacctmgr cannot be asked")}
    limits: list[str] = []
    for own_limit, qos_names in associations:
        limits += own_limit, *(qos_limits.get(name, "") for name in qos_names.split(","))
    limit = min((int(text) for text in limits if text.isdigit()), default=None)
    if limit is None or (max_queued and max_queued <= limit):
        return {"submit limit": ("ok", f"{limit or 'any number of'} jobs")}
    detail = (
        f"{limit} jobs; sweeps adapt when refused, but cluster.max_queued={limit} fills it best"
    )
    return {"submit limit": ("warning", detail)}


def _query_accounting(entity: str, *options: str) -> list[list[str]]:
    listing = run_slurm_command("sacctmgr", "--noheader", "--parsable2", "show", entity, *options)
    return [line.split("|") for line in listing.splitlines()]
