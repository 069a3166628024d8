// Parses and formats numbers, times and lists of ranks.

const DATE = new Intl.DateTimeFormat("en-US", {
  ...Object.fromEntries(["month", "day", "hour", "minute", "second"].map((part) => [part, "2-digit"])),
  year: "numeric",
  hourCycle: "h23",
  timeZoneName: "short",
});

export const number = (value) => value.toLocaleString("en-US");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (ratio) => `${Math.round(ratio * 100)}%`;
export const gibibytes = (bytes) => (bytes / 2 ** 30).toFixed(0);
export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });
export const wholeSeconds = (seconds) => duration(seconds).replace(".0s", "s");
// meshdog counts the steps of a script that gives it no number. It starts from 0 at each launch, even after a resume.
export const step = ({ step, step_is_counted }) =>
  step_is_counted ? `${count(step + 1, "step")} since launch` : `step ${step}`;

// Returns a date such as "2025-03-01 14:05:09 GMT+1", in the reader's time zone.
export function date(seconds) {
  const part = Object.fromEntries(DATE.formatToParts(seconds * 1000).map(({ type, value }) => [type, value]));
  return `${part.year}-${part.month}-${part.day} ${part.hour}:${part.minute}:${part.second} ${part.timeZoneName}`;
}

export function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  const pair = (large, unit, small, next) =>
    `${large}${unit}` + (small ? `${String(small).padStart(2, "0")}${next}` : "");
  if (seconds < 10) return `${Math.max(0, seconds).toFixed(1)}s`;
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return pair(Math.floor(whole / 60), "m", whole % 60, "s");
  if (whole < 172800) return pair(Math.floor(whole / 3600), "h", Math.floor(whole / 60) % 60, "m");
  return `${Math.floor(whole / 86400)}d`;
}

// Parses "0-2,7" into [[0, 2], [7, 7]].
export function spans(ranges) {
  return (ranges ? ranges.split(",") : []).map((part) => {
    const [low, high = low] = part.split("-").map(Number);
    return [low, high];
  });
}

// Returns how many ranks a list such as "0-2,7" has.
export const size = (ranges) => spans(ranges).reduce((sum, [low, high]) => sum + high - low + 1, 0);

export function ranks(ranges, limit = 4) {
  const parts = ranges.split(",");
  return `rank${/[-,]/.test(ranges) ? "s" : ""} ${parts.slice(0, limit).join(", ")}${parts.length > limit ? ", …" : ""}`;
}
