// Draws a job's ranks: labelled tiles for a few, or a canvas for many. Each status has a shape as well as a colour.

import { h, svg } from "./dom.js";
import { count, number, ranks, size, spans } from "./format.js";

const MAX_TILES = 32;
const MAX_RINGS = 12;
const SMALL_CELL = 20; // In CSS pixels. A smaller cell is easy to miss, so highlight() marks the important ones.
const MARGIN = 14; // Around the cells, so that a ring at the edge is not cut off.
// Each status's SVG path, in a 10 by 10 box, and its tooltip in the legend.
const STATUSES = {
  dead: ["M2 0 5 3 8 0 10 2 7 5 10 8 8 10 5 7 2 10 0 8 3 5 0 2z", "Raised an exception, aborted, failed or was killed"],
  silent: ["M7 0h3v3L3 10H0V7z", "Its node has stopped answering"],
  unseen: ["M0 0h10v10H0zM2 2v6h6V2z", "Unwatched: no daemon reports it"],
  stopped: ["M1 0h3v10H1zM6 0h3v10H6z", "Stopped by a signal, or in a debugger"],
  idle: [
    "M5 0a5 5 0 1 1 0 10A5 5 0 0 1 5 0zM5 2.5a2.5 2.5 0 1 0 0 5 2.5 2.5 0 0 0 0-5z",
    "No progress, no work, and not waiting for another rank",
  ],
  phase: ["M5 0 10 5 5 10 0 5z", "Inside watchdog.phase()"],
  working: ["M5 0 10 10H0z", "No progress, but using CPU, disk or network"],
  waiting: ["M0 3.3h10v3.4H0z", "Waiting for other ranks"],
  starting: ["M5 2a3 3 0 1 1 0 6 3 3 0 0 1 0-6z", "Before its first beat"],
  running: ["M0 0h10v10H0z", "Making progress"],
  done: ["M0 6 1.5 4.5 3.5 6.5 8.5 1 10 2.5 3.5 9.5z", "Finished training"],
  marked: ["M5 0a5 5 0 1 1 0 10A5 5 0 0 1 5 0z", "The rank that is suspected or blamed"],
};
const layouts = new WeakMap();
const models = new WeakMap();

export function shape(status) {
  const path = svg("path", { d: STATUSES[status][0] });
  return svg("svg", { class: `shape ${status}`, viewBox: "0 0 10 10", "aria-hidden": true }, path);
}

// Returns three arrays indexed by rank: its status, its node, and whether it is a culprit or suspect.
export function model(job) {
  if (!models.has(job)) {
    const byRank = (pairs) => {
      const values = new Array(job.world_size);
      for (const [value, ranges] of pairs) for (const [low, high] of spans(ranges)) values.fill(value, low, high + 1);
      return values;
    };
    const [statuses, nodes, marked] = [Object.entries(job.grid), job.placement, [[true, job.marked]]].map(byRank);
    models.set(job, { statuses, nodes, marked });
  }
  return models.get(job);
}

export function describe(job, rank) {
  const { statuses, nodes, marked } = model(job);
  return [`rank ${rank}`, nodes[rank] ?? "node unknown", statuses[rank], marked[rank] && job.marked_as]
    .filter(Boolean)
    .join(" · ");
}

export function grid(job, chosenRank) {
  if (job.world_size > MAX_TILES) {
    const states = Object.entries(job.grid).map(([status, ranges]) => `${size(ranges)} ${status}`);
    return h("div", { class: "cells", role: "img", "aria-label": `Ranks: ${states.join(", ")}` }, h("canvas", {}));
  }
  const { statuses, nodes, marked } = model(job);
  const tile = (status, rank) =>
    h(
      "button",
      {
        class: `tile ${status}${marked[rank] ? " is-marked" : ""}`,
        "data-rank": rank,
        "aria-pressed": String(rank === chosenRank),
        "aria-label": describe(job, rank),
      },
      h(
        "span",
        { class: "top" },
        h("b", {}, `rank ${rank}`),
        marked[rank] && h("span", { class: "flag" }, job.marked_as),
      ),
      h("span", {}, shape(status), status, h("span", { class: "muted" }, nodes[rank] && ` · ${nodes[rank]}`)),
    );
  return h("div", { class: "tiles" }, statuses.map(tile));
}

export function legend(job) {
  const entry = (status, name, ranges) => {
    const few = ranges.split(",").length <= 3 && size(ranges) < job.world_size / 2;
    const which = few ? ranks(ranges) : count(size(ranges), "rank");
    return h(
      "li",
      { title: STATUSES[status][1] },
      shape(status),
      h("b", {}, name),
      h("span", { class: "muted" }, ` ${which}`),
    );
  };
  return h(
    "ul",
    { class: "legend", "aria-label": `Legend for ${number(job.world_size)} ranks` },
    job.marked && entry("marked", job.marked_as, job.marked),
    Object.entries(job.grid).map(([status, ranges]) => entry(status, status, ranges)),
  );
}

