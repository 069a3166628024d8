// A job's ranks: labelled tiles for a few, and a canvas for many. Each state has a shape as well as a colour.

import { h, svg } from "./dom.js";
import { count, number, ranks, size, spans } from "./format.js";

const MAX_TILES = 32;
const MAX_RINGS = 12;
const SPECK = 20; // A cell smaller than this does not catch the eye by itself.
const MARGIN = 14; // Around the cells, so that a ring at the edge is whole.
const KINDS = {
  dead: ["M2 0 5 3 8 0 10 2 7 5 10 8 8 10 5 7 2 10 0 8 3 5 0 2z", "Raised, aborted or was killed"],
  silent: ["M7 0h3v3L3 10H0V7z", "Its node has stopped answering"],
  unseen: ["M0 0h10v10H0zM2 2v6h6V2z", "No daemon reports it"],
  stopped: ["M1 0h3v10H1zM6 0h3v10H6z", "Stopped by a signal, or in a debugger"],
  idle: [
    "M5 0a5 5 0 1 1 0 10A5 5 0 0 1 5 0zM5 2.5a2.5 2.5 0 1 0 0 5 2.5 2.5 0 0 0 0-5z",
    "No progress, no work, and waiting for nobody",
  ],
  phase: ["M5 0 10 5 5 10 0 5z", "In a declared phase"],
  working: ["M5 0 10 10H0z", "No progress, but using CPU, disk or network"],
  waiting: ["M0 3.3h10v3.4H0z", "Waiting for other ranks"],
  starting: ["M5 2a3 3 0 1 1 0 6 3 3 0 0 1 0-6z", "Before its first beat"],
  running: ["M0 0h10v10H0z", "Making progress"],
  done: ["M0 6 1.5 4.5 3.5 6.5 8.5 1 10 2.5 3.5 9.5z", "Finished training"],
  marked: ["M5 0a5 5 0 1 1 0 10A5 5 0 0 1 5 0z", "The rank that the evidence points at"],
};
const layouts = new WeakMap();
const models = new WeakMap();

export const shape = (kind) =>
  svg("svg", { class: `shape ${kind}`, viewBox: "0 0 10 10", "aria-hidden": true }, svg("path", { d: KINDS[kind][0] }));

// Each rank's kind and node, and whether it is marked.
export function model(job) {
  if (!models.has(job)) {
    const spread = (pairs) => {
      const values = new Array(job.world_size);
      for (const [value, ranges] of pairs) for (const [low, high] of spans(ranges)) values.fill(value, low, high + 1);
      return values;
    };
    const [kinds, nodes, marked] = [Object.entries(job.grid), job.placement, [[true, job.marked]]].map(spread);
    models.set(job, { kinds, nodes, marked });
  }
  return models.get(job);
}

export function describe(job, rank) {
  const { kinds, nodes, marked } = model(job);
  return [`rank ${rank}`, nodes[rank] ?? "node unknown", kinds[rank], marked[rank] && job.marked_as]
    .filter(Boolean)
    .join(" · ");
}

export function grid(job) {
  if (job.world_size > MAX_TILES) {
    const states = Object.entries(job.grid).map(([kind, ranges]) => `${size(ranges)} ${kind}`);
    return h("div", { class: "cells", role: "img", "aria-label": `Ranks: ${states.join(", ")}` }, h("canvas", {}));
  }
  const { kinds, nodes, marked } = model(job);
  const tile = (kind, rank) =>
    h(
      "button",
      {
        class: `tile ${kind}${marked[rank] ? " is-marked" : ""}`,
        "data-rank": rank,
        "aria-label": describe(job, rank),
      },
      h(
        "span",
        { class: "top" },
        h("b", {}, `rank ${rank}`),
        marked[rank] && h("span", { class: "flag" }, job.marked_as),
      ),
      h("span", {}, shape(kind), kind, h("span", { class: "muted" }, nodes[rank] && ` · ${nodes[rank]}`)),
    );
  return h("div", { class: "tiles" }, kinds.map(tile));
}

export function legend(job) {
  const entry = (kind, name, ranges) => {
    const few = ranges.split(",").length <= 3 && size(ranges) < job.world_size / 2;
    const which = few ? ranks(ranges) : count(size(ranges), "rank");
    return h(
      "li",
      { title: KINDS[kind][1] },
      shape(kind),
      h("b", {}, name),
      h("span", { class: "muted" }, ` ${which}`),
    );
  };
  return h(
    "ul",
    { class: "legend", "aria-label": `Legend for ${number(job.world_size)} ranks` },
    job.marked && entry("marked", job.marked_as, job.marked),
    Object.entries(job.grid).map(([kind, ranges]) => entry(kind, kind, ranges)),
  );
}

// Rows are a power of two long, so that nodes and parallel groups line up. Sizes are in device pixels.
function arrange(total, width, scale) {
  let columns = 8;
  const pitch = () => Math.max(1, Math.min(Math.floor(width / columns), Math.round(26 * scale)));
  const tall = () => Math.ceil(total / columns) * pitch() > 320 * scale;
  while (columns < total && (columns * 2 * pitch() <= width || (tall() && columns * 4 <= width))) columns *= 2;
  return { columns, pitch: pitch(), rows: Math.ceil(total / columns) };
}

