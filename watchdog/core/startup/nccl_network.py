"""Which interface NCCL would choose on each node, whether that can work, and what else differs between nodes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct, field, structs

from watchdog.core import fmt
from watchdog.core.grouping import group_by
from watchdog.core.hardware import InterfaceAddress
from watchdog.core.startup import nccl_interface

_MAX_TRIED = 6  # The most interfaces of one node to try.
_ABOUT_ONE_NODE = ("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_HOSTID", "NCCL_RAS_ADDR", "NCCL_TOPO")
_MAY_DIFFER = (*_ABOUT_ONE_NODE, "NCCL_DEBUG", "NCCL_CONF_FILE")  # Prefixes of settings that may differ between nodes.


class Check(Struct, frozen=True):
    """The result of one check of a node or of the network, as `meshdog doctor` prints it."""

    topic: str
    level: Literal["ok", "note", "problem"]
    text: str
    fix: str = field(name="mend", default="")
    node: str = ""


class NodeFacts(Struct, frozen=True, omit_defaults=True):
    """One node's network interfaces, NCCL settings and versions, as its ranks will see them."""

    member: str
    node: str
    machine: str  # The same for daemons that share a network namespace.
    port: int | None = None  # The daemon's port, if it listens on all of the node's addresses.
    addresses: tuple[tuple[str, str], ...] = ()  # Interface and address, if up. Older daemons send no `interfaces`.
    variables: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    interfaces: tuple[InterfaceAddress, ...] = ()  # Every address, in NCCL's order.
    conf: dict[str, str] | None = None  # The settings in the nccl.conf files, or None if those were not read.
    comm_id_address: str = ""  # What the host in NCCL_COMM_ID resolves to on that node.

    @property
    def settings(self) -> dict[str, str]:
        return (self.conf or {}) | self.variables

    @property
    def all_addresses(self) -> Sequence[InterfaceAddress]:
        return self.interfaces or [InterfaceAddress(*pair) for pair in self.addresses]


class ConnectionTarget(Struct, frozen=True, array_like=True):
    """A daemon's address on one interface, which other nodes try to connect to."""

    member: str
    interface: str
    address: str
    port: int


def _usable(facts: NodeFacts) -> dict[str, str]:
    """Return the address of each interface that is up and that NCCL could use."""
    found = nccl_interface.candidates(facts.all_addresses, facts.settings)
    return {entry.interface: entry.address for entry in found if entry.up}


def choice(facts: NodeFacts) -> InterfaceAddress | None:
    """Return the interface and address that NCCL would choose on this node."""
    if facts.comm_id_address:
        return nccl_interface.by_subnet(facts.all_addresses, facts.comm_id_address)
    return nccl_interface.by_name(facts.all_addresses, facts.settings, facts.versions.get("NCCL", ""))


def machines(nodes: Iterable[NodeFacts]) -> list[NodeFacts]:
    """Return one node for each network namespace, sorted by name. Leave out nodes with no known address."""
    ordered = sorted((facts for facts in nodes if facts.addresses), key=lambda facts: facts.node, reverse=True)
    return sorted({facts.machine: facts for facts in ordered}.values(), key=lambda facts: facts.node)


def targets(facts: NodeFacts) -> list[ConnectionTarget]:
    """Return the node's addresses to try: NCCL's choice first, then those that NCCL could use instead."""
    chosen = choice(facts)
    first = [(chosen.interface, chosen.address)] if chosen is not None and chosen.up else []
    others = sorted(_usable(facts).items(), key=lambda pair: pair[0].startswith(("docker", "virbr")))
    ordered = dict.fromkeys([*first, *others])
    outward = [(name, address) for name, address in ordered if not address.startswith(("127.", "fe80"))][:_MAX_TRIED]
    return [ConnectionTarget(facts.member, *pair, facts.port) for pair in outward] if facts.port is not None else []


def connectivity(nodes: Sequence[NodeFacts], failed: Mapping[str, Collection[ConnectionTarget]]) -> list[Check]:
    """Check NCCL's choice on each node, and whether the nodes connect over it.

    `failed` maps the id of each member that tried to connect to the targets that it could not reach.
    """
    choices = {facts.member: choice(facts) for facts in nodes}

    def is_chosen(target: ConnectionTarget) -> bool:
        chosen = choices[target.member]
        return chosen is not None and (target.interface, target.address) == (chosen.interface, chosen.address)

    names = {facts.member: facts.node for facts in nodes}
    found = [_choice_check(facts, alone=len(nodes) == 1) for facts in nodes]
    doubts = [doubt for facts in nodes if len(nodes) > 1 and (doubt := _doubt(facts))]
    broken: dict[frozenset[str], str] = {}
    for member in sorted(failed, key=lambda member: names[member]):
        for target in filter(is_chosen, failed[member]):
            text = f"{names[member]} cannot reach {names[target.member]} on {target.interface} ({target.address})"
            broken.setdefault(frozenset((member, target.member)), text)
    if broken:
        more = f"; and {len(broken) - 4} more pairs" if len(broken) > 4 else ""
        found.append(Check("network", "problem", "; ".join(list(broken.values())[:4]) + more))
    elif len(nodes) > 1 and all(check.level == "ok" for check in found):
        tried = {target.member for facts in nodes for target in targets(facts) if is_chosen(target)}
        untried = [facts.node for facts in nodes if facts.member not in failed or facts.member not in tried]
        if untried:
            text = f"connections to or from {_some(untried)} were not tried"
            return [*found, *doubts, Check("network", "note", text)]
        text = f"all {len(nodes)} nodes connect over the interfaces that NCCL would choose"
        found.append(Check("network", "ok", text))
    fix = _suggest_fix(nodes, failed)
    return [structs.replace(check, fix=fix) if check.level == "problem" else check for check in found] + doubts


