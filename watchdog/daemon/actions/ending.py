"""What a node does with a verdict: take evidence, print the reason on the job's stderr, kill, and record it all.

A step that fails does not stop the others. The kill and the record are retried until they succeed.
"""

import asyncio
import logging
import math
from functools import partial

from msgspec.structs import replace

from watchdog.core.failures import NextStep
from watchdog.core.hardware import RasReport
from watchdog.core.incident import Incident
from watchdog.core.mesh import tree
from watchdog.core.mesh.attempts import LocalAttempt
from watchdog.core.mesh.wire import FetchEvidence, Message, Purpose
from watchdog.core.report import evidence
from watchdog.core.report.evidence import Evidence
from watchdog.core.retries.decision import with_next_step
from watchdog.core.rules import causes, local
from watchdog.core.rules.hardware import with_hardware
from watchdog.core.verdicts import SETTLE_S, Finding, Trait, Verdict
from watchdog.core.view import NodeReport, View
from watchdog.daemon.actions import gpu_memory_check, nccl_report, stack_dump
from watchdog.daemon.actions.ended_attempt import EndedAttempt
from watchdog.daemon.actions.kill import end_launchers, end_ranks, let_exit, let_finish_phases, retry_on_os_error
from watchdog.daemon.base.tasks import FEW_RANKS, clock, compute_for, log_failure, may_fail, spawn, until
from watchdog.daemon.job import roll_call
from watchdog.daemon.job.job import Job
from watchdog.daemon.ranks import stderr_writer
from watchdog.daemon.ranks.rank import Rank

log = logging.getLogger(__name__)
_SNAPSHOT_S = 0.1  # A hook that runs answers at once. Every moment spent on evidence delays the kill.
_FETCH_TRIES = 3
_FETCH_S_PER_NODE = 0.003  # Spreads out the nodes' requests for evidence that go to one node.
_LONGEST_STACKS_S = 10.0  # What `_STACKS_S` grows to in a large job. The kill does not wait longer for evidence anyway.
_SPREAD_S = 0.2  # For the verdict to reach every node, before they are asked for their evidence.
_FLUSH_S = 1.0  # For the incident to reach the disk. A slow disk delays the kill no longer than this.
_REASON_S = 0.2  # For the hook to write the reason to its launcher's error file.
_MAX_POLL_S = 15.0  # The longest wait for a launcher that polls for the reason, as Ray Train does.
_STACKS_S = 2.0  # The reason on stderr waits this long for stacks, which may name a better culprit.
_RETRY_S = 0.5  # After a kill that failed, so that a shortage has time to pass.
_KILL_AGAIN_S = 5.0  # After a rank has outlived SIGKILL. It is stuck in the kernel, so retrying sooner would not help.
_RECORDING, _GATHERING = "record an incident", "gather the evidence"
# The longest that the kill waits for the evidence of the node that issued the verdict, with a second to spare.
_EVIDENCE_WAIT_S = nccl_report.QUERY_S + _FLUSH_S + 1


class EvidenceBundle(Message, frozen=True):
    """A verdict's full finding and evidence, which do not fit in a datagram. `tag` identifies the verdict."""

    tag: str
    finding: Finding
    evidence: Evidence


