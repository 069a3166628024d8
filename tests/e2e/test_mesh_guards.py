"""Keys, addresses, and packets that must have no effect."""

import contextlib
import os
import signal
import socket
import sys

import pytest
from harness.daemons import Daemon
from harness.jobs import UNTIL_TOLD
from harness.processes import free_port, wait_for

from watchdog.core.mesh import packets, wire
from watchdog.core.verdicts import Finding, Kind, Verdict
from watchdog.daemon.config.settings import parse_address
from watchdog.daemon.net.mesh_transport import MAX_SERVED

HANGS_WHEN_TOLD = """
    for step in steps():
        if LAST and os.path.exists("hang"):
            sleep_for_ever()
"""
OLD, NEW = "a key for these tests only", "the key that replaces the first"


def dropped(node, reason):
    return node.metric("meshdog_mesh_dropped_total", reason=reason)


def test_spoilt_and_replayed_packets_are_dropped_and_counted_also_after_a_restart(plain, folder):
    with socket.socket(type=socket.SOCK_DGRAM) as peer:
        peer.bind(("127.0.0.1", 0))
        peer.settimeout(30)
        node = Daemon(folder, "node0", flags=["--peer", f"127.0.0.1:{peer.getsockname()[1]}"]).ready()
        job = plain(UNTIL_TOLD, nodes=[node], size=2, ranks=[0])
        keys = [OLD.encode()]
        greeting = packets.unseal(peer.recv(2000), wire.Gossip, keys)

        def message(seq, **fields):
            card = wire.Member("peer", 1, "elsewhere", ((1, 1),), True)
            return wire.Gossip(
                greeting.job, card, greeting.sender.id, seq, 0, greeting.attempt, hosts=greeting.hosts, **fields
            )

        def assert_dropped(packet, reason):
            before = dropped(node, reason)
            peer.sendto(packet, parse_address(node.mesh))
            wait_for(lambda: dropped(node, reason) == before + 1, reason)

        kill = message(1, verdict=Verdict(greeting.attempt, "peer", Finding(Kind.MANUAL, "told to")))
        assert_dropped(packets.seal(kill, keys)[19:], "malformed")
        assert_dropped(packets.seal(kill, [NEW.encode()]), "key")
        assert_dropped(packets.seal(kill, keys)[:-1], "key")
        assert_dropped(packets.seal(kill, keys) + bytes(1400), "oversized")
        assert_dropped(packets.seal(kill, keys).replace(b"MD\x01", b"MD\x02"), "version")
        assert (len(job.running()), node.verdicts(job)) == (1, [])
        peer.sendto(packets.seal(kill, keys), parse_address(node.mesh))
        job.statuses()
        assert_dropped(packets.seal(kill, keys), "replay")

        node.process.kill()
        node.restart()
        job.start(ranks=[0])
        job.wait(lambda: node.status(job).get("step"), "the next run")
        assert_dropped(packets.seal(kill, keys), "stale")
        job.advance(5)
        assert node.status(job)["id"] != greeting.attempt.random_id
        job.touch("finish")
        assert job.statuses()[1:] == [0]


def test_idle_and_garbled_connections_lock_no_peer_out(plain, folder):
    first = Daemon(folder, "node0")
    nodes = [first.ready(), Daemon(folder, "node1", [first]).ready()]
    job = plain(HANGS_WHEN_TOLD, nodes=nodes)
    job.watched(1)
    with contextlib.ExitStack() as stack:

        def connect():
            return stack.enter_context(socket.create_connection(parse_address(first.mesh)))

        connect().sendall(bytes(16) + b"\xff" * 4)
        connect().sendall(bytes(16) + (40).to_bytes(4, "big") + bytes(40))
        wait_for(lambda: (dropped(first, "oversized"), dropped(first, "malformed")) == (1, 1), "both to be counted")
        for _ in range(MAX_SERVED + 20):
            connect()
        wait_for(lambda: dropped(first, "busy") >= 20, "the oldest idlers to go")
        job.touch("hang")
        job.wait(lambda: nodes[1].status(job)["ranks_seen"] == 4, "a roll call to get through", timeout=3)
        job.assert_ended("hang", [3])


