// Turns the overview's JSON into the page's elements. docs/json.md describes the JSON.

import { h } from "./dom.js";
import { grid, legend, model, shape } from "./grid.js";
import { count, duration, gibibytes, number, percent, ranks, size, spans } from "./format.js";

const GOOD = ["running", "finished", "finishing"];
const BAD = ["failed", "failing", "deadlocked", "silent", "ending", "ended", "observed", "killed"];
const OLD_S = 6; // Data older than this is shown with its age. A stalled job's overview is normally up to 5 s old.

const tone = (word) => (GOOD.includes(word) ? "good" : BAD.includes(word) ? "bad" : "warn");
const jobTone = (job) => (job.verdict === "preempted" ? "warn" : tone(job.state)); // A preemption is no failure.
const badge = (word, style = tone(word)) => h("span", { class: `badge ${style}` }, word.replaceAll("_", " "));
const muted = (...children) => h("span", { class: "muted" }, children);
const dotted = (...parts) => parts.filter(Boolean).join(" · ");
const notice = (label, text) => h("p", { class: "notice" }, badge(label, "warn"), " ", text);
const faultAndNext = ({ fault_of, next_step }) =>
  h("p", { class: "muted" }, `Fault of: ${fault_of}.`, next_step.text && ` Next: ${next_step.text}.`);
const advice = (text) => text && h("p", { class: "advice" }, h("b", {}, "What to do: "), text);
const meter = (value, max, name) => h("progress", { value, max, "aria-label": name });

function table(columns, rows) {
  const head = h(
    "thead",
    {},
    h(
      "tr",
      {},
      columns.map((name) => name && h("th", {}, name)),
    ),
  );
  return h("div", { class: "scroll" }, h("table", {}, head, h("tbody", {}, rows)));
}

const row = (attributes, ...cells) =>
  h(
    "tr",
    attributes,
    cells.map((cell) => cell !== false && h("td", {}, cell)),
  );

export function page(overview, opened) {
  const urgency = (job) => (job.state === "ended" ? 2 : job.marked || jobTone(job) === "bad" ? 0 : 1);
  const jobs = [...overview.jobs].sort((a, b) => urgency(a) - urgency(b));
  return [
    h(
      "div",
      { id: "setup-problems" },
      overview.troubles.map((text) => notice("setup problem", text)),
    ),
    h("div", { id: "jobs" }, jobs.length ? jobs.map((job) => jobCard(job, opened.get(job.id))) : empty(overview)),
    incidents(overview),
    machineCard(overview),
  ].filter(Boolean);
}

function empty(overview) {
  return h(
    "section",
    { class: "card empty" },
    h("h2", {}, `No jobs on ${overview.node}`),
    h("p", {}, "A job appears here at its first ", h("code", {}, "watchdog.beat()"), ", with its ranks on every node."),
    h("p", { class: "muted" }, "If a job is missing, run ", h("code", {}, "meshdog doctor"), " on this node."),
  );
}

function jobCard(job, open) {
  const facts = dotted(
    job.ranks_seen === job.world_size
      ? count(job.world_size, "rank")
      : `${number(job.ranks_seen)} of ${count(job.world_size, "rank")} seen`,
    job.step != null && `step ${job.step}`,
    job.scheduler_job && `scheduler job ${job.scheduler_job}`,
    `uid ${job.uid}`,
    `attempt ${job.attempt}`,
    job.mode === "observe" && "observe mode",
    job.age_s >= OLD_S && `read ${duration(job.age_s)} ago`,
  );
  const hidden = job.warnings_open - job.warnings.length;
  return h(
    "section",
    { class: `card job ${job.marked ? "bad" : jobTone(job)}`, "data-job": job.id },
    h(
      "div",
      { class: "title" },
      h("h2", {}, job.job),
      badge(job.state, jobTone(job)),
      h("span", { class: "muted facts" }, facts),
    ),
    h(
      "div",
      { class: "lead" },
      h("div", {}, blame(job), h("p", { class: "summary" }, job.summary), jobSave(job)),
      budget(job),
    ),
    h(
      "div",
      {},
      job.warnings.map((warning) => notice(warning.kind, warning.summary)),
      hidden > 0 && muted(`and ${count(hidden, "more warning")}`),
    ),
    grid(job),
    legend(job),
    h("div", { class: "split" }, nodes(job, open), nodeDetails(job, open)),
  );
}

