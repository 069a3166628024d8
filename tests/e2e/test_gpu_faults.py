"""A GPU fails: its jobs end on every node, and no other job is harmed. NVML is a stand-in behind the real binding."""

import subprocess

import pytest
from harness.hardware import GIB, details, take_gpus
from harness.jobs import SHORT, Job

LONG_STALL = SHORT | {"stall": 60}
TRAIN = "train_until_told()"
FAILS_IN_CUDA = """
    def fail():
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    train_until_told(fail)
"""
OUTLIVES_SIGTERM = """
    signal.signal(signal.SIGTERM, lambda *_: (mark(f"terminated-{RANK}"), sleep_for_ever()))
    for _ in steps(together=None):
        if LAST and os.path.exists("strike"):
            watchdog.abort("NaN")
"""
LOST = 15


def test_a_gpu_that_falls_off_the_bus_ends_the_job_and_names_node_gpu_xid_and_fix(on_gpus, machines, gloo):
    job, control = on_gpus(TRAIN, timeouts=LONG_STALL), gloo(TRAIN, nodes=[None, None])
    for started in (job, control):
        started.touch("strike")
        started.read("fault")
    machines[1].xid(1, 79, "pid='<unknown>', name=<unknown>, GPU has fallen off the bus.")
    job.wait(lambda: job.nodes[1].verdicts(job), "the verdict")
    machines[1].gpu(1, fail=LOST)
    report = job.assert_ended("gpu_fault", [3])
    control.assert_outlives(job)
    for words in ("on node1", f"GPU 1 ({machines[1].uuid(1)})", "Xid 79", "fallen off the bus", "reboot"):
        assert words in report
        assert words in job.log(0)
    job.wait(lambda: "node0:" in job.nodes[1].run("explain").stdout, "the other node's GPUs", interval=0.1)
    job.wait(lambda: "used by rank 3" in job.nodes[0].run("explain").stdout, "the issuer's evidence", interval=0.1)


@pytest.mark.parametrize(("files", "words"), [({"fail": LOST}, "is lost"), ({"xid": 95}, "Xid 95")])
def test_nvml_alone_is_enough_to_see_the_fault(on_gpus, machines, files, words):
    job = on_gpus(TRAIN, timeouts=LONG_STALL)
    job.advance(50)  # NVML dates an event only to the second.
    machines[0].gpu(1, **files)
    assert words in job.assert_ended("gpu_fault", [1])


def test_a_severe_xid_pages_at_once_and_ends_only_the_job_that_then_stands_still(on_gpus, machines):
    healthy, faulty = on_gpus(TRAIN, size=2, timeouts=LONG_STALL), on_gpus(TRAIN, size=2, first=1, timeouts=LONG_STALL)
    faulty.advance(5)
    faulty.touch("strike")
    faulty.read("fault")
    machines[0].gpu(0, xid=154)
    assert machines[0].warning("Xid 154")["severity"] == "warning"  # NVML gives the code without the action.
    machines[0].xid(0, 154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)")
    assert machines[0].warning("asks for a reset")["severity"] == "critical"
    machines[1].xid(1, 119)
    assert machines[1].warning("Xid 119")["severity"] == "critical"
    assert machines[1].daemon.verdicts(faulty) == []
    report = faulty.assert_ended("gpu_fault", [1])
    assert "Xid 119" in report
    assert "nothing has completed for 1" in report
    healthy.touch("finish")
    healthy.assert_left_alone()


def test_with_nvml_hanging_too_the_job_is_ended_as_a_hang_of_that_rank(on_gpus, machines):
    job = on_gpus(TRAIN, timeouts=SHORT | {"stall": 4})
    machines[1].nvml(hang="")
    job.touch("strike")
    report = job.assert_ended("hang", [3])
    assert f"on node1, GPU 1 ({machines[1].uuid(1)}) does not answer NVML" in report
    assert "kernel log" in report


def test_the_kernel_log_still_names_the_xid_while_nvml_hangs(on_gpus, machines):
    job = on_gpus(TRAIN, timeouts=LONG_STALL)
    machines[1].nvml(hang="")
    machines[1].warning("does not answer")
    machines[1].log("NVRM: GPU 0000:1b:00.0: GPU has fallen off the bus.")
    assert "Xid 79" in job.assert_ended("gpu_fault", [3])


def test_a_cuda_error_that_comes_before_its_xid_is_still_a_gpu_fault(on_gpus, machines):
    job = on_gpus(FAILS_IN_CUDA)
    job.touch("strike")
    job.wait(lambda: job.nodes[1].verdicts(job), "the crash")
    machines[1].xid(1, 48)
    assert "uncorrectable ECC error encountered" in job.assert_ended("gpu_fault", [3])


