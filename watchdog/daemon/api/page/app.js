// The page's main loop: polls the daemon, one request at a time and only while the tab is visible, and handles input.

import { currentAddress, listAddress } from "./address.js";
import { update } from "./dom.js";
import { describe, model, paint, rankAt } from "./grid.js";
import { budget } from "./jobs.js";
import { page } from "./views.js";
import { clock } from "./format.js";

const INTERVAL_MS = 2000; // The same as the default of `meshdog status --watch`.
const TICK_MS = 200; // Of the countdowns, which change once a second.
const TIMEOUT_MS = 8000; // A frozen daemon accepts connections but never answers, so a request needs a limit.
const [main, banner, tip] = ["main", "#banner", "#tip"].map((query) => document.querySelector(query));
const chosen = new Map(); // By job id: the node that the user chose, as { name, rank }, or { note } if there is none to show.
const opened = new Map(); // By job id: the node that is shown, with its details. The default is the worst node.
let shown = null; // The address that is shown, the daemon's answers for it, and when they came.
let back = "#"; // The address that a reader of one incident came from.
let reveal = null; // A selector for what the user has asked to see, which the next refresh brings into view.
let pointer = null;
let wake = () => {}; // Ends the main loop's wait early.
let choices = 0; // Counts the user's choices, so that one made during a refresh causes another refresh.

