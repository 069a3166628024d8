"""A hang whose cause lies outside the training thread: the message and the evidence show that cause."""

import json
import re
import sys

import pytest
from harness.jobs import SHORT
from harness.sidecars import Launch

STUCK_WRITER = """
    import time, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp

    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            if dist.get_rank() == dist.get_world_size() - 1:
                open("writing", "w").write("yes")
                time.sleep(3600)
            return super().write_data(plan, planner)

    def save(**options):
        return dcp.async_save({"weights": torch.ones(4)}, storage_writer=Writer("saved"), **options)
"""


def test_a_stuck_checkpoint_thread_is_shown_on_every_node(gloo):
    body = """
    group = dist.new_group(backend="gloo")
    future = save(process_group=group)
    wait_for("writing")
    warm_up()
    future.result()
    """
    job = gloo(STUCK_WRITER + body, size=2)
    job.assert_ended("hang", [1])
    for index, node in enumerate(job.nodes):
        assert "of rank 1 is writing a checkpoint in train.py:9 in write_data" in job.log(index)
        threads = node.evidence(job.verdict("hang", [1]))["threads"]
        assert [(row["ranks"], row["stack"][0][2] == "write_data") for row in threads] == [("1", True), ("0", False)]


def test_a_checkpoint_process_is_a_child_of_its_rank_and_no_job_of_its_own(folder):
    script = """
    if __name__ == "__main__":
        import os, watchdog
        dist.init_process_group("gloo")
        future = save(async_checkpointer_type=dcp.state_dict_saver.AsyncCheckpointerType.PROCESS)
        while not os.path.exists("writing"):
            time.sleep(0.05)
        watchdog.beat(1)
        future.result()
    """
    launch = Launch(folder, STUCK_WRITER + script, SHORT | {"startup": 150, "busy": 3}).rank(0, size=1)
    launch.assert_ended("hang", [0])
    # py-spy may be too slow on a busy machine, and without a stack the writer has only its program's name.
    assert re.search(r"\n    (checkpoint writer|multiprocessing.spawn), pid \d+ sleeping", launch.log()), launch.log()


@pytest.mark.parametrize(
    ("start", "note", "how"),
    [
        ("threading.Thread(target=produce, name='prefetch').start()", 'thread "prefetch" of rank 3 died', "ended"),
        ("ThreadPoolExecutor().submit(produce)", "a background task of rank 3 failed", "stored in a Future by"),
    ],
    ids=["thread", "future"],
)
def test_the_exception_of_a_producer_explains_the_hang_that_follows(gloo, start, note, how):
    body = f"""
        import queue
        from concurrent.futures import ThreadPoolExecutor
        def produce():
            raise ValueError("corrupt shard")
        for step in steps():
            if LAST and step == 5:
                {start}
            if faulty(step):
                queue.Queue().get()
    """
    job = gloo(body)
    job.assert_ended("hang", [3])
    assert "rank 3 is waiting for an item from a queue in train.py:11" in job.log(0)
    assert note in job.log(0)
    assert "ValueError: corrupt shard, raised in train.py:6 in produce" in job.log(0)
    assert f"rank 3, {how} thread" in job.nodes[0].run("explain", job.verdict("hang", [3])["id"]).stdout


def test_the_thread_that_holds_the_gil_and_the_command_line_are_shown_and_kept_private(plain):
    body = """
        def compress():
            while True:
                ctypes.PyDLL(None).sleep(3600)
        train(lambda: (threading.Thread(target=compress).start(), sleep_for_ever()))
    """
    job = plain(body, size=2, python=(sys.executable, "-X", "api_key=open-sesame"))
    assert "of rank 1 is in train.py:5 in compress" in job.assert_ended("hang", [1])
    for node in job.nodes:
        evidence = node.evidence(job.verdict("hang", [1]))
        assert evidence["commands"] == [{"ranks": "0-1", "command": f"{sys.executable} -X api_key=*** train.py"}]
        assert [(row["ranks"], row["stack"][0][2]) for row in evidence["threads"]] == [("1", "compress")]
        assert "open-sesame" not in json.dumps(evidence)
        assert "api_key" not in node.get("/api/v1/incidents") + node.log