const side = (pitch) => pitch - (pitch < 3 ? 0 : Math.ceil(pitch / 7));

function sprite(kind, pitch, colour) {
  const canvas = Object.assign(document.createElement("canvas"), { width: pitch, height: pitch });
  const length = side(pitch);
  const pen = canvas.getContext("2d");
  pen.fillStyle = colour(kind);
  pen.globalAlpha = kind === "marked" ? 1 : 0.28;
  pen.fillRect(0, 0, length, length);
  pen.globalAlpha = 1;
  if (kind === "marked" && length > 6) pen.fillStyle = colour("card");
  const inset = length > 6 && kind !== "running" ? length / 5 : 0;
  pen.translate(inset, inset);
  pen.scale((length - 2 * inset) / 10, (length - 2 * inset) / 10);
  pen.fill(new Path2D(KINDS[kind][0]), "evenodd");
  return canvas;
}

export function paint(canvas, job) {
  const style = getComputedStyle(canvas);
  const colour = (name) => style.getPropertyValue(`--${name}`);
  const [scale, width] = [devicePixelRatio, canvas.parentNode.clientWidth];
  const picture = JSON.stringify([job.id, job.grid, job.marked, job.marked_as, width, scale, colour("card")]);
  if (layouts.get(canvas)?.picture === picture) return;

  const margin = Math.round(MARGIN * scale);
  const { columns, pitch, rows } = arrange(job.world_size, width * scale - 2 * margin, scale);
  [canvas.width, canvas.height] = [Math.floor(width * scale), rows * pitch + 2 * margin];
  canvas.style.width = `${canvas.width / scale}px`;
  layouts.set(canvas, { picture, columns, pitch, margin });
  const corner = (rank) => [margin + (rank % columns) * pitch, margin + Math.floor(rank / columns) * pitch];
  const pen = canvas.getContext("2d");
  for (const [kind, ranges] of [...Object.entries(job.grid), ["marked", job.marked]]) {
    const image = sprite(kind, pitch, colour);
    for (const [low, high] of spans(ranges)) {
      for (let rank = low; rank <= high; rank++) pen.drawImage(image, ...corner(rank));
    }
  }
  const centre = ([low, high]) => corner((low + high) >> 1).map((each) => (each + side(pitch) / 2) / scale);
  pen.scale(scale, scale);
  pointOut(pen, job, { centre, colour, pitch: pitch / scale, width, height: canvas.height / scale });
}

// One cell among thousands is a speck, so what is rare and bad gets a ring, and the suspect a crosshair too.
function pointOut(pen, job, { centre, colour, pitch, width, height }) {
  const radius = Math.max(11, pitch * 0.8);
  const ring = (ranges, kind, thickness) => {
    const all = spans(ranges);
    for (const span of all.length <= MAX_RINGS ? all.filter(([low, high]) => (high - low) * pitch < 3 * radius) : []) {
      pen.beginPath();
      pen.arc(...centre(span), radius, 0, 2 * Math.PI);
      Object.assign(pen, { strokeStyle: colour("card"), lineWidth: thickness + 3 }).stroke();
      Object.assign(pen, { strokeStyle: colour(kind), lineWidth: thickness }).stroke();
    }
  };
  if (pitch >= SPECK) return;
  for (const kind of ["dead", "silent", "unseen", "stopped"]) ring(job.grid[kind], kind, 1.5);
  if (!job.marked) return;
  const [x, y] = centre(spans(job.marked)[0]);
  pen.fillStyle = colour("marked");
  pen.fillRect(0, Math.floor(y), width, 1);
  pen.fillRect(Math.floor(x), 0, 1, height);
  ring(job.marked, "marked", 3);
  pen.fill(new Path2D(`M${x - 4} ${y}a4 4 0 1 0 8 0a4 4 0 1 0-8 0`));

  const text = `${job.marked_as}: ${ranks(job.marked, 1)}`;
  pen.font = "bold 13px system-ui, sans-serif";
  const [length, away] = [pen.measureText(text).width + 16, radius + 6];
  const left = Math.max(0, x + away + length < width ? x + away : x - away - length);
  const top = y > away + 24 ? y - away - 16 : y + away - 8;
  pen.fillRect(left, top, length, 24);
  Object.assign(pen, { fillStyle: colour("card"), textBaseline: "middle" }).fillText(text, left + 8, top + 12);
}

// The rank under the pointer, or null.
export function rankAt(event, job) {
  const tile = event.target.closest("[data-rank]");
  if (tile) return Number(tile.dataset.rank);
  const layout = layouts.get(event.target);
  if (!layout) return null;
  const box = event.target.getBoundingClientRect();
  const cell = (offset) => Math.floor((offset * devicePixelRatio - layout.margin) / layout.pitch);
  const [column, row] = [cell(event.clientX - box.left), cell(event.clientY - box.top)];
  const rank = row * layout.columns + column;
  return column >= 0 && column < layout.columns && row >= 0 && rank < job.world_size ? rank : null;
}