// Returns a route's JSON. An error's `cause` is the HTTP status, and for a 404 its message is the daemon's.
async function get(path, query) {
  const url = `api/v1/${path}${query ? `?${new URLSearchParams(query)}` : ""}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.ok) return response.json();
  const isFromDaemon = response.status === 404 && response.headers.get("Content-Type")?.startsWith("text/plain");
  throw new Error(isFromDaemon ? await response.text() : `HTTP status ${response.status}`, { cause: response.status });
}

// Fetches the details of the node that is shown for a job, unless the cached ones are from the job's last roll call.
async function openNode(job, now) {
  const { name, rank, note } = chosen.get(job.id) ?? { name: job.nodes[0]?.node };
  if (name === undefined) return opened.set(job.id, { note });
  const known = opened.get(job.id);
  const readAt = now - job.age_s;
  if (known?.name === name && known.details && Math.abs(known.readAt - readAt) < 0.5) {
    return opened.set(job.id, { ...known, rank });
  }
  const details = await get("node", { job: job.id, name }).catch((error) => {
    if (error.cause !== 404) throw error;
  });
  opened.set(job.id, { name, rank, details, readAt, note: `There is no report from ${name}.` });
}

// Returns the daemon's answers for an address.
async function read(address) {
  const overview = await get("overview");
  const answers = { address, overview, receivedMs: performance.now(), time: Date.now() / 1000 };
  if (address.incident) {
    try {
      return { ...answers, back, incident: await get("incident", { id: address.incident }) };
    } catch (error) {
      if (error.cause !== 404) throw error;
      return { ...answers, back, problem: error.message };
    }
  }
  for (const job of overview.jobs) await openNode(job, overview.time);
  const { page, find } = address;
  if (page > 1 || find) return { ...answers, list: await get("history", { page, find }) };
  const { incidents, incidents_stored: found } = overview;
  return { ...answers, list: { incidents, found, page, pages: Math.ceil(found / (incidents.length || 1)) } };
}

async function refresh() {
  const before = choices;
  try {
    shown = await read(currentAddress());
  } catch (error) {
    const reason =
      { TimeoutError: "it is frozen or overloaded", TypeError: "no connection" }[error.name] ?? error.message;
    const stale = shown ? ` What you see is from ${clock(shown.time)}.` : "";
    return setBanner(`The daemon is not answering (${reason}).${stale} Trying again…`);
  }
  setBanner("");
  for (const byJob of [chosen, opened]) for (const id of byJob.keys()) if (!jobOf(id)) byJob.delete(id);
  render();
  if (choices === before) revealChoice();
}

// Scrolls to what the user has asked for. On a phone, a rank's details are below the screen's edge.
function revealChoice() {
  const element = reveal && main.querySelector(reveal);
  reveal = null;
  if (!element) return;
  if (element.matches(".card")) {
    element.scrollIntoView();
    element.focus({ preventScroll: true });
  } else {
    for (const part of [element, element.querySelector(".is-chosen")]) part?.scrollIntoView({ block: "nearest" });
  }
}

// Shows the text in the banner and greys out the page. An empty text undoes both.
function setBanner(text) {
  if (banner.textContent !== text) banner.textContent = text;
  banner.hidden = !text;
  main.classList.toggle("stale", Boolean(text));
  if (text) document.title = "No answer · meshdog";
}

const jobOf = (id) => shown?.overview.jobs.find((job) => job.id === id);
const jobOfElement = (element) => jobOf(element?.closest?.("[data-job]")?.dataset.job);

const secondsSinceAnswer = () => (performance.now() - shown.receivedMs) / 1000;

function render() {
  const { overview, incident } = shown;
  const alarm = overview.jobs.some((job) => job.marked) ? "⚠ " : "";
  const subject = incident ? `${incident.kind} ${incident.id}` : `${alarm}${overview.node}`;
  document.title = `${subject} · meshdog`;
  document.querySelector("#node").textContent = overview.node;
  document.querySelector("#updated").textContent = `updated ${clock(shown.time)}`;
  update(main, page(shown, opened, secondsSinceAnswer()));
  paintGrids();
  showTip();
}

// Advances the countdowns between two answers. They stop if the daemon does not answer, since it then ends no job.
function tick() {
  for (const element of document.hidden || !banner.hidden ? [] : main.querySelectorAll(".budget")) {
    update(element, [...budget(jobOfElement(element), secondsSinceAnswer()).childNodes]);
  }
}

function paintGrids() {
  for (const canvas of main.querySelectorAll("canvas")) if (jobOfElement(canvas)) paint(canvas, jobOfElement(canvas));
}

function showTip() {
  const target = pointer && document.elementFromPoint(pointer.clientX, pointer.clientY);
  const job = jobOfElement(target);
  const rank = job ? rankAt({ ...pointer, target }, job) : null;
  tip.hidden = rank === null;
  if (tip.hidden) return;
  tip.textContent = describe(job, rank);
  tip.style.left = `${Math.max(4, Math.min(pointer.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${pointer.clientY + 18}px`;
}

// Refreshes the page now, and then scrolls to the element that the selector finds, if one is given.
function refreshSoon(selector = null) {
  reveal = selector;
  choices++;
  wake();
}

function choose(job, choice) {
  chosen.set(job.id, choice);
  refreshSoon(choice && `[data-job="${CSS.escape(job.id)}"] .details`);
}

function followAddress({ oldURL }) {
  const { incident, find } = currentAddress();
  const [before, input] = [new URL(oldURL).hash, main.querySelector("#find")];
  if (incident && !before.includes("incident=")) back = before || "#";
  if (input) input.value = find;
  refreshSoon(incident ? "#incident" : location.hash ? "#incidents" : null);
}

function choiceForRank(job, rank) {
  const name = model(job).nodes[rank];
  return name === undefined ? { note: `No daemon reports rank ${rank}.` } : { name, rank };
}

// Returns the choice for a search: a node's name, else a rank's number, else part of a node's name.
function search(job, text) {
  const names = job.placement.map(([name]) => name);
  if (names.includes(text)) return { name: text };
  if (/^\d+$/.test(text) && Number(text) < job.world_size) return choiceForRank(job, Number(text));
  const name = names.find((node) => node.includes(text));
  return name === undefined ? { note: `This job has no node or rank “${text}”.` } : { name };
}

main.addEventListener("click", (event) => {
  const job = jobOfElement(event.target);
  if (!job) return;
  const [name, rank] = [event.target.closest("[data-node]")?.dataset.node, rankAt(event, job)];
  if (name !== undefined) choose(job, { name });
  else if (rank !== null) choose(job, choiceForRank(job, rank));
});
main.addEventListener("change", ({ target }) => {
  const [job, text] = [jobOfElement(target), target.value.trim()];
  if (job) choose(job, text ? search(job, text) : undefined);
});
main.addEventListener("input", ({ target }) => {
  if (target.id !== "find") return;
  history.replaceState(null, "", listAddress(1, target.value));
  refreshSoon();
});
main.addEventListener("pointermove", ({ clientX, clientY }) => {
  pointer = { clientX, clientY };
  showTip();
});
main.addEventListener("pointerleave", () => {
  pointer = null;
  showTip();
});
addEventListener("hashchange", followAddress);
addEventListener("scroll", showTip);
addEventListener("resize", paintGrids);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paintGrids);
document.addEventListener("visibilitychange", () => wake());
setInterval(tick, TICK_MS);
if (location.hash && !currentAddress().incident) reveal = "#incidents";

for (;;) {
  const before = choices;
  if (!document.hidden) await refresh().catch(reportError);
  if (choices !== before) continue;
  let timer;
  await new Promise((resolve) => {
    wake = resolve;
    if (!document.hidden) timer = setTimeout(resolve, INTERVAL_MS);
  });
  clearTimeout(timer);
}
