"""Decides which GPUs one rank uses, without CUDA: from NVML's lists of processes, or else from its visible GPUs."""

from collections.abc import Callable, Container, Iterable

from watchdog.core.hardware import Gpu
from watchdog.core.health.placement import VisibleGpus, presumed

_CONTEXT_BYTES = 1 << 30  # A CUDA context with nothing else in it takes less.


class UsedGpus:
    """The GPUs that one rank uses, and whether that is sure. A fault ends a job at once only if it is sure."""

    def __init__(self, pid: int, sees_host_pids: bool, open_minors: Callable[[], Container[int]]) -> None:
        """`open_minors` returns the GPU device files that the rank has open. It is slow, so it is seldom called."""
        self.uuids: tuple[str, ...] = ()  # The main GPU, on which the rank has the most memory, comes first.
        self.sure = False
        self._pid, self._sees_host_pids, self._open_minors = pid, sees_host_pids, open_minors
        self._memory: dict[str, int] = {}  # The rank's bytes on each GPU. Kept while a GPU cannot be read.
        self._peak: dict[str, int] = {}

    @property
    def stray(self) -> tuple[str, ...]:
        """The GPUs, other than the main one, on which the rank has little more than a CUDA context.

        Here the main GPU is chosen by peak memory, because a rank that exits may free its main GPU first.
        """
        main = max(self._peak, key=self._peak.__getitem__, default=None)
        others = (uuid for uuid in self.uuids if main not in (None, uuid))
        return tuple(uuid for uuid in others if self._memory.get(uuid, 0) < _CONTEXT_BYTES)

    @property
    def used(self) -> set[str]:
        """The rank's GPUs, without the stray ones."""
        return set(self.uuids) - set(self.stray)

    def update(
        self, gpus: Iterable[Gpu], faulty: Container[str], visible: VisibleGpus, local_rank: int | None, local_size: int
    ) -> None:
        """Set `uuids` and `sure` from the `gpus` read since the rank started. `faulty` has the fault log's UUIDs."""
        for gpu in gpus:
            if gpu.processes is None:
                continue
            # In a container the driver's pids may be the host's, and one may equal the rank's by chance.
            trust_pids = self._sees_host_pids or gpu in visible.gpus
            if own := [listed.memory_bytes or 0 for listed in gpu.processes if trust_pids and listed.pid == self._pid]:
                self._memory[gpu.uuid] = sum(own)
                self._peak[gpu.uuid] = max(sum(own), self._peak.get(gpu.uuid, 0))
            elif gpu.processes or gpu.uuid not in faulty:  # An empty list from a faulty GPU proves nothing.
                self._memory.pop(gpu.uuid, None)
        if self._memory:
            self.uuids, self.sure = tuple(sorted(self._memory, key=lambda uuid: -self._memory[uuid])), True
        elif self._peak:  # The rank is exiting, or has freed its GPUs.
            self.sure = False
        else:
            self._presume(*presumed(visible, local_rank, local_size), faulty)

    def _presume(self, gpu: Gpu | None, must_use: bool, faulty: Container[str]) -> None:
        """Presume that a rank that NVML has never listed uses `gpu`.

        That is `sure` only if the rank must use that GPU and has it open, and NVML's pids are missing or unusable.
        """
        if gpu and self.uuids == (gpu.uuid,) and gpu.value("memory_used_bytes") is None and gpu.uuid in faulty:
            return  # The GPU has failed and no longer shows whether it is in use, so keep the earlier answer.
        self.uuids, self.sure = (gpu.uuid,) if gpu else (), False
        if gpu and must_use and (gpu.processes is None or (gpu.processes and not self._sees_host_pids)):
            self.sure = gpu.minor in self._open_minors()
