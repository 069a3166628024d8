"""Which interface NCCL would choose, by its version, its variables and its files, and what the doctor reports."""

import os
import socket
from types import SimpleNamespace

import pytest

from collectors import fabric, nccl_conf
from watchdog.core.hardware import InterfaceAddress
from watchdog.core.startup import nccl_interface, nccl_network
from watchdog.core.startup.nccl_network import NodeFacts

LO, ETH = InterfaceAddress("lo", "127.0.0.1", 8), InterfaceAddress("eth0", "10.0.0.5", 24)
VIRBR, IB = InterfaceAddress("virbr0", "192.168.122.1", 24), InterfaceAddress("ib0", "10.1.0.5", 16)
IB_DOWN = InterfaceAddress("ib0", "10.1.0.5", 16, up=False)
LINK_LOCAL, GLOBAL = InterfaceAddress("eno1", "fe80::1", 64), InterfaceAddress("eno2", "2001:db8::5", 64)


def node(*interfaces, name="a", version="2.29.7", **fields):
    up = tuple((entry.interface, entry.address) for entry in interfaces if entry.up)
    versions = {"NCCL": version} if version else {}
    return NodeFacts(name, name, name, 7947, up, versions=versions, **{"interfaces": interfaces} | fields)


def findings(facts):
    """Return the notes and problems about a node, when it is checked together with a healthy node that reaches it."""
    checks = nccl_network.connectivity([facts, node(ETH, name="b")], {"a": (), "b": ()})
    return [f"{check.level}: {check.text}" for check in checks if check.level != "ok" and check.node]


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (node(LO, ETH, IB), IB),
        (node(LO, ETH, IB_DOWN, version="2.28.3"), ETH),
        (node(LO, ETH, IB_DOWN, version="2.27.7"), IB_DOWN),
        (node(LO, VIRBR, ETH, version="2.28.3"), ETH),
        (node(LO, VIRBR, ETH, version="2.27.7"), VIRBR),
        (node(LO, VIRBR, ETH, version="2.9.9"), VIRBR),
        (node(LO, LINK_LOCAL, GLOBAL), LINK_LOCAL),
        (node(ETH, GLOBAL, variables={"NCCL_SOCKET_FAMILY": "AF_INET6"}), GLOBAL),
        (node(ETH, IB, variables={"NCCL_SOCKET_IFNAME": "e"}), IB),
        (node(ETH, IB, conf={"NCCL_SOCKET_IFNAME": "eth"}), ETH),
        (node(ETH, IB, conf={"NCCL_SOCKET_IFNAME": "eth"}, variables={"NCCL_SOCKET_IFNAME": "=ib0"}), IB),
        (node(ETH, IB, comm_id_address="10.0.0.1", variables={"NCCL_SOCKET_IFNAME": "ib"}), ETH),
        (node(ETH, GLOBAL, comm_id_address="2001:db8::1"), GLOBAL),
        (node(ETH, IB, comm_id_address="10.9.0.1"), None),
        (node(LO, ETH, interfaces=()), InterfaceAddress("eth0", "10.0.0.5")),  # As an older daemon describes it.
    ],
)
def test_the_interface_that_nccl_would_choose(facts, expected):
    assert nccl_network.choice(facts) == expected


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        (node(ETH, IB_DOWN), None),
        (node(ETH, IB_DOWN, version="2.27.7"), "problem: NCCL would choose ib0 (10.1.0.5) by default, which is down"),
        (node(VIRBR, ETH, version=""), "note: NCCL's version is not known, and one before 2.28 would choose virbr0"),
        (node(ETH, VIRBR, version=""), None),
        (node(LINK_LOCAL, GLOBAL), "note: eno1 has only a link-local address"),
        (node(ETH, conf={"NCCL_SOCKET_IFNAME": "ib"}), "no interface with NCCL_SOCKET_IFNAME=ib from nccl.conf"),
        (node(ETH, variables={"NCCL_COMM_ID": "x:1"}, comm_id_address="10.9.0.1"), "no interface with NCCL_COMM_ID"),
        (node(ETH, variables={"NCCL_COMM_ID": "x:1"}), "note: the host in NCCL_COMM_ID did not resolve"),
    ],
)
def test_what_the_doctor_reports_about_the_choice(facts, words):
    assert [words in finding for finding in findings(facts)] == ([True] if words else [])


