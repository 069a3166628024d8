"""Two-node jobs of the training scripts in `frameworks/`."""

import sys
from pathlib import Path

from harness.saves import PATIENT
from harness.sidecars import BIN, RUN, Launch

SCRIPTS = Path(__file__).parent / "frameworks"


class FrameworkJob(Launch):
    """One run of a framework's script. Its `command` has the script and its flags."""

    size = 2

    def __init__(self, folder, framework, *flags, timeouts=PATIENT | {"stall": 60}, **env):
        super().__init__(folder, "", timeouts, HF_HUB_OFFLINE=1, **env)
        self.command = [SCRIPTS / f"with_{framework}.py", *flags]

    def start_ranks(self):
        """Start each rank under a `meshdog run` of its own, with no launcher."""
        for node in range(self.size):
            self.rank(node, self.size, (*RUN, sys.executable, *self.command), NODE_RANK=node, LOCAL_RANK=0)
        return self

    def start_torchruns(self, prefix=RUN):
        for node in range(self.size):
            flags = [f"--nnodes={self.size}", f"--node-rank={node}", f"--master-port={self.port}"]
            self.start(*prefix, BIN / "torchrun", *flags, *self.command)
        return self

    def wait(self, condition, what, timeout=400):
        """Wait longer than usual: on a busy machine, importing a framework takes minutes."""
        return super().wait(condition, what, timeout)

    def recorded(self, name, rank):
        """Return the steps in one of a rank's files, such as `saves`."""
        path = self.folder / f"{name}-{rank}"
        return [int(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def digests(self, name):
        """Return the ranks' different digests of their weights."""
        return {self.read(f"{name}-{rank}") for rank in range(self.size)}
