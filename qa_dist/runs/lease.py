"""Fencing: of all the processes that believe they train a run, only the latest may write.

A lock cannot ensure that. It may be local to a node, and a frozen node never releases it.
"""

import secrets

from qa_dist.errors import LostOwnershipError
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.storage import Record


class _Owner(Record):
    token: str


class Lease:
    """Creating one revokes all earlier ones."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._owner = _Owner(token=secrets.token_hex(8))
        self._owner.write(run.lease_file)

    def check(self) -> None:
        owner = _Owner.read_if_valid(self._run.lease_file)
        if owner is None:
            raise LostOwnershipError(f"{self._run.path} was moved or deleted during training")
        if owner != self._owner:
            raise LostOwnershipError(f"another process has taken over {self._run.path}")
