"""Works out which of a model's parameters have copies, or other shards, on which ranks."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from watchdog.common.check_protocol import Source
from watchdog.hook.checks import rank_groups
from watchdog.hook.checks.instances import ddp_class, instances_of, loaded_class
from watchdog.hook.checks.rank_groups import RankGroup
from watchdog.hook.checks.transfers import is_plain
from watchdog.hook.collectives import groups

_Holders = tuple[RankGroup | None, str, Any]  # The ranks, if there are others; a `Source`; and one of their groups.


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


def has_local_sgd_hook(ddp: Any) -> bool:
    local_sgd = loaded_class("torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook", "PostLocalSGDState")
    return any(isinstance(state, local_sgd or ()) for _, state in vars(ddp).get("_comm_hooks", ()))


def has_model_averager() -> bool:
    """Return whether the script has one of torch's averagers for local SGD. This may read the whole heap."""
    return bool(instances_of(loaded_class("torch.distributed.algorithms.model_averaging.averagers", "ModelAverager")))


def data_parallel_groups(module: Any) -> list[Any]:
    """Return the process groups whose ranks should each have other data, if this is a DDP or FSDP2 model."""
    if is_ddp(module):
        return [module.process_group]
    states = (part._get_fsdp_state() for part in module.modules() if is_fsdp(part))
    lists = (getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states)
    info = next((group.mesh_info for parameter_groups in lists for group in parameter_groups if group), None)
    found = (getattr(info, name, None) for name in ("shard_process_group", "replicate_process_group"))
    return [group for group in found if group is not None]


def trainable_parameters(root: Any, skipped: set[Any], ignored: Container[str]) -> Iterator[tuple[str, Any]]:
    """Yield the parameters that are neither frozen, nor `ignored` by DDP, nor in the `skipped` submodules."""
    seen = set()
    for prefix, part in root.named_modules(skipped - {root}):
        for own_name, parameter in part._parameters.items():
            if parameter is not None and parameter.requires_grad and id(parameter) not in seen:
                seen.add(id(parameter))
                name = f"{prefix}.{own_name}"  # DDP's reducer keeps the dot even before the root's own parameters.
                if name not in ignored and (name := name.removeprefix(".")) not in ignored:
                    yield name, parameter


def parameters_named(root: Any, names: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield those of these parameters that still exist and are not frozen, without walking the whole model."""
    for name in names:
        *path, own_name = name.split(".")
        part = root
        for key in path:
            part = None if part is None else part._modules.get(key)
        if part is not None and (parameter := part._parameters.get(own_name)) is not None and parameter.requires_grad:
            yield name, parameter


def find_sets(
    torch: Any, module: Any, parameters: list[tuple[str, Any]], known_group: tuple[Any, str], shards: bool = False
) -> list[ParameterSet]:
    """Return the sets of the module's parameters that other ranks have copies of, or with `shards` other shards of.

    `known_group` is the process group that holds copies of the plain parameters, or None, and its `Source`.
    """
    dtensor: Any = loaded_class("torch.distributed.tensor", "DTensor") or ()
    meshes = list(dict.fromkeys(parameter.device_mesh for _, parameter in parameters if isinstance(parameter, dtensor)))
    holders: dict[Any, list[_Holders]] = {}  # By mesh and placements, or by None for plain parameters.
    sets: dict[tuple[Any, ...], ParameterSet] = {}
    for name, parameter in parameters:
        place, tensor = None, parameter
        if isinstance(parameter, dtensor):
            place, tensor = (id(parameter.device_mesh), parameter.placements), parameter._local_tensor
        if (known := holders.get(place)) is None:
            if place is None:
                known = [] if shards else [_copies_of_plain(module, parameters, meshes, *known_group)]
            else:
                known = _holders_of_dtensor(parameter, meshes, shards)
            holders[place] = known
        for ranks, source, group in known:
            if ranks is not None and is_plain(torch, tensor):
                if (found := sets.get(key := (ranks.id, source, tensor.device))) is None:
                    found = sets[key] = ParameterSet(ranks, source, group)
                found.names.append(name)
                found.parameters.append(parameter)
                found.tensors.append(tensor)
    return list(sets.values())


def _along(mesh: Any, dims: Iterable[int], source: str) -> _Holders:
    ranks = rank_groups.along(mesh, chosen) if (chosen := tuple(dims)) else None
    return ranks, source, ranks and mesh.get_group(chosen[0])


def _holders_of_dtensor(parameter: Any, meshes: list[Any], shards: bool) -> list[_Holders]:
    """Return the ranks with copies of a DTensor's local part, or with other shards.

    A layer that tensor parallelism leaves alone, and FSDP2 then shards, lacks the tensor-parallel dimension of the
    model's other parameters. It probably has copies along that.
    """
    mesh, placements = parameter.device_mesh, parameter.placements
    chosen = (not (p.is_replicate() or p.is_partial()) if shards else p.is_replicate() for p in placements)
    found = [_along(mesh, (dim for dim, is_chosen in enumerate(chosen) if is_chosen), Source.DTENSOR)]
    names = set(mesh.mesh_dim_names or ())
    wider = next((other for other in meshes if names < set(other.mesh_dim_names or ())), None)
    if names and wider is not None and not shards:
        lacking = (dim for dim, name in enumerate(wider.mesh_dim_names) if name not in names)
        found.append(_along(wider, lacking, Source.MESH))
    return found


def _copies_of_plain(
    module: Any, parameters: list[tuple[str, Any]], meshes: list[Any], group: Any, source: str
) -> _Holders:
    """Return the ranks that hold copies of the parameters that are not DTensors."""
    if source != Source.DDP and is_fsdp(module):  # It ignores these parameters, or has gathered them for a moment.
        return None, "", None
    if group is not None:
        return rank_groups.of_process_group(group), source, group
    if len(meshes) == 1:
        # A layer that is sharded by its inputs shows tensor parallelism. Experts are sharded by their first dimension.
        placements = (placement for _, parameter in parameters for placement in getattr(parameter, "placements", ()))
        is_tensor_parallel = any(placement.is_shard(1) for placement in placements)
        return _along(meshes[0], range(meshes[0].ndim), Source.MESH if is_tensor_parallel else Source.GUESSED)
    world = groups.distributed().group.WORLD
    return rank_groups.of_process_group(world), Source.GUESSED, world
