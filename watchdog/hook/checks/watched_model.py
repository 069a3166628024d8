"""One model's steps and beats, and the fingerprints that are due at them."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from watchdog.common import shm_layout
from watchdog.common.check_protocol import MAX_CHECKS, CheckKind, Source
from watchdog.hook.checks import copies
from watchdog.hook.checks.copies import ParameterSet
from watchdog.hook.checks.fingerprints import Fingerprint, few_of
from watchdog.hook.checks.known_sets import KnownSet
from watchdog.hook.checks.outbox import id_of
from watchdog.hook.checks.schedule import Schedule
from watchdog.hook.collectives import groups
from watchdog.hook.isolation.unpatched import time

_STEPS_TO_TAKE_OVER = 16  # Another optimizer is counted once it has made this many steps while the first made none.
_BEATS_TO_TAKE_OVER = 256  # After so many beats with no step, whole fingerprints are taken at beats again.
_SEARCHED_STEPS, _SEARCH_INTERVAL_S = 4, 60  # After the first steps, a new or unfrozen parameter is found this late.
_numbers: defaultdict[str, "itertools.count[int]"] = defaultdict(itertools.count)  # To tell alike models apart.


class WatchedModel:
    """A DDP model, an FSDP2 model, or the rest of a model that was passed to `watch`. It holds only weak references.

    Fingerprints are taken just before a step of one optimizer, where every copy must be up to date, and are indexed by
    its steps. Beats would not do: a rank may beat while it evaluates alone. They serve only if no step is seen.
    It outlives its DDP wrapper, because `model = model.module` frees that, and no gradients are exchanged afterwards.
    """

    def __init__(self, module: Any, cells: memoryview) -> None:
        self.module = weakref.ref(module)
        self.skipped: weakref.WeakSet[Any] = weakref.WeakSet()  # Submodules that are watched as models of their own.
        self.group: weakref.ref[Any] | None = None  # The `group` argument of `watch`.
        self.is_given = False  # It was passed to `watch`, so all its weights should be equal at a beat.
        self._cells = cells
        self._optimizer: weakref.ref[Any] | None = None
        self._updates = self._other_steps = self._beats = self._beats_at_last_step = 0
        self._step_schedule, self._beat_schedule = Schedule(), Schedule()
        self._check_ids: dict[tuple[Any, ...], str] = {}
        # The few parameters that are read at beats. They are names, as `swap_tensors` refuses a weakly referenced one.
        self._few_names: list[str] = []
        self._known_sets: list[KnownSet] = []
        self._searched_at = 0.0
        self._differs_on_purpose = self._has_been_in_training_mode = False
        self._has_averager: bool | None = None
        self._inner = self.module  # Without DDP's wrapper.
        self._ddp_group: weakref.ref[Any] | None = None
        self._ignored: frozenset[str] = frozenset()
        if copies.is_ddp(module):
            self._read_wrapper(module)

    def _read_wrapper(self, ddp: Any) -> None:
        self._inner, self._ddp_group = weakref.ref(ddp.module), weakref.ref(ddp.process_group)
        self._ignored = frozenset(ddp.parameters_to_ignore)
        self._differs_on_purpose |= ddp._join_config.enable or copies.has_local_sgd_hook(ddp)

    def _parameters(self) -> Iterator[tuple[str, Any]]:
        inner = self._inner()
        return iter(()) if inner is None else copies.trainable_parameters(inner, set(self.skipped), self._ignored)

    def has_a_gradient(self) -> bool:
        """Return whether its first parameter has a gradient."""
        return any(parameter.grad is not None for _, parameter in itertools.islice(self._parameters(), 1))

    def is_trained_by(self, optimizer: Any) -> bool:
        trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return any(id(parameter) in trained for _, parameter in self._parameters())

    def count_step(self, optimizer: Any, now: float) -> bool:
        """Count a step that one of its optimizers is about to make, and return whether fingerprints are due."""
        if self._ddp_group is not None and (ddp := self.module()) is not None:
            self._differs_on_purpose |= ddp._join_config.enable  # The wrapper may be gone by the next fingerprint.
        if self._optimizer is None or self._other_steps >= _STEPS_TO_TAKE_OVER:
            self._optimizer = weakref.ref(optimizer)
        if self._optimizer() is not optimizer:
            self._other_steps += 1
            return False
        self._updates, self._other_steps, self._beats_at_last_step = self._updates + 1, 0, self._beats
        return self._step_schedule.is_due(self._updates - 1, now)

    def count_beat(self, now: float) -> bool:
        """Count a beat, and return whether fingerprints are due.

        Beats during an evaluation do not count: one rank may make them alone, and with other weights swapped in.
        Some scripts never call `train()`, so eval mode shows an evaluation only once the other mode has been seen.
        """
        if (inner := self._inner()) is None:
            return False
        if self._updates and self.module() is None:  # With another optimizer, each rank may now train its own.
            return False
        if inner.training:
            self._has_been_in_training_mode = True
        elif self._has_been_in_training_mode:
            return False
        self._beats += 1
        return self._beat_schedule.is_due(self._beats, now)

    def before_step(self, torch: Any) -> list[Fingerprint]:
        """Start the fingerprints of the copied parameters."""
        index = self._updates - 1
        if (ddp := self._ddp_group and self.module()) is not None:
            self._read_wrapper(ddp)
        if self._differs_on_purpose:
            return []
        is_recent = index > _SEARCHED_STEPS and time.monotonic() - self._searched_at < _SEARCH_INTERVAL_S
        sets = [found for known in self._known_sets if is_recent and (found := known.read())]
        if not sets or len(sets) < len(self._known_sets):
            sets = self._search(torch)
        checks = (known.check for known in self._known_sets)
        return [self._start(torch, CheckKind.WEIGHTS, index, *both) for both in zip(sets, checks, strict=True)]

    def _search(self, torch: Any) -> list[ParameterSet]:
        """Walk the model, and return its sets of copied parameters. They are remembered for later steps."""
        sets, self._searched_at = self._sets(torch), time.monotonic()
        self._known_sets = [KnownSet(self._inner(), found, self._check_id(CheckKind.WEIGHTS, found)) for found in sets]
        self._few_names = [name for found in sets if found.source not in Source.UNSURE for name in few_of(found).names]
        return sets

    def first_shards(self, torch: Any) -> list[Fingerprint]:
        """Before the first step, start one fingerprint of the largest set of sharded matrices.

        Single matrices, or a smaller set such as experts that are made by copying, may rightly have equal shards.
        """
        sets = filter(_matrices, self._sets(torch, shards=True) if self._updates == 1 else [])
        if (largest := max(sets, key=lambda found: len(_matrices(found)), default=None)) is None:
            return []
        fingerprint = self._start(torch, CheckKind.SHARDS, 0, largest)
        fingerprint.require_variety(_matrices(largest)[:16])
        return [fingerprint]

    def at_beat(self, torch: Any) -> list[Fingerprint]:
        """Start a fingerprint of a few parameters, and of all of them if no optimizer is seen to step."""
        has_stepped = self._updates > 0 and self._beats - self._beats_at_last_step < _BEATS_TO_TAKE_OVER
        started = []
        for found in self._sets(torch, names=self._few_names if has_stepped else None):
            if found.source not in Source.UNSURE:
                few = found if has_stepped else few_of(found)
                started.append(self._start(torch, CheckKind.FEW_AT_BEAT, self._beats, few))
            if self.is_given and not has_stepped:
                started.append(self._start(torch, CheckKind.WEIGHTS_AT_BEAT, self._beats, found))
        return started

    def _sets(self, torch: Any, shards: bool = False, names: list[str] | None = None) -> list[ParameterSet]:
        if self._ddp_group is not None and (ddp := self.module()) is not None:
            self._read_wrapper(ddp)
        if (inner := self._inner()) is None or self._differs_on_purpose:
            return []
        parameters = self._parameters() if names is None else copies.parameters_named(inner, names)
        group, source = (self.group, Source.GIVEN) if self._ddp_group is None else (self._ddp_group, Source.DDP)
        sets = copies.find_sets(torch, inner, list(parameters), (group and group(), source), shards)
        if self._has_averager is None and any(found.source in Source.UNSURE for found in sets):
            self._has_averager = copies.has_model_averager()
        return [found for found in sets if not (self._has_averager and found.source in Source.UNSURE)]

    def _start(self, torch: Any, kind: str, index: int, parameters: ParameterSet, check: str = "") -> Fingerprint:
        ranks, step = parameters.ranks, self._cells[shm_layout.STEP]
        fields = {
            "check": check or self._check_id(kind, parameters),
            "kind": kind,
            "source": parameters.source,
            "rank": ranks.rank,
            "size": ranks.size,
            "next_rank": ranks.next_rank,
            "index": index,
            "step": None if step == shm_layout.NO_STEP else step,
            "step_is_counted": shm_layout.beats_are_automatic(self._cells),
            "collectives": groups.issued(parameters.process_group) or 0,
            "updates": 0 if kind in (CheckKind.WEIGHTS, CheckKind.SHARDS) else self._updates,
            "save_calls": self._cells[shm_layout.SAVE_CALLS],
        }
        return Fingerprint(torch, parameters, fields)

    def _check_id(self, kind: str, parameters: ParameterSet) -> str:
        """Return an id that two ranks share only if their hashes are of the same parameters, laid out alike."""
        layout = tuple((tensor.shape, tensor.stride(), tensor.dtype) for tensor in parameters.tensors)
        device = parameters.tensors[0].device.type
        key = (kind, parameters.ranks.id, parameters.source, device, tuple(parameters.names), layout)
        if (check := self._check_ids.get(key)) is None:
            if len(self._check_ids) >= MAX_CHECKS:
                del self._check_ids[next(iter(self._check_ids))]
            check = self._check_ids[key] = id_of(alike := id_of(key), next(_numbers[alike]))
        return check


def _matrices(parameters: ParameterSet) -> list[Any]:
    """Return the weights of linear layers and convolutions. One with three dimensions may be a stack of experts."""
    return [tensor for tensor in parameters.tensors if tensor.dim() == 2 or tensor.dim() > 3]