def test_a_programs_own_bad_access_stays_a_crash_and_cites_the_xid(on_gpus, machines):
    job = on_gpus("train_until_told(lambda: exec('raise RuntimeError(\"CUDA error: illegal memory access\")'))")
    machines[1].xid(1, 31, f"pid={job.pid(3)}, name=python, MMU Fault")
    machines[1].warning("Xid 31")
    job.touch("strike")
    job.verdict("crash", [3])
    job.wait(lambda: "Xid 31" in str(job.nodes[0].verdicts(job)[0]["notes"]), "the Xid among the notes")


def test_nvml_that_hangs_while_training_goes_on_is_one_warning_that_resolves(on_gpus, machines):
    job = on_gpus(TRAIN)
    machines[1].gpu(0, hang="")
    assert machines[1].warning("does not answer NVML")["job"] == job.name
    job.advance(30)
    machines[1].gpu(0, hang=None)
    machines[1].warning("does not answer NVML", resolved=True)
    job.touch("finish")
    job.assert_left_alone()
    assert len(machines[1].warnings()) == 1


def test_a_fault_ends_only_the_job_on_that_gpu_and_warns_the_other(on_gpus, machines):
    healthy, faulty = on_gpus(TRAIN), on_gpus(TRAIN, first=2, size=2)
    machines[1].xid(2, 79)
    machines[1].gpu(2, fail=LOST)
    machines[1].xid(1, 154, "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)")
    faulty.assert_ended("gpu_fault", [1])
    assert machines[1].warning("Xid 79")["job"] == healthy.name
    assert "on node1, GPU 2" in str(healthy.nodes[0].status(healthy)["warnings"])
    healthy.advance(60)
    healthy.touch("finish")
    healthy.assert_left_alone()
    assert f"warning for job {healthy.name} (gpu_warning)" in healthy.log(1)


def test_a_memory_error_of_one_process_pages_for_that_processs_job_and_explains_its_crash(on_gpus, machines):
    healthy, faulty = on_gpus(TRAIN, size=2), on_gpus(FAILS_IN_CUDA, size=2, first=1)
    machines[1].gpu(1, processes=f"{healthy.pid(1)} {GIB} {faulty.pid(1)} {GIB}")
    healthy.wait(lambda: len(details(healthy)[1]["gpus"]) == 2, "the shared GPU", interval=0.05)
    machines[1].gpu(1, xid=94)
    machines[1].warning("Xid 94")
    machines[1].xid(1, 94, f"pid={faulty.pid(1)}, name=python, Contained: SM")
    paged = faulty.wait(
        lambda: [alert for alert in machines[1].warnings() if alert["severity"] == "critical"], "a page"
    )
    assert [alert["job"] for alert in paged] == [faulty.name]
    faulty.advance(5)
    faulty.touch("strike")
    faulty.assert_ended("gpu_fault", [1])
    healthy.touch("finish")
    healthy.assert_left_alone()


def test_xids_from_before_the_daemon_or_before_the_job_end_no_job(machine, gloo):
    machine.xid(0, 79)
    machine.start().ready()
    machine.xid(1, 95)
    assert machine.warning("Xid 95")["job"] == ""
    job = gloo(TRAIN, nodes=[machine.daemon], size=2)
    for rank in range(2):
        machine.gpu(rank, processes=f"{job.pid(rank)} {GIB}")
    job.wait(lambda: job.nodes[0].warnings(job, "gpu_warning"), "the warning about its GPU's earlier fault")
    job.advance(30)
    job.touch("finish")
    job.assert_left_alone()
    assert "Xid 79" not in str(machine.warnings())


@pytest.mark.parametrize("utilization", [90, 0])
def test_a_rank_that_sleeps_on_a_busy_gpu_is_working(on_gpus, machines, utilization):
    job = on_gpus("train_until_told(lambda: (time.sleep(LONG), mark('finish')))")
    machines[1].gpu(1, utilization=utilization)
    machines[1].gpu(0, processes=f"{job.pid(2)} {GIB} {job.pid(3)} {GIB // 4}")  # With a stray context.
    for machine, index in ((machines[0], 0), (machines[0], 1), (machines[1], 0)):
        machine.gpu(index, utilization=100)  # NCCL's waiters spin, which does not count as work.
    job.touch("strike")
    if utilization:
        job.assert_left_alone()
    else:
        job.assert_ended("hang", [3])


