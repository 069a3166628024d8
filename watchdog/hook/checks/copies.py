"""Works out which of a model's parameters have copies, or other shards, on which ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from watchdog.common.check_protocol import Source
from watchdog.hook.checks import rank_groups
from watchdog.hook.checks.instances import ddp_class, loaded_class
from watchdog.hook.checks.rank_groups import RankGroup
from watchdog.hook.checks.transfers import is_plain
from watchdog.hook.collectives import groups


@dataclass
class ParameterSet:
    """Parameters on one device that the same ranks compare. It is not kept, since it would keep them alive."""

    ranks: RankGroup
    source: str
    process_group: Any  # One that these ranks use. Its count of collectives shows whether they are at the same step.
    names: list[str] = field(default_factory=list)
    parameters: list[Any] = field(default_factory=list)
    tensors: list[Any] = field(default_factory=list)  # This rank's part of each parameter.


def is_ddp(module: Any) -> bool:
    return isinstance(module, ddp_class() or ())


def is_fsdp(module: Any) -> bool:
    """Return whether `fully_shard` has been applied to this module."""
    return isinstance(module, loaded_class("torch.distributed.fsdp", "FSDPModule") or ())


def differs_on_purpose(module: Any) -> bool:
    """Return whether this is a DDP model under `join()` or with torch's hook for local SGD."""
    if not is_ddp(module):
        return False
    local_sgd = loaded_class("torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook", "PostLocalSGDState")
    hooks = vars(module).get("_comm_hooks", ())
    return module._join_config.enable or any(isinstance(state, local_sgd or ()) for _, state in hooks)


def data_parallel_groups(module: Any) -> list[Any]:
    """Return the process groups whose ranks should each have other data, if this is a DDP or FSDP2 model."""
    if is_ddp(module):
        return [module.process_group]
    states = (part._get_fsdp_state() for part in module.modules() if is_fsdp(part))
    lists = (getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states)
    info = next((group.mesh_info for parameter_groups in lists for group in parameter_groups if group), None)
    found = (getattr(info, name, None) for name in ("shard_process_group", "replicate_process_group"))
    return [group for group in found if group is not None]


def trainable_parameters(module: Any, skipped: set[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the parameters that are neither frozen, nor ignored by DDP, nor in the `skipped` submodules."""
    ignored, root = (module.parameters_to_ignore, module.module) if is_ddp(module) else ((), module)
    seen = set()
    for prefix, part in root.named_modules(skipped - {root}):
        for own_name, parameter in part._parameters.items():
            if parameter is not None and parameter.requires_grad and id(parameter) not in seen:
                seen.add(id(parameter))
                if (name := f"{prefix}.{own_name}" if prefix else own_name) not in ignored:
                    yield name, parameter


def find_sets(torch: Any, module: Any, skipped: set[Any], given_group: Any, shards: bool = False) -> list[ParameterSet]:
    """Return the sets of parameters that other ranks have copies of, or with `shards` other shards of."""
    dtensor: Any = loaded_class("torch.distributed.tensor", "DTensor") or ()
    sets: dict[tuple[Any, ...], ParameterSet] = {}
    meshes: dict[Any, None] = {}
    plain = []

    def add(ranks: RankGroup, source: str, group: Any, name: str, parameter: Any, tensor: Any) -> None:
        if is_plain(torch, tensor):
            if (found := sets.get(key := (ranks.id, source, tensor.device))) is None:
                found = sets[key] = ParameterSet(ranks, source, group)
            found.names.append(name)
            found.parameters.append(parameter)
            found.tensors.append(tensor)

    placed: dict[tuple[int, Any], tuple[RankGroup, Any] | None] = {}
    for name, parameter in trainable_parameters(module, skipped):
        if not isinstance(parameter, dtensor):
            plain.append((name, parameter))
            continue
        mesh, placements = parameter.device_mesh, parameter.placements
        if (id(mesh), placements) not in placed:
            meshes[mesh], placed[id(mesh), placements] = None, _ranks_by_placement(mesh, placements, shards)
        if (place := placed[id(mesh), placements]) is not None:
            add(place[0], Source.DTENSOR, place[1], name, parameter, parameter._local_tensor)
    ranks, source, group = _copies_of_plain(module, list(meshes), given_group)
    if ranks is not None and not shards:
        for name, parameter in plain:
            add(ranks, source, group, name, parameter, parameter)
    return list(sets.values())


def _ranks_by_placement(mesh: Any, placements: Any, shards: bool) -> tuple[RankGroup, Any] | None:
    """Return the ranks with copies of a DTensor's local part, or with other shards, and one of their process groups."""
    chosen = (not (p.is_replicate() or p.is_partial()) if shards else p.is_replicate() for p in placements)
    dims = tuple(dim for dim, is_chosen in enumerate(chosen) if is_chosen)
    ranks = rank_groups.along(mesh, dims) if dims else None
    return None if ranks is None else (ranks, mesh.get_group(dims[0]))


def _copies_of_plain(module: Any, meshes: list[Any], given_group: Any) -> tuple[RankGroup | None, str, Any]:
    """Return the ranks that hold copies of the parameters that are not DTensors, how that is known, and their group."""
    if is_ddp(module):
        return rank_groups.of_process_group(module.process_group), Source.DDP, module.process_group
    if is_fsdp(module):  # It ignores these parameters, or has gathered them for a moment.
        return None, "", None
    if given_group is not None:
        return rank_groups.of_process_group(given_group), Source.GIVEN, given_group
    if len(meshes) == 1:
        return rank_groups.along(meshes[0], tuple(range(meshes[0].ndim))), Source.GUESSED, meshes[0].get_group(0)
    world = groups.distributed().group.WORLD
    return rank_groups.of_process_group(world), Source.GUESSED, world
