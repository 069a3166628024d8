"""InfiniBand ports, from a fixture tree."""

from harness.hardware import Machine
from harness.jobs import Job
from harness.namespaces import MESH, Cable, needs_namespaces


def test_a_link_that_drops_or_has_errors_raises_warnings_and_the_job_is_left_alone(on_gpus, machines):
    job, machine = on_gpus("train_until_told()"), machines[1]
    machine.port("mlx5_0", state="1: DOWN")
    assert machine.warning("link mlx5_0:1 went down", "link_warning")["job"] == job.name
    assert job.nodes[0].status(job)["warnings"][0]["kind"] == "link_warning"
    machine.port("mlx5_0", state="4: ACTIVE", **{"counters/link_downed": 3})
    machine.warning("went down", "link_warning", resolved=True)
    machine.warning("link_downed +1", "link_warning")
    job.touch("finish")
    job.assert_left_alone()
    assert len(machine.warnings("link_warning")) == 2
    assert machines[0].warnings("link_warning") == []


@needs_namespaces
def test_a_stalled_transport_names_the_link_that_went_down_with_it(folder, forks, nvml_library):
    cable, machine = Cable(), Machine(folder, "node1", nvml_library)
    nodes = cable.daemons(folder, envs=(None, machine.env))
    job = Job(folder, nodes, "train_until_told()", forks=forks, rank_env=cable.rank_env)
    job.watched()
    machine.port("mlx5_0", phys_state="2: Polling", state="1: DOWN")
    cable.drop(sparing=MESH)
    report = job.assert_ended("hang", [])
    assert "on node1, link mlx5_0:1 went down (down, polling)" in report
    assert "cable" in report
