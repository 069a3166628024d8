"""Why a job does not start: ranks that are claimed twice, keys that differ, and a network that NCCL cannot use."""

import asyncio
import math
from collections.abc import Collection

from msgspec.structs import replace

from collectors.traffic import shares_our_network
from watchdog.core.mesh.wire import Address, CompareRanks, DescribeNode, Echo, TryTargets
from watchdog.core.startup import rank_conflicts
from watchdog.core.startup.nccl_network import NodeFacts
from watchdog.core.startup.rank_conflicts import RankClaim
from watchdog.core.verdicts import Finding
from watchdog.daemon.base.tasks import clock
from watchdog.daemon.job.job import Job
from watchdog.daemon.net import connectivity

_FIRST_LOOK_S = 1.0
_S_PER_RANK = 0.002  # A large job starts slowly, and all of its nodes would ask the same one.
_MAX_SEEDS = 4
_ANSWER_AGAIN_S, _MAX_STRANGERS = 10, 4096
_LABEL_WITHIN_BYTES = 64


def _is_starting(job: Job) -> bool:
    return not (job.current.advanced or job.state.trained) and job.current.verdict is None


def _tell(job: Job, text: str) -> None:
    for rank in [rank for rank in job.ranks_of(job.current) if rank.alive][:1]:
        rank.hook.warn_once(f"job {job.name}: {text}")


def _own_claims(job: Job, now: float) -> tuple[RankClaim, ...]:
    seated = [rank for rank in job.ranks_of(job.current) if rank.alive]
    found = []
    for member, ranks in (
        (job.state.member_id, seated),
        (f"{job.state.member_id}+", [r for r in job.duplicates if r.alive]),
    ):
        if ranks:
            slots = tuple(sorted({rank.assignment.rank for rank in ranks}))[: rank_conflicts.MAX_RANKS]
            age_s = now - max(rank.assignment.started_at for rank in ranks)
            found.append(RankClaim(member, job.host.node, job.key.world_size, slots, age_s))
    return tuple(found)


def compare(job: Job, theirs: Collection[RankClaim]) -> list[str]:
    now = clock()
    if not _is_starting(job):
        return []
    for claim in (*_own_claims(job, now), *theirs):
        job.claims.note(claim, now)
    for conflict in job.claims.conflicts:
        _tell(job, f"{conflict}. {rank_conflicts.FIX}")
    return list(job.claims.conflicts)


async def keep_comparing(job: Job) -> None:
    """Such ranks never meet in gossip, so they are compared at the rendezvous host, ever more seldom."""
    pause_s = _FIRST_LOOK_S + job.key.world_size * _S_PER_RANK
    while job.key.label_without_size:
        await asyncio.sleep(pause_s * job.state.rng.uniform(0.7, 1.3))
        pause_s = min(pause_s * 1.5, 300)
        if _is_starting(job) and (own := _own_claims(job, clock())):
            request = CompareRanks("", job.state.member_id, "", job.key.label_without_size, job.gossip.hosts, own)
            ours = ("127.0.0.1", job.mesh.address[1]) if job.mesh.listens_everywhere else job.mesh.address
            calls = (job.mesh.call(each, request, list[str], 2) for each in (ours, *job.gossip.seeds[:_MAX_SEEDS]))
            for conflict in (each for answer in await asyncio.gather(*calls) for each in answer or ()):
                job.claims.add(conflict)
            compare(job, ())


def notice_other_key(job: Job, packet: bytes, address: Address) -> None:
    """The job's label is in the clear. An answer under our own key lets the sender see the same."""
    if job.gossip.job.encode() not in packet[:_LABEL_WITHIN_BYTES] or not job.state.incomplete:
        return
    if not job.other_keys:
        _tell(
            job,
            f"its daemon at {address[0]} has another key than the one on {job.host.node}, so neither sees the other's"
            " ranks. Give every node the same MESHDOG_KEY, or the same key file.",
        )
    if clock() - job.other_keys.get(address, -math.inf) > _ANSWER_AGAIN_S and len(job.other_keys) < _MAX_STRANGERS:
        job.other_keys[address] = clock()
        job.gossip.introduce_to(address, clock())
        job.send_gossip()


async def _facts(job: Job) -> NodeFacts:
    rank = next((rank for rank in job.ranks_of(job.current) if rank.alive), None)
    variables, versions = (rank.hook.identity.variables, rank.hook.identity.versions) if rank else ({}, {})
    own_network = rank is not None and shares_our_network(rank.process)
    conf = await connectivity.read_conf(rank.process.pid, rank.uid, variables, versions) if rank else None
    return await connectivity.describe(
        job.mesh, job.state.member_id, job.host.node, variables, versions, conf, own_network
    )


async def answer(job: Job, request: DescribeNode | TryTargets | Echo) -> object:
    if isinstance(request, TryTargets):
        return await connectivity.unreachable(job.mesh, job.state.member_id, request.targets)
    return await _facts(job) if isinstance(request, DescribeNode) else True


async def explained(job: Job, finding: Finding) -> Finding:
    """A `startup` finding, with what `meshdog doctor` would have said."""
    notes, fixes = [*job.claims.conflicts], [rank_conflicts.FIX] * bool(job.claims.conflicts)
    if job.other_keys:
        notes.append(f"a daemon with this job but another key was heard from {next(iter(job.other_keys))[0]}")
    others = {card.id: card.address for card in job.state.members.present() if card.running}
    for check in await connectivity.inspect(job.mesh, await _facts(job), others):
        if check.level == "problem" and len(notes) < 6:
            notes.append(f"on {check.node}, {check.text}" if check.node else check.text)
            fixes.append(check.fix)
    advice = " ".join([*list(dict.fromkeys(fixes))[:2], finding.advice])
    return replace(finding, notes=(*notes, *finding.notes), advice=advice)
