"""Runs the command of `meshdog requeue -- COMMAND`, and passes signals on to it."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Sequence

from watchdog.cli.slurm.batch_job import SlurmError, terminate_steps
from watchdog.common.stderr import expect_job_output, print_notice
from watchdog.core import fmt
from watchdog.sidecar import inheritance
from watchdog.sidecar.signals import ENDING_SIGNALS, FORWARDED_SIGNALS, SignalProbe

SIGNALS = {*FORWARDED_SIGNALS, signal.SIGCHLD}
_POLL_S = 2.0  # Slow, because the job may run for weeks, with its state on a network file system.


class WrappedCommand:
    """A running command. Block SIGNALS before making one. `blocked` are those that were blocked before that."""

    def __init__(self, command: Sequence[str], blocked: Iterable[int]) -> None:
        self.status: int | None = None
        self.was_signalled = False
        self._is_srun = os.path.basename(command[0]) == "srun"
        ignored = [signal.SIGCHLD] if signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN else []
        self._probe = SignalProbe(command)
        try:
            self._process = inheritance.start_command([*command], inheritance.original_environment(), blocked, ignored)
        except OSError as error:
            self.status = inheritance.report_failed_start(command[0], error)
        expect_job_output()
        self._missed = signal.sigpending()  # They may have come before the command started.

    def wait(self, silent_nodes: Callable[[], Sequence[str]], grace_s: float) -> None:
        """Wait until the command has exited, or until `grace_s` after the job has ended without some nodes.

        srun waits for a dead node's tasks until Slurm gives the node up. It is left running, for Slurm to end.
        """
        deadline, next_look = math.inf, time.monotonic() + _POLL_S
        with contextlib.closing(self._probe):
            while self.status is None:
                info = signal.sigtimedwait(SIGNALS, max(0, next_look - time.monotonic()))
                if info is not None and info.si_signo != signal.SIGCHLD:
                    self._forward(info.si_signo)
                if (code := self._process.poll()) is not None:
                    self.status = code if code >= 0 else 128 - code
                elif (now := time.monotonic()) >= next_look:
                    nodes, next_look = silent_nodes(), now + _POLL_S
                    deadline = min(deadline, now + grace_s) if nodes else math.inf
                    if now >= deadline:
                        print_notice(f"not waiting for the tasks on {fmt.names(nodes, 4)}, which stopped answering")
                        return

    def _forward(self, number: int) -> None:
        """Send a signal to the command, unless it has received the signal too."""
        self.was_signalled |= number in ENDING_SIGNALS
        was_missed, self._missed = number in self._missed, self._missed - {number}
        if self._probe.also_received(number) and not was_missed:
            return
        if number == signal.SIGTERM and self._is_srun and not was_missed:
            # srun answers SIGTERM by sending SIGKILL to its tasks, which could not save.
            with contextlib.suppress(SlurmError):
                terminate_steps(os.environ)
                return
        self._process.send_signal(number)
