"""Which interface NCCL would choose on each node, whether that can work, and what else differs between nodes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct, field

from watchdog.core import fmt
from watchdog.core.hardware import InterfaceAddress
from watchdog.core.startup import nccl_interface

_MAX_TRIED = 6
_OF_THE_NODE = (
    "NCCL_SOCKET_IFNAME",
    "NCCL_IB_HCA",
    "NCCL_HOSTID",
    "NCCL_RAS_ADDR",
    "NCCL_DEBUG",
    "NCCL_TOPO",
    "NCCL_CONF_FILE",
)


class Check(Struct, frozen=True):
    topic: str
    level: Literal["ok", "note", "problem"]
    text: str
    fix: str = field(name="mend", default="")
    node: str = ""


class NodeFacts(Struct, frozen=True, omit_defaults=True):
    """One node, as its ranks will find it."""

    member: str
    node: str
    machine: str  # Alike for daemons that share a network namespace.
    port: int | None = None  # On which it answers at every address, if it does.
    addresses: tuple[tuple[str, str], ...] = ()  # Of the interfaces that are up. Older daemons give only these.
    variables: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    interfaces: tuple[InterfaceAddress, ...] = ()  # Every address, in NCCL's order.
    conf: dict[str, str] | None = None  # From the nccl.conf files. None where they were not read.
    comm_id_address: str = ""  # What the host in NCCL_COMM_ID resolves to there.

    @property
    def settings(self) -> dict[str, str]:
        return (self.conf or {}) | self.variables

    @property
    def all_addresses(self) -> Sequence[InterfaceAddress]:
        return self.interfaces or [InterfaceAddress(*each) for each in self.addresses]


class Target(Struct, frozen=True, array_like=True):
    member: str
    interface: str
    address: str
    port: int


def _usable(facts: NodeFacts) -> dict[str, str]:
    found = nccl_interface.candidates(facts.all_addresses, facts.settings)
    return {each.interface: each.address for each in found if each.up}


def choice(facts: NodeFacts) -> InterfaceAddress | None:
    """The interface and the address on which NCCL's ranks would meet."""
    if facts.comm_id_address:
        return nccl_interface.by_subnet(facts.all_addresses, facts.comm_id_address)
    return nccl_interface.by_name(facts.all_addresses, facts.settings, facts.versions.get("NCCL", ""))


def _is(target: Target, chosen: InterfaceAddress | None) -> bool:
    return chosen is not None and (target.interface, target.address) == (chosen.interface, chosen.address)


def machines(nodes: Iterable[NodeFacts]) -> list[NodeFacts]:
    """One for each network namespace whose interfaces are known."""
    ordered = sorted((facts for facts in nodes if facts.addresses), key=lambda facts: facts.node, reverse=True)
    return sorted({facts.machine: facts for facts in ordered}.values(), key=lambda facts: facts.node)


def targets(facts: NodeFacts) -> list[Target]:
    """Its chosen interface first, then those that might do instead."""
    chosen = choice(facts)
    first = [(chosen.interface, chosen.address)] if chosen is not None and chosen.up else []
    others = sorted(_usable(facts).items(), key=lambda each: each[0].startswith(("docker", "virbr")))
    ordered = dict.fromkeys([*first, *others])
    outward = [each for each in ordered if not each[1].startswith(("127.", "fe80"))][:_MAX_TRIED]
    return [Target(facts.member, *each, facts.port) for each in outward] if facts.port is not None else []


def connectivity(nodes: Sequence[NodeFacts], failed: Mapping[str, Collection[Target]]) -> list[Check]:
    """`failed` has, for each member that tried, the targets that it could not reach."""
    chosen = {facts.member: choice(facts) for facts in nodes}
    names = {facts.member: facts.node for facts in nodes}
    found = [_choice_check(facts, alone=len(nodes) == 1) for facts in nodes]
    doubts = [doubt for facts in nodes if len(nodes) > 1 and (doubt := _doubt(facts))]
    broken: dict[frozenset[str], str] = {}
    for member, its in sorted(failed.items(), key=lambda item: names[item[0]]):
        for each in (each for each in its if _is(each, chosen[each.member])):
            text = f"{names[member]} cannot reach {names[each.member]} on {each.interface} ({each.address})"
            broken.setdefault(frozenset((member, each.member)), text)
    if broken:
        more = f"; and {len(broken) - 4} more pairs" * (len(broken) > 4)
        found.append(Check("network", "problem", "; ".join(list(broken.values())[:4]) + more))
    elif len(nodes) > 1 and all(check.level == "ok" for check in found):
        tried = {each.member for facts in nodes for each in targets(facts) if _is(each, chosen[each.member])}
        untried = [facts.node for facts in nodes if facts.member not in failed or facts.member not in tried]
        if untried:
            return [*found, *doubts, Check("network", "note", f"connections of {_some(untried)} were not tried")]
        found.append(
            Check("network", "ok", f"all {len(nodes)} nodes connect over the interfaces that NCCL would choose")
        )
    fix = _mend(nodes, failed)
    return [Check(c.topic, c.level, c.text, fix, c.node) if c.level == "problem" else c for c in found] + doubts