def test_a_stragglers_throttled_gpu_is_given_as_the_cause(on_gpus, machines):
    job = on_gpus("train_until_told(together=lambda: time.sleep(0.1 * (RANK == 2)))", timeouts=SHORT | {"stall": 2})
    machines[1].gpu(0, throttle=0x48)
    warning = job.wait(lambda: job.nodes[0].warnings(job, "straggler"), "the warning", interval=0.2)[0]
    assert "rank 2" in warning["summary"]
    assert "its GPU is throttled: hardware slowdown, hardware thermal slowdown" in warning["summary"]
    assert job.nodes[0].evidence(warning)["hardware"][0]["gpus"]


def test_memory_that_is_still_held_after_the_kill_is_reported_with_its_process(on_gpus, machines):
    job, bystander = on_gpus(TRAIN), subprocess.Popen(["sleep", "60"])
    machines[1].gpu(0, memory=f"{30 * GIB} {80 * GIB}")
    machines[1].gpu(1, processes=f"{job.pid(3)} {GIB} {bystander.pid} {2 * GIB}")
    job.touch("strike")
    job.assert_ended("hang", [3])
    unowned, held = job.wait(lambda: job.nodes[1].verdicts(job)[0]["aftermath"], "the kill notes", interval=0.1)
    assert "GPU 0" in unowned
    assert "30.0 GiB in use, by no process" in unowned
    assert f"2.0 GiB by pid {bystander.pid} (sleep, not of this job" in held
    assert str(job.pid(3)) not in held
    assert bystander.poll() is None
    assert job.nodes[0].verdicts(job)[0]["aftermath"] == []


def test_a_gpu_that_a_rank_is_only_presumed_to_use_never_ends_a_job_that_trains_on(folder, machines, forks):
    nodes = [machine.daemon for machine in machines]
    chosen = {"rank_env": lambda rank: {"CUDA_VISIBLE_DEVICES": machines[rank].uuid(2)[:12]}}
    job = Job(folder, nodes, TRAIN, forks=forks, size=2, **chosen)
    job.watched()
    assert (details(job)[1]["gpus"], details(job)[1]["gpus_sure"]) == ([machines[1].uuid(2)], False)
    machines[1].xid(2, 79)
    machines[1].warning("Xid 79")
    job.advance(30)
    job.touch("strike")
    assert "Xid 79" in job.assert_ended("gpu_fault", [1])


def test_gpus_that_cannot_be_opened_or_hold_only_a_stray_context_end_no_job(machine, gloo):
    machine.nvml(count=5)
    for index in (3, 4):
        machine.gpu(index, fail=LOST if index == 3 else 4)
    job = take_gpus(gloo(TRAIN, nodes=[machine.start().ready().daemon], size=2), [machine], first=1)
    machine.gpu(0, processes=f"{job.pid(0)} {GIB // 4}")
    job.wait(lambda: len(details(job)[0]["gpus"]) == 2, "the stray context", interval=0.05)
    machine.gpu(4, fail=LOST)
    machine.xid(0, 95)
    for words in ("GPU 4 is lost", "Xid 95"):
        machine.warning(words)
    machine.gpu(1, processes="")  # As at its exit, when a rank gives its GPUs back one by one.
    job.wait(lambda: len(details(job)[0]["gpus"]) == 1, "only the stray context to be left", interval=0.05)
    job.advance(30)
    job.touch("finish")
    job.assert_left_alone()


def test_a_rank_that_frees_its_gpu_as_it_is_ended_still_counts_as_its_user(on_gpus, machines):
    job = on_gpus(OUTLIVES_SIGTERM, timeouts=SHORT | {"grace": 60})
    job.touch("strike")
    job.read("terminated-2")
    machines[1].gpu(0, processes="")
    job.wait(lambda: not machines[1].status()["gpus"][0]["processes"], "the next reading", interval=0.05)
    assert details(job, asked=1)[2]["gpus_sure"]


def test_a_rank_that_nvml_first_lists_as_it_is_ended_counts_as_that_gpus_user(gloo, machines):
    job = gloo(OUTLIVES_SIGTERM, nodes=[machine.daemon for machine in machines], timeouts=SHORT | {"grace": 60})
    job.watched()
    job.touch("strike")
    job.read("terminated-2")
    machines[1].gpu(0, processes=f"{job.pid(2)} {GIB}")
    job.wait(lambda: details(job, asked=1)[2]["gpus_sure"], "its GPU", interval=0.05)


def test_an_xid_after_a_final_abort_does_not_allow_a_restart(on_gpus, machines):
    job = on_gpus("train_until_told(lambda: watchdog.abort('NaN', restart=False))")
    job.touch("strike")
    job.wait(lambda: job.nodes[1].verdicts(job), "the abort")
    machines[1].xid(0, 95)
    assert job.verdict("gpu_fault", [2])["restart"] is False