def _choice_check(facts: NodeFacts, alone: bool) -> Check:
    chosen = choice(facts)
    if chosen is None:
        return Check("network", "problem", f"NCCL would find no interface {_format_reason(facts)}", node=facts.node)
    text = f"NCCL would choose {chosen.interface} ({chosen.address}) {_format_reason(facts)}"
    if not alone and not chosen.up:
        return Check("network", "problem", f"{text}, which is down", node=facts.node)
    if not alone and chosen.address.startswith("127."):
        return Check("network", "problem", f"{text}, which no other node can reach", node=facts.node)
    return Check("network", "ok", text, node=facts.node)


def _format_reason(facts: NodeFacts) -> str:
    """Return a phrase that names the setting behind NCCL's choice."""
    if not facts.comm_id_address and not nccl_interface.given_pattern(facts.settings):
        return "by default"
    name = "NCCL_COMM_ID" if facts.comm_id_address else "NCCL_SOCKET_IFNAME"
    source = "" if name in facts.variables else " from nccl.conf"
    return f"with {name}={fmt.printable(facts.settings.get(name, ''), 100)}{source}"


def _doubt(facts: NodeFacts) -> Check | None:
    """Return a note if NCCL's choice is uncertain, or if it may not work and cannot be tested."""
    chosen, fix = choice(facts), "Set NCCL_SOCKET_IFNAME to the interface that connects the nodes."
    older = nccl_interface.by_name(facts.all_addresses, facts.settings, "2.27")
    if "NCCL_COMM_ID" in facts.settings and facts.interfaces and not facts.comm_id_address:
        text, fix = "the host in NCCL_COMM_ID did not resolve, so NCCL may not start", "Correct it, or unset it."
    elif chosen is not None and chosen.address.startswith("fe80"):
        text = f"{chosen.interface} has only a link-local address, which other nodes may not reach"
    elif "NCCL" not in facts.versions and not facts.comm_id_address and older is not None and older != chosen:
        text = f"NCCL's version is not known, and one before 2.28 would choose {older.interface} ({older.address})"
    else:
        return None
    return Check("network", "note", text, fix, facts.node)


def _suggest_fix(nodes: Sequence[NodeFacts], failed: Mapping[str, Collection[ConnectionTarget]]) -> str:
    """Return advice on which interface to use, given the connections that failed."""
    if any(facts.comm_id_address for facts in nodes):
        return "NCCL uses the subnet of NCCL_COMM_ID. Give it an address in a subnet that all nodes share, or unset it."
    bad = {target for unreachable in failed.values() for target in unreachable}
    if len(nodes) == 1:
        return f"Set NCCL_SOCKET_IFNAME to one of {', '.join(_usable(nodes[0]))}."
    good = {facts.node: [target.interface for target in targets(facts) if target not in bad] for facts in nodes}
    if not all(good.values()):
        return "No tested interface connects every pair of nodes. Fix the routes or the firewall between the nodes."
    if common := [name for name in good[nodes[0].node] if all(name in names for names in good.values())]:
        # NCCL matches by prefix, so eth1 needs a leading = if there is also an eth10.
        is_prefix = any(name != common[0] and name.startswith(common[0]) for facts in nodes for name in _usable(facts))
        return f"Set NCCL_SOCKET_IFNAME={'=' if is_prefix else ''}{common[0]}, over which every pair connects."
    return f"Set NCCL_SOCKET_IFNAME for each node: {_some([f'{names[0]} on {node}' for node, names in good.items()])}."


def differences(nodes: Sequence[NodeFacts]) -> list[Check]:
    """Return a check for each NCCL setting and each version that differs between the nodes."""
    found = []
    # A node whose files were not read would seem to differ from the rest.
    with_files = all(facts.conf is not None for facts in nodes)
    settings = {facts.node: facts.settings if with_files else facts.variables for facts in nodes}
    for name in sorted({name for values in settings.values() for name in values if name.startswith("NCCL_")}):
        if text := _format_difference({node: values.get(name, "not set") for node, values in settings.items()}):
            level: Literal["note", "problem"] = "note" if name.startswith(_MAY_DIFFER) else "problem"
            fix = "Give it the same value on every node" + (", unless it is meant to differ" if level == "note" else "")
            found.append(Check("settings", level, f"{fmt.printable(name, 100)} differs: {text}", f"{fix}."))
    for name in sorted({name for facts in nodes for name in facts.versions}):
        if text := _format_difference({facts.node: facts.versions[name] for facts in nodes if name in facts.versions}):
            level = "problem" if name in ("NCCL", "torch") else "note"
            found.append(Check("versions", level, f"{name} differs: {text}", "Install the same version everywhere."))
    return found


def _format_difference(values: Mapping[str, str]) -> str:
    """Return which nodes have which value, with the rarest value first, or "" if all nodes agree."""
    nodes_by_value = group_by(sorted(values), lambda node: values[node])
    if len(nodes_by_value) < 2:
        return ""
    rarest = sorted(nodes_by_value.items(), key=lambda item: len(item[1]))[:4]
    return "; ".join(f"{fmt.printable(value, 100)} on {_some(nodes)}" for value, nodes in rarest)


def _some(names: Sequence[str]) -> str:
    return fmt.names(names, 4)
