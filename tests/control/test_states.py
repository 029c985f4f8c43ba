"""The pure functions `classify_run_state` and `decide_actions`."""

import pytest

from qa_dist.control.reconcile import decide_actions
from qa_dist.errors import InputError
from qa_dist.sweep.states import JobStatus, RunFacts, classify_run_state
from tests.helpers import build_runs

LOCAL_JOB = JobStatus("running")
SLURM_JOB = JobStatus("running", can_requeue=True)
PENDING_JOB = JobStatus("pending", "Priority", can_requeue=True)
ENDED_JOB, FORGOTTEN_JOB = JobStatus("ended", "TIMEOUT"), JobStatus("forgotten", "NODE FAILURE")


@pytest.mark.parametrize(
    ("job", "last_outcome", "other_facts", "expected"),
    [
        (None, None, {}, "new"),
        (ENDED_JOB, "crashed", {"is_finished": True}, "done"),
        (LOCAL_JOB, "failed", {"failure_cause": "NaN"}, "failed NaN"),
        (LOCAL_JOB, "running", {}, "running"),
        (LOCAL_JOB, "running", {"is_cancelled": True}, "stopping"),
        (LOCAL_JOB, "running", {"is_aborted": True}, "running"),
        (JobStatus("stopping"), None, {}, "stopping"),
        (LOCAL_JOB, None, {}, "queued"),
        (LOCAL_JOB, "crashed", {}, "queued"),
        (LOCAL_JOB, "deferred", {}, "queued"),
        (LOCAL_JOB, "stopped", {}, "stopped"),
        (SLURM_JOB, "stopped", {}, "queued"),
        (PENDING_JOB, "running", {}, "queued Priority"),
        (PENDING_JOB, None, {"is_cancelled": True}, "cancelled"),
        (PENDING_JOB, None, {"is_aborted": True}, "stopped the sweep was halted"),
        (JobStatus("cancelled"), "stopped", {}, "cancelled"),
        (JobStatus("stopped"), "running", {}, "stopped"),
        (ENDED_JOB, "running", {}, "failed TIMEOUT"),
        (ENDED_JOB, "stopped", {}, "stopped"),
        (FORGOTTEN_JOB, "running", {}, "failed NODE FAILURE"),
        (FORGOTTEN_JOB, "paused", {}, "cancelled"),
    ],
)
def test_run_state_is_classified_from_its_facts(job, last_outcome, other_facts, expected):
    facts = RunFacts(job=job, last_outcome=last_outcome, **other_facts)
    assert " ".join(classify_run_state(facts)).strip() == expected


@pytest.mark.parametrize(
    ("description", "rerun_pattern", "expected_starts", "expected_replacements"),
    [
        ("a1:done a2:running b1:queued b2:stale", None, "", ""),
        ("a1:new a2:failed b1:cancelled b2:stopped", None, "a1 b1 a2 b2", ""),
        ("a1:done a2:stale b1:new", "stale", "b1 a2", "a2"),
        ("a1:done a2:failed b1:done", "a", "a1 a2", "a1 a2"),
    ],
)
def test_a_sweep_starts_what_is_neither_finished_nor_active(
    description, rerun_pattern, expected_starts, expected_replacements
):
    decision = decide_actions(build_runs(description), rerun_pattern)
    assert [run.directory.name for run in decision.to_start] == expected_starts.split()
    assert [run.directory.name for run in decision.to_replace] == expected_replacements.split()
    assert not decision.must_wait


def test_a_sweep_waits_for_a_run_that_is_saving_and_never_replaces_an_active_one():
    assert decide_actions(build_runs("a1:stopping b1:new"), "a").must_wait
    with pytest.raises(InputError, match="'a seed=1' is running"):
        decide_actions(build_runs("a1:running"), "a")
