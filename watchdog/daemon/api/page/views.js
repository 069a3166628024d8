// Puts the page together from the daemon's JSON, which docs/json.md describes.

import { h } from "./dom.js";
import { incidentList, incidentView } from "./incidents.js";
import { jobCard } from "./jobs.js";
import { machineCard } from "./nodes.js";
import { code, notice } from "./parts.js";

// Returns the page's cards. `shown` has the daemon's answers for one address, and `opened` each job's chosen node.
export function page(shown, opened, sinceS) {
  const { overview, address } = shown;
  if (address.incident) return [incidentView(shown.incident, shown.problem, overview, shown.back)];
  const jobs = [...overview.jobs].sort((a, b) => a.urgency - b.urgency);
  return [
    h(
      "div",
      { id: "setup-problems", "data-key": "setup-problems" },
      overview.troubles.map((text) => notice("setup problem", text)),
    ),
    h(
      "div",
      { id: "jobs", "data-key": "jobs" },
      jobs.length ? jobs.map((job) => jobCard(job, opened.get(job.id), sinceS)) : empty(overview),
    ),
    incidentList(shown.list, address.find, overview.time),
    machineCard(overview),
  ].filter(Boolean);
}

function empty({ node }) {
  const way = (...text) => h("li", {}, text);
  return h(
    "section",
    { class: "card empty", "data-key": "empty" },
    h("h2", {}, `No jobs on ${node}`),
    h(
      "p",
      {},
      "meshdog watches distributed PyTorch jobs. If a rank crashes or hangs, it ends the job on every node and names ",
      "the rank or GPU that broke it. This page shows the jobs that have ranks on this node, and their incidents.",
    ),
    h("h3", {}, "To add a job"),
    h(
      "ul",
      {},
      way(
        "Add ",
        code("import watchdog"),
        " to the script, call ",
        code("watchdog.beat(step)"),
        " in its training loop, and start it as usual. It appears here at its first step.",
      ),
      way(
        "Or leave the script as it is, and start it with ",
        code("meshdog run --http 127.0.0.1:9848 -- torchrun … train.py"),
        ". That job gets a daemon of its own, whose page is at that address.",
      ),
    ),
    h("p", { class: "muted" }, "If a job is missing, run ", code("meshdog doctor"), " on this node."),
  );
}