def test_an_interface_that_is_down_is_neither_tried_nor_advised():
    nodes = [node(ETH, IB_DOWN, name=name, version="2.27.7") for name in "ab"]
    assert [target.interface for target in nccl_network.targets(nodes[0])] == ["eth0"]
    assert "NCCL_SOCKET_IFNAME=eth0," in nccl_network.connectivity(nodes, {"a": (), "b": ()})[0].fix


@pytest.mark.parametrize(("other", "differs"), [({}, True), ({"NCCL_ALGO": "Tree"}, False), (None, False)])
def test_the_files_settings_are_compared_only_if_every_node_has_read_its_own(other, differs):
    nodes = [node(ETH, conf={"NCCL_ALGO": "Tree"}), node(ETH, name="b", conf=other)]
    assert bool(nccl_network.differences(nodes)) == differs


@pytest.mark.parametrize(("given", "host"), [("n0:29500", "n0"), ("[fe80::1%eth0]:29500", "fe80::1"), ("", "")])
def test_the_host_in_the_comm_id(given, host):
    assert nccl_interface.comm_id_host({"NCCL_COMM_ID": given}) == host


@pytest.mark.parametrize(("version", "expected"), [("2.21.5", ""), ("2.23.4", "mine"), ("", "mine")])
def test_only_a_recent_nccl_reads_the_file_that_a_variable_names(version, expected):
    assert nccl_interface.user_file({"NCCL_CONF_FILE": "mine"}, version) == expected


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home directory, with the system's file in it too."""
    monkeypatch.setattr(nccl_conf.pwd, "getpwuid", lambda uid: SimpleNamespace(pw_dir=tmp_path))
    monkeypatch.setattr(nccl_conf, "_SYSTEM_FILE", str(tmp_path / "system.conf"))
    return tmp_path


def test_the_users_file_overrides_the_systems_and_the_first_line_overrides_later_ones(home, monkeypatch):
    (home / "system.conf").write_text("NCCL_ALGO=Ring\nNCCL_SOCKET_IFNAME==eth0\n# NCCL_DEBUG=INFO\nNCCL_X = 1\nA=1")
    (home / ".nccl.conf").write_text("NCCL_ALGO=Tree\nNCCL_ALGO=NVLS\n")
    (home / "named").write_text("NCCL_PROTO=LL\n")
    monkeypatch.chdir(home)
    common = {"NCCL_SOCKET_IFNAME": "=eth0"}
    assert nccl_conf.read(os.getpid(), os.geteuid()) == common | {"NCCL_ALGO": "Tree"}
    assert nccl_conf.read(os.getpid(), os.geteuid(), "named") == common | {"NCCL_ALGO": "Ring", "NCCL_PROTO": "LL"}


def test_neither_a_pipe_nor_a_file_that_the_ranks_user_may_not_open_is_read(home):
    os.mkfifo(home / "system.conf")
    (home / ".nccl.conf").write_text("NCCL_ALGO=Tree\n")
    (home / ".nccl.conf").chmod(0o600)
    assert nccl_conf.read(os.getpid(), os.geteuid() + 1) == {}


def test_addresses_are_read_in_nccls_order_with_their_subnet_and_state(monkeypatch):
    def entry(address, netmask):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return SimpleNamespace(family=family, address=address, netmask=netmask)

    mask = "ffff:ffff:ffff:ffff::"
    addresses = {
        "eno2": [entry("2001:db8::5", mask)],
        "ib0": [entry("10.1.0.5", "255.255.0.0")],
        "eno1": [entry("fe80::1%eno1", mask)],
    }
    monkeypatch.setattr(fabric.psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(fabric.psutil, "net_if_stats", lambda: {"ib0": SimpleNamespace(isup=False)})
    monkeypatch.setattr(fabric.socket, "if_nameindex", lambda: [(2, "eno1"), (3, "eno2"), (4, "ib0")])
    assert fabric.read_interfaces() == [IB_DOWN, LINK_LOCAL, GLOBAL]
    assert fabric.read_addresses() == [("eno2", "2001:db8::5"), ("eno1", "fe80::1")]