// Chooses the grid's columns, rows and pitch (the distance between cells, in device pixels).
// The number of columns is a power of two, so that nodes and parallel groups line up.
function arrange(total, width, scale) {
  let columns = 8;
  const pitch = () => Math.max(1, Math.min(Math.floor(width / columns), Math.round(26 * scale)));
  const tall = () => Math.ceil(total / columns) * pitch() > 320 * scale;
  while (columns < total && (columns * 2 * pitch() <= width || (tall() && columns * 4 <= width))) columns *= 2;
  return { columns, pitch: pitch(), rows: Math.ceil(total / columns) };
}

// Returns a cell's width without the gap to the next cell.
const side = (pitch) => pitch - (pitch < 3 ? 0 : Math.ceil(pitch / 7));

// Returns an image of one cell, which paint() copies for every rank with that status.
function sprite(status, pitch, colour) {
  const canvas = Object.assign(document.createElement("canvas"), { width: pitch, height: pitch });
  const length = side(pitch);
  const context = canvas.getContext("2d");
  context.fillStyle = colour(status);
  context.globalAlpha = status === "marked" ? 1 : 0.28;
  context.fillRect(0, 0, length, length);
  context.globalAlpha = 1;
  if (status === "marked" && length > 6) context.fillStyle = colour("card");
  const inset = length > 6 && status !== "running" ? length / 5 : 0;
  context.translate(inset, inset);
  context.scale((length - 2 * inset) / 10, (length - 2 * inset) / 10);
  context.fill(new Path2D(STATUSES[status][0]), "evenodd");
  return canvas;
}

// Paints the job's cells on the canvas, unless nothing has changed since the last time.
export function paint(canvas, job) {
  const style = getComputedStyle(canvas);
  const colour = (name) => style.getPropertyValue(`--${name}`);
  const [scale, width] = [devicePixelRatio, canvas.parentNode.clientWidth];
  const cacheKey = JSON.stringify([job.id, job.grid, job.marked, job.marked_as, width, scale, colour("card")]);
  if (layouts.get(canvas)?.cacheKey === cacheKey) return;

  const margin = Math.round(MARGIN * scale);
  const { columns, pitch, rows } = arrange(job.world_size, width * scale - 2 * margin, scale);
  [canvas.width, canvas.height] = [Math.floor(width * scale), rows * pitch + 2 * margin];
  canvas.style.width = `${canvas.width / scale}px`;
  layouts.set(canvas, { cacheKey, columns, pitch, margin });
  const corner = (rank) => [margin + (rank % columns) * pitch, margin + Math.floor(rank / columns) * pitch];
  const context = canvas.getContext("2d");
  for (const [status, ranges] of [...Object.entries(job.grid), ["marked", job.marked]]) {
    const image = sprite(status, pitch, colour);
    for (const [low, high] of spans(ranges)) {
      for (let rank = low; rank <= high; rank++) context.drawImage(image, ...corner(rank));
    }
  }
  const centre = ([low, high]) => corner((low + high) >> 1).map((edge) => (edge + side(pitch) / 2) / scale);
  context.scale(scale, scale);
  highlight(context, job, { centre, colour, pitch: pitch / scale, width, height: canvas.height / scale });
}

// Draws rings around a few failed ranks, and a crosshair on the suspect: one cell among thousands is hard to see.
function highlight(context, job, { centre, colour, pitch, width, height }) {
  const radius = Math.max(11, pitch * 0.8);
  const ring = (ranges, status, thickness) => {
    const all = spans(ranges);
    for (const span of all.length <= MAX_RINGS ? all.filter(([low, high]) => (high - low) * pitch < 3 * radius) : []) {
      context.beginPath();
      context.arc(...centre(span), radius, 0, 2 * Math.PI);
      Object.assign(context, { strokeStyle: colour("card"), lineWidth: thickness + 3 }).stroke();
      Object.assign(context, { strokeStyle: colour(status), lineWidth: thickness }).stroke();
    }
  };
  if (pitch >= SMALL_CELL) return;
  for (const status of ["dead", "silent", "unseen", "stopped"]) ring(job.grid[status], status, 1.5);
  if (!job.marked) return;
  const [x, y] = centre(spans(job.marked)[0]);
  context.fillStyle = colour("marked");
  context.fillRect(0, Math.floor(y), width, 1);
  context.fillRect(Math.floor(x), 0, 1, height);
  ring(job.marked, "marked", 3);
  context.fill(new Path2D(`M${x - 4} ${y}a4 4 0 1 0 8 0a4 4 0 1 0-8 0`));

  const text = `${job.marked_as}: ${ranks(job.marked, 1)}`;
  context.font = "bold 13px system-ui, sans-serif";
  const [length, away] = [context.measureText(text).width + 16, radius + 6];
  const left = Math.max(0, x + away + length < width ? x + away : x - away - length);
  const top = y > away + 24 ? y - away - 16 : y + away - 8;
  context.fillRect(left, top, length, 24);
  Object.assign(context, { fillStyle: colour("card"), textBaseline: "middle" }).fillText(text, left + 8, top + 12);
}

// Returns the rank under the pointer, or null.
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
