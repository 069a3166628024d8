"""Write the Grafana dashboards' JSON files: `python tools/dashboards [FOLDER]`."""

import json
import sys
from pathlib import Path

from fleet import FLEET
from job import JOB
from node import NODE

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[2] / "dashboards" / "grafana"
for dashboard in (FLEET, JOB, NODE):
    (folder / f"{dashboard['uid']}.json").write_text(json.dumps(dashboard, indent=2) + "\n")
