"""Finding processes that use the same rendezvous, but claim the same rank or disagree on the world size."""

from typing import Annotated

from msgspec import Meta, Struct

from watchdog.core import fmt

_MAX_CONFLICTS, _MAX_SIZES = 4, 16
MAX_RANKS = 64
FIX = (
    "Start one launcher on each node, with the same counts: under Slurm either srun --ntasks-per-node=1 torchrun,"
    " or one task for each GPU and no torchrun."
)


class RankClaim(Struct, frozen=True):
    """The ranks and the world size that one daemon's processes claim."""

    member: Annotated[str, Meta(max_length=80)]
    node: Annotated[str, Meta(max_length=64)]
    world_size: int
    ranks: Annotated[tuple[int, ...], Meta(max_length=MAX_RANKS)]
    age_s: float  # The age of the daemon's youngest process that makes this claim.


class RankConflicts:
    """The latest claim to each rank and world size, and the conflicts found between claims."""

    def __init__(self) -> None:
        self.conflicts: dict[str, None] = {}  # An ordered set of messages.
        self._sizes: dict[int, tuple[RankClaim, float]] = {}
        self._ranks: dict[tuple[int, int], tuple[RankClaim, float]] = {}  # By world size and rank.

    def record(self, claim: RankClaim, now: float) -> None:
        """Record a claim and its conflicts. To allow restarts, ignore claims made before its processes started."""
        since = now - claim.age_s
        for size, (other, at) in self._sizes.items():
            if size != claim.world_size and at >= since:
                low, high = sorted((claim, other), key=lambda side: side.world_size)
                self.add(f"world sizes differ: {low.world_size} on {low.node}, but {high.world_size} on {high.node}")
        if claim.world_size not in self._sizes and len(self._sizes) >= _MAX_SIZES:
            return
        self._sizes[claim.world_size] = (claim, now)
        taken = {rank: self._ranks.get((claim.world_size, rank), (claim, now)) for rank in claim.ranks}
        twice = {rank: other for rank, (other, at) in taken.items() if other.member != claim.member and at >= since}
        if twice:
            nodes = " and ".join(sorted({claim.node, *(other.node for other in twice.values())})[:3])
            self.add(f"duplicate ranks: more than one process is {fmt.ranks(twice)} of {claim.world_size}, on {nodes}")
        self._ranks.update({(claim.world_size, rank): (claim, now) for rank in claim.ranks})

    def add(self, conflict: str) -> None:
        if len(self.conflicts) < _MAX_CONFLICTS:
            self.conflicts[conflict] = None
