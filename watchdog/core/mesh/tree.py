"""How a node divides a large job's members among relays, each of which asks its own group and passes the answers up."""

import bisect
import math
import random
from collections.abc import Container, Sequence
from typing import NamedTuple

from watchdog.core.mesh.members import Members
from watchdog.core.mesh.wire import Member, MemberState

# The most members or relays that a node asks at once. Read it as `tree.FANOUT`, so that the simulator can lower it.
FANOUT = 32
_DRAWS = 16  # Enough to find a live member, even if half are lost.


class Branch(NamedTuple):
    """A group of members that are neighbours in the order of ids, and the one of them that asks the others."""

    relay: Member
    members: Sequence[Member]  # Including the relay.


def levels(count: int, fanout: int) -> int:
    """Return through how many hops a request reaches so many members."""
    hops = 1
    while fanout**hops < count:
        hops += 1
    return hops


def split(members: Sequence[Member], fanout: int, failed: Container[str] = ()) -> tuple[list[Branch], list[Member]]:
    """Return the branches for these members, and the members to ask directly.

    Every level gets the same number of branches, so that no node has more to do than it must. A member that is not
    alive is asked directly, because its caller needs to know how its kernel responds. Those in `failed` are no relays.
    """
    if len(members) <= fanout:
        return [], list(members)
    alive = [member for member in members if member.state is MemberState.ALIVE]
    branches, direct = [], [member for member in members if member.state is not MemberState.ALIVE]
    count = min(fanout, math.ceil(len(alive) ** (1 / levels(len(alive), fanout))))
    for index in range(count):
        group = alive[index * len(alive) // count : (index + 1) * len(alive) // count]
        relay = next((member for member in group if member.relays and member.id not in failed), None)
        if relay is None or len(group) == 1:
            direct += group
        else:
            branches.append(Branch(relay, group))
    return branches, direct


def source_for(members: Members, rng: random.Random) -> Member | None:
    """Return a member from which to fetch what every node needs, or None to fetch it from where it began.

    In the order of ids, the first `FANOUT` nodes fetch from there, and each later level from a random node of the
    level before it. So no node serves many more than `FANOUT`, and another try avoids a node that has failed.
    """
    member_ids = members.sorted_ids
    position, start, end = bisect.bisect(member_ids, members.me.id), 0, 0
    while position >= (next_end := (end + 1) * FANOUT):
        start, end = end, next_end
    drawn = (members.by_id[member_ids[index]] for index in rng.sample(range(start, end), min(end - start, _DRAWS)))
    return next((member for member in drawn if member.relays and member.state is MemberState.ALIVE), None)
