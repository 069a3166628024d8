"""Runs train.py under `meshdog run`, and saves the top of its HTML report as docs/report.png, in about 3 minutes.

Usage: .venv/bin/python tools/report_picture [FOLDER]. It needs torch and Chromium. FOLDER keeps the run and its page.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from harness.daemons import MESHDOG  # noqa: E402
from harness.live_views import chromium  # noqa: E402
from harness.processes import clean_env, free_port  # noqa: E402

WIDTH = 1120
BOTTOM = "return Math.floor(document.querySelector('.pair').getBoundingClientRect().bottom)"


def write_report(folder: Path) -> Path:
    shutil.copy(Path(__file__).with_name("train.py"), folder)
    env = clean_env(MESHDOG_STATE_DIR=folder / "state", MESHDOG_BIND="127.0.0.1", MESHDOG_NODE="node0")
    env |= {"MESHDOG_TIMEOUT_STALL": "10s"}
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=4", f"--master-port={free_port()}"]
    subprocess.run([*MESHDOG, "run", "--restarts=1", "--", *torchrun, "train.py"], cwd=folder, env=env, check=True)
    report = ["report", "--state-dir", folder / "state", "--html", folder / "report.html"]
    subprocess.run([*MESHDOG, *report], env=env, check=True)
    return folder / "report.html"


def save_picture(page: Path) -> None:
    with chromium() as browser:
        browser.session.execute_cdp_cmd("Emulation.setScrollbarsHidden", {"hidden": True})
        browser.emulate(WIDTH)
        browser.session.get(page.as_uri())
        browser.emulate(WIDTH, browser.run(BOTTOM))
        browser.session.save_screenshot(ROOT / "docs" / "report.png")


with tempfile.TemporaryDirectory() as temporary:
    chosen = Path(sys.argv[1] if sys.argv[1:] else temporary).resolve()
    chosen.mkdir(exist_ok=True)
    save_picture(write_report(chosen))
