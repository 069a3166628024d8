// The small elements that the page's cards share.

import { h } from "./dom.js";
import { count, duration } from "./format.js";

const GOOD = ["running", "finished", "finishing"];
const BAD = ["failed", "failing", "deadlocked", "silent", "ending", "ended", "observed", "killed"];

export const tone = (word) => (GOOD.includes(word) ? "good" : BAD.includes(word) ? "bad" : "warn");
export const badge = (word, style = tone(word)) => h("span", { class: `badge ${style}` }, word.replaceAll("_", " "));
export const muted = (...children) => h("span", { class: "muted" }, children);
export const code = (text) => h("code", {}, text);
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");
export const notice = (label, ...text) => h("p", { class: "notice" }, badge(label, "warn"), " ", text);
export const advice = (text) => text && h("p", { class: "advice" }, h("b", {}, "What to do: "), text);
export const meter = (value, max, name) => h("progress", { value, max, "aria-label": name });
export const owner = ({ owner, uid }) => owner || `uid ${uid}`;
// Returns a line of facts. Each is isolated, so that a right-to-left character in a name cannot reorder the others.
export const facts = (...parts) => parts.filter(Boolean).map((part, index) => [index > 0 && " · ", h("bdi", {}, part)]);

export function table(columns, rows) {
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

export const row = (attributes, ...cells) =>
  h(
    "tr",
    attributes,
    cells.map((cell) => cell !== false && h("td", {}, cell)),
  );

export function lastSave(save, when) {
  const step = save.step == null ? "" : ` at step ${save.step},`;
  const bad = save.bad_saves_since;
  const since = `${count(save.steps_since, "step")} since the last ${bad ? "good " : ""}save`;
  const later = bad ? `; ${count(bad, "later save")} may hold bad weights` : "";
  const text = `${since},${step} ${duration(save.age_s)} ${when}${later}`;
  return h("p", { class: "muted last-save" }, text);
}
