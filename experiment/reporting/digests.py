"""The hashes by which a comparison names a run's code, hub revisions, local model files and parent."""

from experiment.provenance.differences import THEN, Basis
from experiment.provenance.record import combine_digests

DIGEST_NAMES = ("code", "hub", "files", "parent")


def digests_of(basis: Basis, name: str) -> list[str]:
    """Return the hash of the part `name` of a basis, or one for each state if it changed, the earliest first.

    The hash is the one in run.json: the code's `digest`, the parent's `sha256`, or a lone hub revision.
    """
    chains = {key: value.split(THEN) for key, value in sorted(getattr(basis, name).items())}
    states = [
        {key: chain[min(index, len(chain) - 1)] for key, chain in chains.items()}
        for index in range(max(map(len, chains.values()), default=0))
    ]
    if name != "code" and len(chains) == 1:
        return [digest for state in states for digest in state.values()]
    return [combine_digests(state) for state in states]