def _choice_check(facts: NodeFacts, alone: bool) -> Check:
    chosen = choice(facts)
    if chosen is None:
        return Check("network", "problem", f"NCCL would find no interface {_why(facts)}", node=facts.node)
    text = f"NCCL would choose {chosen.interface} ({chosen.address}) {_why(facts)}"
    if not alone and not chosen.up:
        return Check("network", "problem", f"{text}, which is down", node=facts.node)
    if not alone and chosen.address.startswith("127."):
        return Check("network", "problem", f"{text}, which no other node can reach", node=facts.node)
    return Check("network", "ok", text, node=facts.node)


def _why(facts: NodeFacts) -> str:
    if not facts.comm_id_address and not nccl_interface.given_pattern(facts.settings):
        return "by default"
    name = "NCCL_COMM_ID" if facts.comm_id_address else "NCCL_SOCKET_IFNAME"
    source = "" if name in facts.variables else " from nccl.conf"
    return f"with {name}={fmt.printable(facts.settings.get(name, ''), 100)}{source}"


def _doubt(facts: NodeFacts) -> Check | None:
    """Return a note where NCCL's choice is not sure, or may not work and cannot be tried."""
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


def _mend(nodes: Sequence[NodeFacts], failed: Mapping[str, Collection[Target]]) -> str:
    if any(facts.comm_id_address for facts in nodes):
        return "NCCL takes the interface in the subnet of NCCL_COMM_ID: give it an address that all share, or unset it."
    bad = {each for its in failed.values() for each in its}
    if len(nodes) == 1:
        return f"Set NCCL_SOCKET_IFNAME to one of {', '.join(_usable(nodes[0]))}."
    good = {facts.node: [each.interface for each in targets(facts) if each not in bad] for facts in nodes}
    if not all(good.values()):
        return "No interface was seen to connect every pair: mend the routes or the firewall between them."
    if common := [name for name in good[nodes[0].node] if all(name in its for its in good.values())]:
        alike = any(name != common[0] and name.startswith(common[0]) for each in nodes for name in _usable(each))
        return f"Set NCCL_SOCKET_IFNAME={'=' * alike}{common[0]}, over which every pair connects."
    return f"Set NCCL_SOCKET_IFNAME for each node: {_some([f'{its[0]} on {node}' for node, its in good.items()])}."


def differences(nodes: Sequence[NodeFacts]) -> list[Check]:
    found = []
    # A node whose files were not read would seem to differ from the rest.
    with_files = all(facts.conf is not None for facts in nodes)
    settings = {facts.node: facts.settings if with_files else facts.variables for facts in nodes}
    for name in sorted({name for its in settings.values() for name in its if name.startswith("NCCL_")}):
        if text := _differs({node: its.get(name, "not set") for node, its in settings.items()}):
            level: Literal["note", "problem"] = "note" if name.startswith(_OF_THE_NODE) else "problem"
            fix = "Give it one value on every node" + ", unless the nodes differ so" * (level == "note")
            found.append(Check("settings", level, f"{fmt.printable(name, 100)} differs: {text}", f"{fix}."))
    for name in sorted({name for facts in nodes for name in facts.versions}):
        if text := _differs({facts.node: facts.versions[name] for facts in nodes if name in facts.versions}):
            level = "problem" if name in ("NCCL", "torch") else "note"
            found.append(Check("versions", level, f"{name} differs: {text}", "Install one version on every node."))
    return found


def _differs(values: Mapping[str, str]) -> str:
    alike = defaultdict(list)
    for node, value in sorted(values.items()):
        alike[value].append(node)
    ordered = sorted(alike, key=lambda value: len(alike[value]))[:4] if len(alike) > 1 else []
    return "; ".join(f"{fmt.printable(value, 100)} on {_some(alike[value])}" for value in ordered)


def _some(names: Sequence[str]) -> str:
    return fmt.some(names, 4)
