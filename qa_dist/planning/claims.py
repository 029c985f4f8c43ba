"""Match a grid's claims to its configurations, before any run starts."""

from collections.abc import Callable

from qa_dist.errors import InputError
from qa_dist.planning.grid_file import ClaimRequest
from qa_dist.sweep.manifest import Claim, Configuration
from qa_dist.sweep.names import escape_controls, find_name


def resolve_claims(
    requests: dict[ClaimRequest, bool],
    configurations: list[Configuration],
    experiments: dict[str, str],
    log: Callable[[str], None],
) -> list[Claim]:
    """Return the claims with their configurations' full names.

    `requests` says whether each may be left out. `experiments` has a hash by name, which is equal
    for configurations that train alike.
    """
    dev_hashes = {configuration.name: configuration.dev_hash for configuration in configurations}
    claims = []
    for request, is_optional in requests.items():
        try:
            better, than = (
                find_name(escape_controls(pattern), dev_hashes)
                for pattern in (request.better, request.than)
            )
            if better == than or dev_hashes[better] != dev_hashes[than]:
                raise InputError("they must be two configurations on the same dev set")
            if better in experiments and experiments[better] == experiments.get(than):
                raise InputError("they differ in no setting that changes a run")
            claims.append(Claim(better=better, than=than))
        except InputError as error:
            description = f"the claim that {request.better!r} is better than {request.than!r}"
            if not is_optional:
                raise InputError(f"{description}: {error}") from None
            log(f"{description} is left out of the narrowed grid")
    return claims