// Returns a headline such as "Suspect: rank 3 on node1, idle", or null if no rank is marked.
function blame(job) {
  if (!job.marked) return null;
  const { statuses, nodes } = model(job);
  const names = [
    ...new Set(
      spans(job.marked)
        .flatMap(([low, high]) => nodes.slice(low, high + 1))
        .filter(Boolean),
    ),
  ];
  const where = names.length > 2 ? count(names.length, "node") : names.join(" and ");
  const single = size(job.marked) === 1;
  const title = `${job.marked_as === "culprit" ? "Culprit" : "Suspect"}${single ? "" : "s"}`;
  return h(
    "p",
    { class: "blame" },
    `${title}: ${ranks(job.marked)}`,
    where && ` on ${where}`,
    single && `, ${statuses[Number(job.marked)]}`,
  );
}

function lastSave(save, when) {
  const step = save.step == null ? "" : ` at step ${save.step},`;
  const bad = save.bad_saves_since;
  const since = `${count(save.steps_since, "step")} since the last ${bad ? "good " : ""}save`;
  const later = bad ? `; ${count(bad, "later save")} may hold bad weights` : "";
  const text = `${since},${step} ${duration(save.age_s)} ${when}${later}`;
  return h("p", { class: "muted last-save" }, text);
}

function jobSave(job) {
  if (job.last_save) return lastSave(job.last_save, "ago");
  const text = job.has_bad_save ? "no save of this attempt is known to be good" : "no save in this attempt";
  return job.can_save && h("p", { class: "muted last-save" }, text);
}

function budget({ budget, state, mode }) {
  if (!budget || state === "running") return null;
  const limited = budget.limit_s != null;
  const end = mode === "observe" ? "a verdict" : "the job is ended";
  return h(
    "div",
    { class: "budget" },
    h(
      "p",
      {},
      h("b", {}, budget.name),
      " budget: ",
      `${duration(budget.used_s)} of ${limited ? duration(budget.limit_s) : "no limit"}`,
    ),
    limited && meter(budget.used_s, budget.limit_s, "Budget used"),
    limited && muted(`${duration(budget.limit_s - budget.used_s)} until ${end}`),
  );
}

function fraction(part, whole, word) {
  return whole
    ? h("span", { class: part < whole && word === "healthy" && "error" }, `${number(part)}/${number(whole)} ${word}`)
    : "–";
}

function nodes(job, open) {
  const { hardware } = job;
  const total = job.placement.length;
  const summary = dotted(
    job.silent_nodes > 0 && `${number(job.silent_nodes)} silent`,
    hardware.gpus > 0 && `${number(hardware.gpus_healthy)} of ${count(hardware.gpus, "GPU")} healthy`,
    hardware.utilization_ratio != null && `${percent(hardware.utilization_ratio)} busy`,
  );
  const line = (node) =>
    row(
      { class: `${node.marked ? "is-marked" : ""} ${node.node === open?.name ? "is-open" : ""}` },
      h(
        "button",
        { class: "link", "data-node": node.node, title: node.problems.join("\n") || false },
        node.node,
        node.problems.length > 0 && " ⚠",
      ),
      node.ranks,
      Object.entries(node.states).map(([status, n]) => h("span", { class: "state" }, shape(status), `${n} ${status}`)),
      hardware.gpus > 0 && fraction(node.gpus_healthy, node.gpus, "healthy"),
      hardware.links > 0 && fraction(node.links_up, node.links, "up"),
    );
  return h(
    "div",
    { class: "nodes" },
    h("h3", {}, count(total, "node"), " ", muted(summary)),
    table(["Node", "Ranks", "State", hardware.gpus > 0 && "GPUs", hardware.links > 0 && "Links"], job.nodes.map(line)),
    total > job.nodes.length &&
      h(
        "p",
        { class: "more" },
        muted(`The worst nodes come first. ${number(total - job.nodes.length)} more are not shown.`),
        h("input", { type: "search", placeholder: "Find a node or rank", "aria-label": "Find a node or rank" }),
      ),
  );
}