class Ending:
    """Carries out one attempt's verdict on this node, in background tasks that start when it is created."""

    def __init__(self, job: Job, attempt: LocalAttempt, view: View | None) -> None:
        """`view` is the roll call from which this node reached the verdict, if it did."""
        self.attempt, self.began = attempt, clock()
        self.observed = self.verdict.observe or (job.state.observe and not self.verdict.finding.overrides_observe)
        attempt.observed = self.observed
        self.before_kill: NodeReport | None = None  # This node's ranks as they were before any signal.
        self.bundle: EvidenceBundle | None = None
        self.facts = EndedAttempt(job, attempt)
        self.printed_next_step = ""
        self._job, self._view = job, view
        self._next_step: NextStep | None = None
        self._incident: Incident | None = None
        self._printed: Finding | None = None
        self._refined: dict[str, Finding] = {}  # By verdict tag: the finding as judged again with the stacks.
        self._kill_notes: list[str] = []
        self._launchers_spared = False
        self._nccl: RasReport | None = None
        self._tasks = [spawn(self._run())]
        self._settling: asyncio.Task[None] | None = None
        self._recording: asyncio.Task[None] | None = None

    @property
    def verdict(self) -> Verdict:
        assert self.attempt.verdict is not None
        return self.attempt.verdict

    @property
    def finding(self) -> Finding:
        return self._refined.get(self.verdict.tag, self.verdict.finding)

    @property
    def reason(self) -> str:
        return stderr_writer.format_incident(f"ending job {self._job.name}", self._describe(self.finding))

    @property
    def incident(self) -> Incident:
        """The incident as it now stands, without its evidence, and with no regard to the job's earlier failures."""
        bundle = self.bundle if self.has_evidence else None
        return self.facts.incident(bundle.finding if bundle else self.finding, self.verdict, self.observed)

    @property
    def has_evidence(self) -> bool:
        return self.bundle is not None and self.bundle.tag == self.verdict.tag

    @property
    def is_gathering(self) -> bool:
        """Whether the other nodes' evidence is still to come, which may change the finding."""
        return self._settling is None or not self._settling.done()

    def set_next_step(self, step: NextStep) -> None:
        """Record what `meshdog run` does after this verdict, in place of the plan."""
        self._next_step = step
        self._record()

    def _describe(self, finding: Finding) -> Incident:
        incident = self.facts.incident(finding, self.verdict, self.observed)
        return with_next_step(incident, self._next_step or self.facts.plan(incident))

    @property
    def busy(self) -> bool:
        """Return whether any step is still running. The job must not be forgotten while one is."""
        return any(not task.done() for task in self._tasks)

    @property
    def killing(self) -> bool:
        """Return whether the evidence and the kill are still under way, not counting later kills of survivors."""
        return not self._tasks[0].done()

    async def _run(self) -> None:
        ranks = self._job.ranks_of(self.attempt)
        with may_fail("take the evidence"):
            self._job.host.hardware.collectors.wake_working()
            await self._take_evidence(ranks)
        if self.before_kill is None:
            ranks = self._job.ranks_of(self.attempt)
            self.before_kill = NodeReport(self._job.host.node, self._job.limits)
        self._record()
        self.revise()
        self._tasks.append(spawn(asyncio.sleep(SETTLE_S)))  # Keep `busy` true while a better verdict may come.
        await self._end(ranks)

    def add(self, rank: Rank) -> None:
        """End a rank that started before the verdict, and has only now registered."""
        if self.before_kill is not None:
            self._tasks.append(spawn(self._end([rank])))

    async def _take_evidence(self, ranks: list[Rank]) -> None:
        """Save the ranks' reports in `before_kill`, and issue a better verdict if one shows the real cause."""
        for rank in ranks:
            if (last := rank.hook.snapshot) is None or (last.groups is None and rank.hook.lacks_threads):
                rank.hook.request_snapshot(collectives=False, threads=True)
        await until(lambda: not any(rank.alive and rank.hook.has_open_request for rank in ranks), _SNAPSHOT_S)
        ranks[:] = self._job.ranks_of(self.attempt)
        self.before_kill = self._job.report(self.attempt)
        reported = zip(ranks, self.before_kill.ranks, strict=True)
        unsignalled = [report for rank, report in reported if not rank.was_signalled]
        if cause := local.better_cause(self.verdict.finding, unsignalled):
            self._job.gossip.issue(cause, self.attempt, clock())
            self._job.send_gossip()

    async def _end(self, ranks: list[Rank]) -> None:
        """Print the reason, send it to the hooks, and kill the ranks unless the job is only observed."""
        if not self.observed:
            for rank in ranks:
                with may_fail("mark a rank as condemned"):
                    rank.mark_condemned()
        await self._wait_for_stacks(ranks)
        self._printed = self.finding
        await self._print_reason(ranks, "would end job" if self.observed else "ending job")
        finding = self.verdict.finding
        recoverable = finding.restart and finding.kind.has(Trait.RETRY)
        with may_fail("give the ranks the reason"):
            poll_s = min(max((rank.hook.identity.reason_wait_s for rank in ranks), default=0), _MAX_POLL_S)
            if poll_s and not self.observed:  # A launcher that polls kills the ranks as soon as it has the reason.
                await let_finish_phases(ranks)
            text = "" if self.observed else self.reason[:4000]
            for rank in ranks:
                rank.hook.send(type="verdict", text=text, recoverable=recoverable)
            if not self.observed:
                wait_s = max(_REASON_S, poll_s)
                await until(lambda: not any(rank.alive and rank.hook.owes_reason() for rank in ranks), wait_s)
        if ranks and not self.observed:
            await until(self._issuer_is_done, self.began + _EVIDENCE_WAIT_S - clock())
            if finding.is_stop:
                await let_exit(ranks)
            await self._kill(ranks)
            self._tasks += [spawn(self._check_memory(ranks)), spawn(self._kill_survivors(ranks))]

    async def _wait_for_stacks(self, ranks: list[Rank]) -> None:
        """Wait until the finding has been judged again with the stacks, if they are being taken.

        Stop early if a rank fails, since its stderr will soon close.
        """
        healthy = [rank for rank in ranks if rank.alive and rank.hook.error is None]
        wait_s = min(_STACKS_S + len(self._job.state.members.by_id) * 2 * _FETCH_S_PER_NODE, _LONGEST_STACKS_S)
        left_s = self.began + wait_s - clock()

        def is_complete() -> bool:
            return self.verdict.tag in self._refined or self._issuer_is_done()

        if await until(lambda: is_complete() or any(rank.hook.error or not rank.alive for rank in healthy), left_s):
            await until(is_complete, _REASON_S)

    def _issuer_is_done(self) -> bool:
        """Return whether the verdict's issuer no longer needs the ranks alive for evidence, or cannot be reached."""
        return not self.verdict.waits_for_evidence or self._settling is None or self._settling.done()

    async def _kill(self, ranks: list[Rank]) -> None:
        """Run the staged kill, from its start again each time that it fails."""
        while True:
            try:
                kill_notes = await end_ranks(ranks, self._job.host, self._decide_to_spare_launchers)
                break
            except Exception as error:
                log_failure("end a job's ranks", error)
                # After an OSError, retry even if the ranks have gone, since their workers may be left. Any other error
                # is a bug that would recur, so retry only while a rank lives.
                if not isinstance(error, OSError) and not self._living(ranks):
                    return
            await asyncio.sleep(_RETRY_S)
        self._add_kill_notes(kill_notes)

    async def _kill_survivors(self, ranks: list[Rank]) -> None:
        while not await until(lambda: not self._living(ranks), _KILL_AGAIN_S):
            await self._kill(self._living(ranks))

    def _living(self, ranks: list[Rank]) -> list[Rank]:
        """Return the ranks that are alive and still in the job. One that has left the job is no longer sampled."""
        return [rank for rank in ranks if rank.alive and self._job.ranks.get(rank.assignment) is rank]

    async def _check_memory(self, ranks: list[Rank]) -> None:
        if any(rank.gpus.uuids for rank in ranks):
            with may_fail("check the GPUs' memory"):
                self._add_kill_notes(await gpu_memory_check.still_held(ranks, self._job.host.hardware))

    def _add_kill_notes(self, lines: list[str]) -> None:
        lines = [line for line in lines if line not in self._kill_notes]
        for line in lines:
            log.warning("job %s: %s", self._job.name, line)
        if lines:
            self._kill_notes += lines
            self._record()

    def _decide_to_spare_launchers(self) -> bool:
        """Return whether the launchers may restart the job, and remember that in case a better verdict forbids it."""
        self._launchers_spared = self.verdict.finding.launcher_may_restart
        return self._launchers_spared

    async def _print_reason(self, ranks: list[Rank], opening: str) -> None:
        name = self._job.name + (" (it is only observed)" if self.observed else "")
        with may_fail("write the reason to a job's stderr"):
            incident = self._describe(self.finding)
            self.printed_next_step = incident.next_step.text
            await stderr_writer.write(ranks, stderr_writer.format_incident(f"{opening} {name}", incident))

    def revise(self) -> None:
        """Act on a verdict that is new, or that has replaced a worse one."""
        if self._launchers_spared and not self.verdict.finding.launcher_may_restart:
            self._launchers_spared = False
            end_launchers(self._job.ranks_of(self.attempt), self._job.host)
        if self.before_kill is not None and (self._settling is None or self._settling.done()):
            self._settling = spawn(self._settle())
            self._tasks.append(self._settling)

    async def _settle(self) -> None:
        """Get the job-wide evidence for the verdict and record it. Start again if a better verdict comes meanwhile."""
        settled = None
        while settled is not (verdict := self.verdict):
            self._record()
            await self._print_better_reason()
            with may_fail("gather the other nodes' evidence"):
                is_ours = verdict.issuer == self._job.state.member_id
                self.bundle = await (self._compile(verdict) if is_ours else self._fetch(verdict))
            if verdict.waits_for_evidence and self.bundle is not None and self.bundle.tag == verdict.tag:
                self._refined[verdict.tag] = self.bundle.finding
            self._record()
            await self._print_better_reason()
            settled = verdict

    async def _print_better_reason(self) -> None:
        printed, finding = self._printed, self.finding
        if printed is not None and (printed.kind_name, printed.culprits) != (finding.kind_name, finding.culprits):
            self._printed = finding
            await self._print_reason(self._job.ranks_of(self.attempt), "a better reason for ending job")

    async def settled_evidence(self) -> EvidenceBundle | None:
        """Return the evidence bundle for a peer. Wait up to SETTLE_S for the bundle of the latest verdict."""
        await until(lambda: self.has_evidence, SETTLE_S)
        return self.bundle

    async def _compile(self, verdict: Verdict) -> EvidenceBundle:
        """Gather the job-wide evidence for a verdict that this node issued."""
        view, finding = self._view, verdict.finding
        if view is None:
            await asyncio.sleep(_SPREAD_S)
            others = await roll_call.call_others(self._job, self.attempt, Purpose.EVIDENCE)
            view = await roll_call.assemble(self._job, [*others.values(), *filter(None, [self.before_kill])])
            finding = await compute_for(len(view.ranks), partial(_with_all_ranks, finding, view))
        elif verdict.waits_for_evidence:
            if stack_dump.is_wanted(finding, view):
                with may_fail("take a job's stacks"):
                    stacked = await stack_dump.with_stacks(self._job, self.attempt, view)
                    finding = await compute_for(len(view.ranks), partial(stack_dump.refined, finding, view, stacked))
                    view = self._view = stacked
            self._refined[verdict.tag] = finding
            self._record()
            ranks = self._job.ranks_of(self.attempt)
            if nccl_report.is_wanted(finding, view, ranks) and not (self.observed or self._nccl):
                await self._ask_nccl(verdict)
        gathered = Evidence()
        with may_fail(_GATHERING):
            gathered = await compute_for(len(view.ranks), partial(_evidence, view, finding))
        return EvidenceBundle(verdict.tag, finding, replace(gathered, nccl=self._nccl))

    async def _ask_nccl(self, verdict: Verdict) -> None:
        """Query NCCL's RAS service for its report on the job.

        The query may crash ranks, so first let every node take its evidence, and save ours.
        """
        await asyncio.gather(asyncio.sleep(_SPREAD_S + _SNAPSHOT_S), self._job.recorder.store.flush(_FLUSH_S))
        if verdict is self.verdict:  # If two nodes issued a verdict, only the one whose verdict won asks.
            job = self._job
            self._nccl = await nccl_report.query(job.ranks_of(self.attempt), job.key.world_size, job.host)

    async def _fetch(self, verdict: Verdict) -> EvidenceBundle | None:
        """Fetch the job-wide evidence from the verdict's issuer, or in a large job from a node that is nearer to it."""
        job = self._job
        members, bundle = job.state.members.by_id, None
        await until(lambda: verdict.issuer in members, 1)
        tries = _FETCH_TRIES * tree.levels(len(members), tree.FANOUT)
        for left in reversed(range(tries + verdict.waits_for_evidence * math.ceil(_EVIDENCE_WAIT_S / SETTLE_S))):
            if bundle is not None:
                break
            asking = min(len(members), tree.FANOUT) if left else len(members)  # The last try goes to the issuer.
            await asyncio.sleep(job.state.rng.uniform(0, asking * _FETCH_S_PER_NODE))
            if (issuer := members.get(verdict.issuer)) is None or verdict is not self.verdict:
                break
            source = (tree.source_for(job.state.members, job.state.rng) if left else None) or issuer
            request = FetchEvidence(source.id, job.state.member_id, verdict.attempt.random_id)
            bundle = await self._job.mesh.call(source.address, request, EvidenceBundle, 2 * SETTLE_S)
            if source is not issuer and bundle is not None and bundle.tag != verdict.tag:
                bundle = None  # That node still has the evidence for a worse verdict.
        return bundle

    def _record(self) -> None:
        """Record the incident as it now stands. If that fails, keep trying in the background."""
        try:
            self._store_incident()
        except Exception as error:
            log_failure(_RECORDING, error)
            if self._recording is None or self._recording.done():
                self._recording = spawn(self._keep_recording())
                self._tasks.append(self._recording)

    async def _keep_recording(self) -> None:
        with may_fail(_RECORDING):
            await retry_on_os_error(self._store_incident)

    def _store_incident(self) -> None:
        verdict, before, bundle = self.verdict, self._incident, self.bundle
        if bundle is None or bundle.tag != verdict.tag:
            bundle = EvidenceBundle(verdict.tag, self.finding, self._evidence_so_far())
        incident = replace(self._describe(bundle.finding), evidence=bundle.evidence, kill_notes=tuple(self._kill_notes))
        if before is not None:
            aliases = tuple(sorted({*before.aliases, before.id} - {incident.id}))
            incident = replace(incident, time=before.time, aliases=aliases)
        if incident != before:
            self._job.record(incident, before)
            self._incident = incident

    def _evidence_so_far(self) -> Evidence:
        """Return the evidence to store until the bundle comes. In a large job it is this node's, which is quick."""
        view = self._view
        if view is None or len(view.ranks) > FEW_RANKS:
            view = roll_call.view_of(self._job, [self.before_kill] if self.before_kill else [])
        with may_fail(_GATHERING):
            return _evidence(view, self.finding)
        return Evidence()


def _with_all_ranks(finding: Finding, view: View) -> Finding:
    return causes.with_other_ranks(with_hardware(finding, view), view.ranks.values())


def _evidence(view: View, finding: Finding) -> Evidence:
    return evidence.gather(view, (culprit.rank for culprit in finding.culprits))