def test_a_wrong_key_is_named_on_both_nodes_and_the_right_one_mends_it_without_a_restart(plain, folder):
    first = Daemon(folder, "node0").ready()
    (folder / "other").write_text(NEW)
    second = Daemon(folder, "node1", [first], key="other").ready()
    job = plain(HANGS_WHEN_TOLD, nodes=[first, second])
    for node in job.nodes:
        job.wait(lambda node=node: "signed with another key" in node.log, "the complaint")
        assert "give every node the same key file" in node.run("status").stdout
    assert second.status(job)["nodes"] == ["node1"]
    second.key_file.write_text(OLD)
    job.watched(0), job.watched(1)


def test_keys_are_rotated_under_a_running_job_and_a_bad_file_changes_nothing(plain, folder):
    first = Daemon(folder, "node0", key="key0")
    nodes = [first.ready(), Daemon(folder, "node1", [first], key="key1").ready()]
    job = plain(HANGS_WHEN_TOLD, nodes=nodes)
    job.watched()
    for number, keys in enumerate(([OLD, NEW], [NEW, OLD], [NEW]), start=1):
        for node in nodes:
            (folder / "draft").write_text("\n".join(keys))
            os.replace(folder / "draft", node.key_file)
            node.process.send_signal(signal.SIGHUP)
            wait_for(lambda node=node, number=number: node.log.count("now using") == number, "the new keys")
            job.watched()
    assert [dropped(node, "key") for node in nodes] == [0, 0]
    first.key_file.write_text("short")
    wait_for(lambda: "The keys read before stay in use" in first.troubles(), "the trouble")
    with socket.socket(type=socket.SOCK_DGRAM) as stranger:
        stranger.sendto(packets.seal("anything", [OLD.encode()]), parse_address(first.mesh))
    wait_for(lambda: dropped(first, "key") == 1, "the old key to be refused")
    job.touch("hang")
    job.assert_ended("hang", [3])


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.skipif(not has_ipv6(), reason="needs IPv6 on loopback")
def test_a_mesh_forms_over_ipv6(plain, folder):
    first = Daemon(folder, "node0", host="[::1]")
    nodes = [first.ready(), Daemon(folder, "node1", [first], host="[::1]").ready()]
    plain("train(sleep_for_ever)", nodes=nodes, rank_env=lambda _: {"MASTER_ADDR": "::1"}).assert_ended("hang", [3])


SLOW_RESOLVER = """
import socket, time
from watchdog.cli.main import main
real = socket.getaddrinfo
def look_up(host, *arguments, **options):
    if host == "hangs.invalid":
        time.sleep(3600)
    if host == "unknown.invalid":
        raise socket.gaierror("no such name")
    return real(host, *arguments, **options)
socket.getaddrinfo = look_up
main()
"""


def test_a_peer_is_found_by_name_while_the_look_up_of_another_hangs(plain, folder):
    port = free_port()
    first = Daemon(folder, "node0", port=port)
    peers = ["--peer", "hangs.invalid", "--peer", "unknown.invalid", "--peer", f"localhost:{port}"]
    second = Daemon(folder, "node1", flags=peers, command=[sys.executable, "-c", SLOW_RESOLVER])
    # A name is complained of only while ranks are missing, so the first node's start later.
    job = plain("watchdog.init(); train(sleep_for_ever)", nodes=[first.ready(), second.ready()], ranks=[2, 3])
    job.wait(lambda: "'unknown.invalid' has no address" in second.log, "the complaint")
    job.start(ranks=[0, 1])
    job.processes.sort(key=lambda process: [job.pid(rank) for rank in range(4)].index(process.pid))
    job.assert_ended("hang", [3])
    second.process.terminate()
    assert second.process.wait(30) == 0
