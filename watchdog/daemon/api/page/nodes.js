// A job's worst nodes, the ranks and GPUs of one node, and the hardware of the daemon's own node.

import { h } from "./dom.js";
import { model, shape } from "./grid.js";
import { count, duration, gibibytes, number, percent } from "./format.js";
import { badge, dotted, meter, muted, notice, row, table } from "./parts.js";

function fraction(part, whole, word) {
  return whole
    ? h("span", { class: part < whole && word === "healthy" && "error" }, `${number(part)}/${number(whole)} ${word}`)
    : "–";
}

export function nodes(job, open) {
  const { hardware } = job;
  const total = job.placement.length;
  const summary = dotted(
    job.silent_nodes > 0 && `${number(job.silent_nodes)} silent`,
    hardware.gpus > 0 && `${number(hardware.gpus_healthy)} of ${count(hardware.gpus, "GPU")} healthy`,
    hardware.utilization_ratio != null && `${percent(hardware.utilization_ratio)} busy`,
  );
  const line = (node) =>
    row(
      {
        class: `${node.marked ? "is-marked" : ""} ${node.node === open?.name ? "is-open" : ""}`,
        "data-key": node.node,
      },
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

export function nodeDetails(job, open) {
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
      {
        class: `${marked[rank.rank] ? "is-marked" : ""} ${rank.rank === open.rank ? "is-chosen" : ""}`,
        title: rank.pid && `pid ${rank.pid}`,
      },
      rank.rank,
      [
        h("span", { class: "state" }, shape(status), status === "running" ? status : rank.state),
        status !== "running" && rank.waits_for && h("p", { class: "muted" }, `waiting for ${rank.waits_for}`),
      ],
      rank.step == null ? "–" : rank.step_is_counted ? `${number(rank.step + 1)} since launch` : rank.step,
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
export function machineCard({ node, machine }) {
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
    { class: "card", id: "machine", "data-key": "machine" },
    h("div", { class: "title" }, h("h2", {}, `Hardware of ${node}`), h("span", { class: "muted facts" }, links)),
    machine.problems.map((text) => notice("hardware", text)),
    h("ul", { class: "gpus" }, machine.gpus.map(tile)),
  );
}
