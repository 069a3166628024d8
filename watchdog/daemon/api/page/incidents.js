// The list of stored incidents, and the view of one incident.

import { LONGEST_SEARCH, incidentAddress, listAddress } from "./address.js";
import { h } from "./dom.js";
import { count, date, duration, number, ranks, step } from "./format.js";
import { advice, badge, code, facts, lastSave, muted, notice, owner, row, table } from "./parts.js";

const isWarning = (incident) => incident.action === "warned";
const kindOf = (incident) => incident.kind.replaceAll("_", " ");
const subject = (incident) => h("span", { class: "name" }, incident.job || incident.node);
const faultAndNext = ({ fault_of, next_step }) =>
  h("p", { class: "muted" }, `Fault of: ${fault_of}.`, next_step.text && ` Next: ${next_step.text}.`);

// A peer may have chosen the id, so offer no command to paste unless it is a plain word.
const explainCommand = ({ id }) => code(/^\w+$/.test(id) ? `meshdog explain ${id}` : "meshdog incidents");

// Returns what became of an incident. Only a warning whose cause went away is green.
function outcomeBadge(incident) {
  const { kind, action, outcome } = incident;
  // A preempted job's ranks often exit by themselves, with no kill.
  if (kind === "preempted") return badge(action === "killed" ? "stopped" : action, "warn");
  if (!outcome) return badge(action);
  return badge(incident.outcome_text, { resolved: "good", killed: "bad", observed: "bad" }[outcome] ?? "plain");
}

function when(seconds, now) {
  return h(
    "time",
    { datetime: new Date(seconds * 1000).toISOString() },
    `${date(seconds)}, ${duration(now - seconds)} ago`,
  );
}

function story(incident) {
  const { ended_by } = incident;
  return [
    h("p", { class: "summary" }, incident.summary),
    incident.last_save && lastSave(incident.last_save, "earlier"),
    !isWarning(incident) && faultAndNext(incident),
    ended_by &&
      h(
        "p",
        { "data-key": "verdict" },
        "The verdict that followed: ",
        h("a", { href: incidentAddress(ended_by) }, ended_by),
      ),
    advice(incident.advice),
  ];
}

// Returns the card with one page of the incidents, as /api/v1/history gives it. `find` is the search that gave it.
export function incidentList({ incidents, found, page, pages }, find, now) {
  const entry = (incident) =>
    h(
      "li",
      { class: incident.outcome && "closed", "data-key": incident.id },
      h(
        "div",
        { class: "title" },
        outcomeBadge(incident),
        h("b", {}, kindOf(incident)),
        subject(incident),
        h(
          "a",
          { class: "facts id", href: incidentAddress(incident.id), "aria-label": `Details of ${incident.id}` },
          "Details",
        ),
      ),
      h(
        "p",
        { class: "title about" },
        muted(
          facts(
            when(incident.time, now),
            incident.job && owner(incident),
            incident.scheduler_job && `scheduler job ${incident.scheduler_job}`,
            !isWarning(incident) && incident.severity,
          ),
        ),
        h("span", { class: "facts" }, explainCommand(incident)),
      ),
      story(incident),
    );
  const note = find ? `${number(found)} found` : found ? `${number(found)} stored` : "None so far";
  const label = "Find a job, owner, kind or id";
  const search = { type: "search", id: "find", placeholder: label, "aria-label": label, maxlength: LONGEST_SEARCH };
  // A link that leads nowhere stays in place without an address, so that the others do not move under the pointer.
  const link = (text, to) => h("a", { href: to !== page && listAddress(to, find) }, text);
  return h(
    "section",
    { class: "card", id: "incidents", "data-key": "incidents", tabindex: -1 },
    h(
      "div",
      { class: "title" },
      h("h2", {}, "Incidents"),
      muted(note),
      (found > 0 || find) && h("input", { ...search, class: "facts", value: find }),
    ),
    h("ol", {}, [...incidents].reverse().map(entry)),
    pages > 1 &&
      h(
        "nav",
        { "aria-label": "Pages of incidents" },
        link("Latest", 1),
        link("Newer", Math.max(1, page - 1)),
        muted(`page ${page} of ${pages}`),
        link("Older", Math.min(pages, page + 1)),
        link("Oldest", pages),
      ),
  );
}

// Returns the view of one incident, as /api/v1/incident gives it. If that is null, `problem` says why.
export function incidentView(incident, problem, { node, time }, back) {
  return h(
    "section",
    { class: "card", id: "incident", "data-key": "incident", tabindex: -1 },
    h("p", { class: "back" }, h("a", { href: back }, "← All jobs and incidents")),
    incident
      ? details(incident, node, time)
      : [
          h("h2", {}, "This incident cannot be shown"),
          h("p", {}, `${node} says: ${problem}`),
          h("p", { class: "muted" }, "A node keeps only the latest incidents of the jobs that had ranks on it."),
        ],
  );
}

function details(incident, node, now) {
  const blamed = incident.culprits || incident.suspects;
  const where = incident.culprits && incident.blamed_nodes && ` on ${incident.blamed_nodes}`;
  const address = incident.job_address !== incident.job && incident.job_address;
  const hasJob = Boolean(incident.job);
  const terms = [
    ["When", when(incident.time, now)],
    ["Closed", incident.closed != null && `${incident.outcome_text}, ${date(incident.closed)}`],
    [incident.culprits ? "Blamed" : "Suspected", blamed && [ranks(blamed, 8), where]],
    ["Owner", hasJob && (incident.owner ? `${incident.owner} (uid ${incident.uid})` : owner(incident))],
    ["Scheduler job", incident.scheduler_job],
    ["Job", hasJob && facts(count(incident.world_size, "rank"), `attempt ${incident.attempt}`, address)],
    ["Severity", incident.severity],
    ["Address to share", code(new URL(incidentAddress(incident.id), location.href).href)],
  ];
  return [
    h("div", { class: "title" }, outcomeBadge(incident), h("h2", {}, kindOf(incident)), subject(incident)),
    h(
      "div",
      { class: "story" },
      story(incident),
      incident.aftermath.map((text) => notice("after the kill", text)),
    ),
    h(
      "dl",
      {},
      terms.map(([term, value]) => value && [h("dt", {}, term), h("dd", {}, value)]),
    ),
    h("div", { class: "evidence" }, incident.evidence && evidence(incident.evidence), howToSeeMore(incident, node)),
  ];
}

function evidence({ states, findings, collectives }) {
  const section = (title, columns, rows) => rows.length > 0 && [h("h3", {}, title), table(columns, rows)];
  const nodes = ({ nodes }) => nodes.slice(0, 3).join(", ") + (nodes.length > 3 ? ", …" : "");
  return [
    section(
      "What the ranks were doing",
      ["Ranks", "State", "Step", "Nodes"],
      states.map((set) => row({}, ranks(set.ranks), set.state, set.step == null ? "–" : step(set), nodes(set))),
    ),
    section(
      "Waits, threads and child processes",
      ["Ranks", "Seen"],
      findings.map((found) => row({}, ranks(found.ranks), found.text)),
    ),
    section(
      "Last collectives",
      ["Ranks", "Group", "Operations"],
      collectives.map((set) => row({}, ranks(set.ranks), set.description || set.group, set.latest.join(", "))),
    ),
  ];
}

function howToSeeMore(incident, node) {
  const what = new Intl.ListFormat("en").format(incident.evidence?.private ?? []) || "details";
  const opening = `This page has no login. For the ${what}, the owner or root can run `;
  return h("p", { class: "muted" }, opening, explainCommand(incident), ` on ${node}.`);
}
