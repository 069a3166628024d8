"""NCCL's errors and its RAS port. The ranks use gloo, raise NCCL's words, and serve a stand-in for RAS."""

import textwrap

import pytest
from harness.jobs import HERE, SHORT
from harness.processes import free_port

SERVE = f"sys.path.append({str(HERE)!r}); import ras_server\n"


def asking(**changes):
    """Each pretended node has a port of its own, as each real one has its own loopback."""
    envs = [{"NCCL_RAS_ADDR": f"localhost:{free_port()}", "MESHDOG_NCCL_RAS": "on"} | changes for _ in range(2)]
    return lambda rank: envs[rank // 2]


def commands(job):
    path = job.folder / "ras-commands"
    return path.read_text().splitlines() if path.exists() else []


def nccl_report(job, incident):
    return job.wait(lambda: job.nodes[0].evidence(incident)["nccl"], "NCCL's report")


def test_a_failed_connect_names_both_ends_and_the_interface_settings(gloo):
    body = """
        def fail():
            keep_sockets_open()
            raise dist.DistBackendError(
                "NCCL error in: NCCLUtils.hpp:268, unhandled system error, NCCL version 2.29.7\\nLast error:\\n"
                "socketPollConnect: connect to 127.0.0.1<45123> returned No route to host, exceeded error retry count"
            )
        train(fail)
    """
    report = gloo(body, env={"NCCL_SOCKET_IFNAME": "^docker"}).assert_ended("crash", [])
    assert "NCCL on rank 3 (node1) could not connect to port 45123 of 127.0.0.1 (lo of node0" in report
    assert "No route to host" in report
    assert "NCCL_SOCKET_IFNAME=^docker, NCCL_SOCKET_FAMILY is not set" in report
    assert "node1 has " in report


def test_a_broken_fabric_blames_its_node_and_keeps_the_last_error(gloo):
    body = """
        warm_up()
        if RANK >= 2:
            keep_sockets_open()
            raise dist.DistBackendError(
                f"NCCL error in: NCCLUtils.cpp:93, unhandled cuda error, NCCL version 2.29.3{' ' * 5000}\\n"
                "Last error:\\nFailed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 1"
            )
        warm_up(10**9)
    """
    job = gloo(body)
    report = job.assert_ended("crash", [2, 3])
    assert "NCCL failed on node1" in report
    assert "Last error: Failed to bind NVLink SHARP" in report
    assert "Fabric Manager" in report
    assert job.verdict("crash", [2, 3])["severity"] == "critical"


@pytest.mark.parametrize(("knows_json", "version"), [(True, "2.29.7"), (False, "2.26.2")])
def test_ras_is_asked_once_after_the_verdict_is_stored_and_before_any_rank_is_ended(gloo, nodes, knows_json, version):
    body = SERVE + textwrap.dedent(f"""
        def on_query():
            time.sleep(1)
            living = [Path(f"/proc/{{Path(f'pid-{{n}}').read_text()}}/exe").exists() for n in range(WORLD)]
            stored = Path({str(nodes[0].state_dir.parent)!r}).glob("*/incidents/*.json")
            safe = any(os.environ["MESHDOG_JOB"] + '","kind":"hang' in each.read_text() for each in stored)
            Path("seen").write_text(str([all(living), safe]))
        ras_server.serve({knows_json}, on_query)
        train(sleep_for_ever)
    """)
    job = gloo(body, rank_env=asking())
    job.assert_ended("hang", [3])
    report = nccl_report(job, job.verdict("hang", [3]))
    assert report["version"] == version
    assert [["10.0.0.11", 4102]] in [each.get("processes") for each in report["problems"] if each["kind"] == "mismatch"]
    assert job.read("seen") == "[True, True]"
    assert commands(job) == ["CLIENT PROTOCOL 2", "TIMEOUT 1", "SET FORMAT json", "VERBOSE STATUS"]
    assert "pid 977 on 10.0.0.12" in nodes[0].run("explain", job.verdict("hang", [3])["id"]).stdout


def test_ras_is_asked_on_the_port_that_nccls_file_gives(gloo, folder):
    for node in range(2):
        (folder / f"nccl-{node}.conf").write_text(f"NCCL_RAS_ADDR=localhost:{free_port()}\n")
    body = SERVE + textwrap.dedent("""
        ras_server.serve(address=Path(os.environ["NCCL_CONF_FILE"]).read_text())
        train(sleep_for_ever)
    """)
    job = gloo(
        body, rank_env=lambda rank: {"NCCL_CONF_FILE": f"{folder}/nccl-{rank // 2}.conf", "MESHDOG_NCCL_RAS": "on"}
    )
    job.assert_ended("hang", [3])
    assert nccl_report(job, job.verdict("hang", [3]))["version"] == "2.29.7"


def test_a_query_that_crashes_a_rank_does_not_change_the_verdict(gloo):
    job = gloo(
        SERVE + "ras_server.serve(on_query=lambda: os.kill(os.getpid(), 9)); train(sleep_for_ever)", rank_env=asking()
    )
    job.assert_ended("hang", [3])
    assert "cut short" in nccl_report(job, job.verdict("hang", [3]))["failure"]


def test_a_query_that_never_returns_only_delays_the_kill(gloo):
    job = gloo(SERVE + "ras_server.serve(on_query=sleep_for_ever); train(sleep_for_ever)", rank_env=asking())
    job.assert_ended("hang", [3])
    assert "no report within" in nccl_report(job, job.verdict("hang", [3]))["failure"]


@pytest.mark.parametrize("env", [{"MESHDOG_NCCL_RAS": ""}, {"MESHDOG_MODE": "observe"}], ids=["default", "observed"])
def test_ras_is_not_asked_by_default_nor_of_a_job_that_will_live(gloo, env):
    job = gloo(SERVE + "ras_server.serve(); train(sleep_for_ever)", rank_env=asking(**env))
    incident = job.verdict("hang", [3])
    for node in job.nodes:
        job.wait(lambda node=node: node.metric("meshdog_incidents_total", action=incident["action"]), "it to settle")
    assert job.nodes[0].evidence(incident)["nccl"] is None
    assert commands(job) == []


def test_ras_is_not_asked_while_another_job_shares_its_port(gloo):
    env = asking()
    healthy = gloo(SERVE + "ras_server.serve(); train_until_told()", rank_env=env, timeouts=SHORT | {"stall": 60})
    healthy.watched()
    job = gloo(SERVE + "ras_server.serve(); train(sleep_for_ever)", rank_env=env)
    job.assert_ended("hang", [3])
    assert "another job shares port" in nccl_report(job, job.verdict("hang", [3]))["failure"]
    assert commands(job) == commands(healthy) == []
