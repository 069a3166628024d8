// The page's main loop: polls the daemon, one request at a time and only while the tab is visible, and handles input.

import { update } from "./dom.js";
import { describe, model, paint, rankAt } from "./grid.js";
import { page } from "./views.js";
import { clock } from "./format.js";

const INTERVAL_MS = 2000; // The same as the default of `meshdog status --watch`.
const TIMEOUT_MS = 8000; // A frozen daemon accepts connections but never answers, so a request needs a limit.
const [main, banner, tip] = ["main", "#banner", "#tip"].map((query) => document.querySelector(query));
const chosen = new Map(); // By job id: the node that the user chose, as { name }, or { note } if there is none to show.
const opened = new Map(); // By job id: the node that is shown, with its details. The default is the worst node.
let overview = null;
let answeredAt = null;
let pointer = null;
let wake = () => {}; // Ends the main loop's wait early.
let choices = 0; // Counts the user's choices, so that one made during a refresh causes another refresh.

async function get(path) {
  const response = await fetch(`api/v1/${path}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`HTTP status ${response.status}`, { cause: response.status });
  return response.json();
}

// Fetches the details of the node that is shown for a job, unless the cached ones are from the job's last roll call.
async function openNode(job) {
  const { name, note } = chosen.get(job.id) ?? { name: job.nodes[0]?.node };
  if (name === undefined) return opened.set(job.id, { note });
  const known = opened.get(job.id);
  const readAt = overview.time - job.age_s;
  if (known?.name === name && known.details && Math.abs(known.readAt - readAt) < 0.5) return;
  const details = await get(`node?${new URLSearchParams({ job: job.id, name })}`).catch((error) => {
    if (error.cause !== 404) throw error;
  });
  opened.set(job.id, { name, details, readAt, note: `There is no report from ${name}.` });
}

async function refresh() {
  try {
    overview = await get("overview");
    for (const job of overview.jobs) await openNode(job);
  } catch (error) {
    const reason =
      { TimeoutError: "it is frozen or overloaded", TypeError: "no connection" }[error.name] ?? error.message;
    const stale = answeredAt ? ` What you see is from ${clock(answeredAt)}.` : "";
    return setBanner(`The daemon is not answering (${reason}).${stale} Trying again…`);
  }
  answeredAt = Date.now() / 1000;
  setBanner("");
  for (const byJob of [chosen, opened]) for (const id of byJob.keys()) if (!jobOf(id)) byJob.delete(id);
  render();
}

// Shows the text in the banner and greys out the page. An empty text undoes both.
function setBanner(text) {
  if (banner.textContent !== text) banner.textContent = text;
  banner.hidden = !text;
  main.classList.toggle("stale", Boolean(text));
  if (text) document.title = "No answer · meshdog";
}

const jobOf = (id) => overview?.jobs.find((job) => job.id === id);
const jobOfElement = (element) => jobOf(element?.closest?.("[data-job]")?.dataset.job);

function render() {
  document.title = `${overview.jobs.some((job) => job.marked) ? "⚠ " : ""}${overview.node} · meshdog`;
  document.querySelector("#node").textContent = overview.node;
  document.querySelector("#updated").textContent = `updated ${clock(answeredAt)}`;
  update(main, page(overview, opened));
  paintGrids();
  showTip();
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

function choose(job, choice) {
  chosen.set(job.id, choice);
  choices++;
  wake();
}

function choiceForRank(job, rank) {
  const name = model(job).nodes[rank];
  return name === undefined ? { note: `No daemon reports rank ${rank}.` } : { name };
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
main.addEventListener("pointermove", ({ clientX, clientY }) => {
  pointer = { clientX, clientY };
  showTip();
});
main.addEventListener("pointerleave", () => {
  pointer = null;
  showTip();
});
addEventListener("scroll", showTip);
addEventListener("resize", paintGrids);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paintGrids);
document.addEventListener("visibilitychange", () => wake());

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
