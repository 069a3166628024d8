"""Starts jobs whose scripts use the models in `training/`, and waits for their warnings."""

import textwrap
from pathlib import Path

from harness.jobs import Job
from watchdog.core.verdicts import CHECK_KINDS

_IMPORTS = f"sys.path.append({str(Path(__file__).parent / 'training')!r})\nfrom small_models import *\n"
_PATIENT = {"stall": 600, "deadlock": 600, "uneven": 600, "startup": 600}


class TrainingJob(Job):
    """Ranks 0 and 1 are on one node, and ranks 2 and 3 on the other. It may wait for long without being ended."""

    def __init__(self, folder, nodes, forks, body, timeouts=_PATIENT, **options):
        super().__init__(folder, nodes, _IMPORTS + textwrap.dedent(body), forks=forks, timeouts=timeouts, **options)

    def warned(self, kind, timeout=60):
        """Return the warning, once every node has the same one and has printed it."""

        def settled():
            found = [node.warnings(self, kind) for node in self.nodes]
            assert all(found) or len(self.running()) == self.size, self.log()
            if not all(found) or len({warnings[-1]["id"] for warnings in found}) > 1:
                return None
            return all(found[0][-1]["headline"] in self.log(index) for index in range(len(found))) and found[0][-1]

        return self.wait(settled, f"a warning of {kind} on every node", timeout=timeout)

    def incidents(self, node):
        """Return the node's incidents of wrong training. On a busy machine, a rank may also be a straggler."""
        return [incident for incident in node.incidents(self) if incident["kind"] in CHECK_KINDS]

    def kinds(self):
        return {incident["kind"] for node in self.nodes for incident in self.incidents(node)}
