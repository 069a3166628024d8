"""A user's own `collectors` imports as if meshdog were not installed, and breaks none of meshdog's programs."""

import os
import subprocess
import sys

import pytest
from harness.daemons import Daemon, meshdog
from harness.processes import clean_env, wait_for
from harness.sidecars import RUN, Launch

LAYOUTS = {
    "a bare folder": {"collectors/memory.py": "OWNER = 'user'", "collectors/processes.py": "raise SystemExit(9)"},
    "a package": {"collectors/__init__.py": "from . import memory", "collectors/memory.py": "OWNER = 'user'"},
    "a module": {"collectors.py": "class memory: OWNER = 'user'"},
}


@pytest.fixture(params=LAYOUTS)
def project(request, folder):
    for name, text in LAYOUTS[request.param].items():
        (path := folder / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return folder / "project"


@pytest.mark.parametrize("add_to_path", ["sys.path.insert(0, {!r})", "sys.path.append({!r})"], ids=["first", "last"])
def test_it_imports_wherever_it_is_on_the_path_and_holds_nothing_of_ours(project, add_to_path):
    script = f"""if True:
        import pkgutil, sys, watchdog
        {add_to_path.format(str(project))}
        import collectors
        from collectors import memory
        modules = pkgutil.iter_modules(getattr(collectors, "__path__", []))
        print(memory.OWNER, "nvml" in [module.name for module in modules])
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd="/")
    assert (done.stdout, done.stderr) == ("user False\n", "")


def test_the_daemon_its_gpu_reader_the_doctor_and_both_sidecars_use_ours(project, folder):
    path = os.pathsep.join((str(project), os.environ["PYTHONPATH"]))
    node = Daemon(folder, "daemon", env={"PYTHONPATH": path}).ready()

    def nvml_state():
        return next(entry["state"] for entry in node.ask("status")["collectors"] if entry["name"] == "nvml")

    wait_for(lambda: nvml_state() in ("ok", "absent"), nvml_state)
    script = (
        "import watchdog; from collectors import memory; watchdog.init(daemon=True); watchdog.beat(memory.OWNER / 0)"
    )
    launch = Launch(folder, script, PYTHONPATH=path)
    doctor = meshdog("doctor", "--json", "--socket", node.socket, env=clean_env(**launch.env))
    assert (doctor.stderr, "checks" in doctor.stdout) == ("", True)
    launch.start(sys.executable, "train.py").start(*RUN, sys.executable, "train.py")
    launch.wait(lambda: len(launch.verdicts()) == 2, "both verdicts", timeout=60)
    assert all("TypeError" in verdict["summary"] for verdict in launch.verdicts())
