// A running job's card: its state, its suspect, its countdown, its slowdowns and its ranks.

import { incidentAddress } from "./address.js";
import { h } from "./dom.js";
import { grid, legend, model } from "./grid.js";
import { count, duration, number, percent, ranks, size, spans, step, wholeSeconds } from "./format.js";
import { nodeDetails, nodes } from "./nodes.js";
import { advice, badge, facts, lastSave, meter, muted, notice, owner, tone } from "./parts.js";

const OLD_S = 6; // Data older than this is shown with its age. A stalled job's overview is normally up to 5 s old.

const jobTone = (job) => (job.verdict === "preempted" ? "warn" : tone(job.state)); // A preemption is no failure.

// `open` is the node whose details are shown, and `sinceS` is the time since the daemon sent the overview.
export function jobCard(job, open, sinceS) {
  const about = facts(
    job.ranks_seen === job.world_size || job.late?.age_s != null
      ? count(job.world_size, "rank")
      : `${number(job.ranks_seen)} of ${count(job.world_size, "rank")} seen`,
    job.step != null && step(job),
    job.scheduler_job && `scheduler job ${job.scheduler_job}`,
    owner(job),
    `attempt ${job.attempt}`,
    job.mode === "observe" && "observe mode",
    job.age_s >= OLD_S && `read ${duration(job.age_s)} ago`,
  );
  const hidden = job.warnings_open - job.warnings.length;
  return h(
    "section",
    { class: `card job ${job.marked ? "bad" : jobTone(job)}`, "data-job": job.id, "data-key": job.id },
    h(
      "div",
      { class: "title" },
      h("h2", {}, job.job),
      badge(job.state, jobTone(job)),
      h("span", { class: "muted facts" }, about),
    ),
    h(
      "div",
      { class: "lead" },
      h("div", {}, blame(job), h("p", { class: "summary" }, job.summary), jobSave(job), incidentLink(job)),
      budget(job, sinceS),
    ),
    h(
      "div",
      {},
      late(job),
      job.warnings.map((warning) => notice(warning.kind, warning.summary)),
      hidden > 0 && muted(`and ${count(hidden, "more warning")}`),
    ),
    grid(job, open?.rank),
    legend(job),
    h("div", { class: "split" }, nodes(job, open), nodeDetails(job, open)),
    slowdowns(job),
  );
}

const incidentLink = (job) =>
  job.verdict && h("p", { "data-key": "link" }, h("a", { href: incidentAddress(job.id) }, `Incident ${job.id}`));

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
    job.marked_waits_for ? `, waiting for ${job.marked_waits_for}` : single && `, ${statuses[Number(job.marked)]}`,
  );
}

function jobSave(job) {
  if (job.last_save) return lastSave(job.last_save, "ago");
  const text = job.has_bad_save ? "no save of this attempt is known to be good" : "no save in this attempt";
  return job.can_save && h("p", { class: "muted last-save" }, text);
}

function late({ late }) {
  if (!late) return null;
  const who = late.count <= 3 ? late.nodes.join(", ") : count(late.count, "node");
  const instead =
    late.age_s == null
      ? "so the suspect and the time left are not known"
      : `so its last one is shown, from ${duration(late.age_s)} ago`;
  return notice("late", `The answer from ${who} is late, ${instead}.`);
}

// Returns the countdown to the verdict as it stands `sinceS` after the overview was sent, or null if there is none.
export function budget({ budget, state, mode, late, age_s }, sinceS) {
  if (!budget || state === "running" || (late && late.age_s == null)) return null;
  const limited = budget.limit_s != null;
  const usedS = Math.min(Math.floor(budget.used_s + age_s + sinceS), budget.limit_s ?? Infinity);
  const leftS = Math.ceil(budget.limit_s - usedS);
  const end = mode === "observe" ? "a verdict" : "the job is ended";
  return h(
    "div",
    { class: "budget" },
    h(
      "p",
      {},
      h("b", {}, budget.name),
      ` budget: ${wholeSeconds(usedS)} of ${limited ? wholeSeconds(budget.limit_s) : "no limit"}`,
    ),
    limited && meter(usedS, budget.limit_s, "Budget used"),
    limited && muted(leftS > 0 ? `${wholeSeconds(leftS)} until ${end}` : "a verdict is due, unless the job has moved"),
  );
}

function slowdowns({ slowdowns }) {
  const entry = (found) =>
    h(
      "li",
      {},
      h("p", {}, h("b", {}, `${percent(found.share)} ${found.cause.replaceAll("_", " ")}`), `: ${found.summary}`),
      advice(found.advice),
    );
  return (
    slowdowns.length > 0 &&
    h(
      "div",
      { class: "slowdowns" },
      h("h3", {}, "Why steps are slow ", muted("with the share of training time that could be won back")),
      h("ul", {}, slowdowns.map(entry)),
    )
  );
}