function nodeDetails(job, open) {
  const node = open?.details;
  if (!node)
    return h(
      "div",
      { class: "details" },
      h("p", { class: "muted" }, open?.note ?? "Choose a rank or a node to see its processes and GPUs."),
    );
  const { marked } = model(job);
  const gpus = new Map(node.gpus.map((gpu) => [gpu.uuid, gpu]));
  const line = (rank) => {
    const gpu = gpus.get(rank.gpus?.[0]);
    const status = rank.kind; // In this JSON, "kind" is the rank's status in the grid.
    return row(
      { class: marked[rank.rank] && "is-marked", title: rank.pid && `pid ${rank.pid}` },
      rank.rank,
      h("span", { class: "state" }, shape(status), status === "running" ? status : rank.state),
      rank.step ?? "–",
      rank.beat_age_s == null ? "–" : `${duration(rank.beat_age_s)} ago`,
      gpus.size > 0 ? gpuInBrief(gpu) : (rank.pid ?? "–"),
    );
  };
  const unusedGpus = node.gpus.filter((gpu) => !node.ranks.some((rank) => rank.gpus?.[0] === gpu.uuid));
  return h(
    "div",
    { class: "details" },
    h("h3", {}, node.node, " ", muted([...new Set(node.gpus.map((gpu) => gpu.name))].join(", "))),
    table(
      ["Rank", "State", "Step", "Last beat", gpus.size > 0 ? "GPU" : "Pid"],
      [node.ranks.map(line), unusedGpus.map((gpu) => row({ class: "muted" }, "–", "", "", "", gpuInBrief(gpu)))],
    ),
    node.problems.map((text) => notice("hardware", text)),
  );
}

function readings(gpu) {
  return [
    gpu.memory_used_bytes != null && `${gibibytes(gpu.memory_used_bytes)}/${gibibytes(gpu.memory_total_bytes)} GiB`,
    gpu.temperature_celsius != null && `${Math.round(gpu.temperature_celsius)} °C`,
  ];
}

const gpuFlag = (gpu) => (!gpu.healthy ? badge("unhealthy", "bad") : gpu.stale && badge("stale"));
const busy = (gpu) =>
  gpu.utilization_ratio != null && [
    meter(gpu.utilization_ratio, 1, "Busy"),
    h("span", { class: "ratio" }, percent(gpu.utilization_ratio)),
  ];

function gpuInBrief(gpu) {
  return gpu
    ? h(
        "span",
        { class: "gpu", title: gpu.uuid },
        `#${gpu.index}`,
        busy(gpu),
        gpuFlag(gpu) || muted(dotted(...readings(gpu))),
      )
    : "–";
}

// Returns the card with the hardware of the daemon's own node, or null if there is nothing to show.
function machineCard({ node, machine }) {
  if (!machine.gpus.length && !machine.links.length && !machine.problems.length) return null;
  const tile = (gpu) =>
    h(
      "li",
      { title: `${gpu.name} ${gpu.uuid}` },
      h("span", { class: "gpu" }, h("b", {}, `GPU ${gpu.index}`), busy(gpu), gpuFlag(gpu)),
      muted(dotted(...readings(gpu), gpu.power_watts != null && `${Math.round(gpu.power_watts)} W`) || "no readings"),
    );
  const down = machine.links.filter((link) => link.state !== "active");
  const links = dotted(
    machine.links.length > 0 && `${machine.links.length - down.length} of ${count(machine.links.length, "link")} up`,
    ...down.map((link) => `${link.name} ${link.state || "unknown"}`),
  );
  return h(
    "section",
    { class: "card", id: "machine" },
    h("div", { class: "title" }, h("h2", {}, `Hardware of ${node}`), h("span", { class: "muted facts" }, links)),
    machine.problems.map((text) => notice("hardware", text)),
    h("ul", { class: "gpus" }, machine.gpus.map(tile)),
  );
}

// A preempted job's ranks often exit by themselves, with no kill.
function actionBadge({ kind, action }) {
  return kind === "preempted" ? badge(action === "killed" ? "stopped" : action, "warn") : badge(action);
}

function incidents({ incidents, incidents_stored, time }) {
  const entry = (incident) =>
    h(
      "li",
      { class: incident.resolved && "resolved" },
      h(
        "div",
        { class: "title" },
        incident.resolved ? badge("resolved", "good") : actionBadge(incident),
        h("b", {}, incident.kind.replaceAll("_", " ")),
        h("span", { class: "name" }, incident.job || incident.node),
        h(
          "span",
          { class: "muted", title: new Date(incident.time * 1000).toLocaleString() },
          dotted(incident.action !== "warned" && incident.severity, `${duration(time - incident.time)} ago`),
        ),
        h("code", { class: "facts" }, `meshdog explain ${incident.id}`),
      ),
      h("p", {}, incident.summary),
      incident.last_save && lastSave(incident.last_save, "earlier"),
      incident.action !== "warned" && faultAndNext(incident),
      advice(incident.advice),
    );
  const note =
    incidents_stored > incidents.length
      ? `The latest ${incidents.length} of ${number(incidents_stored)}`
      : !incidents.length && "None so far";
  return h(
    "section",
    { class: "card", id: "incidents" },
    h("div", { class: "title" }, h("h2", {}, "Incidents"), muted(note)),
    h("ol", {}, [...incidents].reverse().map(entry)),
  );
}
