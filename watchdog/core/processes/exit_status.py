"""How a rank ended, from what the kernel and its hook say."""

from watchdog.core.samples import Exit, Heartbeat

_SIGKILL, _INTERRUPTED = 9, 130


def exit_of(kernel_status: int | None, heartbeat: Heartbeat, waited_s: float = 0, oom_kill: bool = False) -> Exit:
    """Return the exit of a process that the kernel says has gone. The hook's status counts only if the kernel has none.

    `oom_kill` says that its cgroup counted a kill for memory which the rank was not seen to survive.
    """
    return Exit(
        status=heartbeat.exit_status if kernel_status is None else kernel_status,
        orderly=heartbeat.shutting_down,
        out_of_memory=kernel_status == -_SIGKILL and oom_kill,
        waited_s=waited_s,
        timeout_s=heartbeat.timeout_s or 0,  # An older hook does not say, so any wait may have timed out.
    )


def coming_exit(heartbeat: Heartbeat, has_raised: bool) -> Exit | None:
    """Return the exit of a live process whose script an uncaught exception or Ctrl-C has ended.

    No other status is believed before the process has gone: an older hook gives that of a `sys.exit` that was caught.
    """
    is_sure = has_raised or heartbeat.exit_status == _INTERRUPTED
    if heartbeat.shutting_down and heartbeat.exit_status and is_sure:
        return Exit(heartbeat.exit_status, orderly=True)
    return None
