// What the dashboard's tables show of actors, workers and clients.

import { swatch } from "./chart.js";
import { age, amount, badge, bytes, code, duration, element, exact, percent, span } from "./format.js";
import { asShown } from "./terminal.js";

const RECENT_SECONDS = 600; // for so long a failure stays at the top
const SLOW_SECONDS = 30; // a call that has run for longer stands out
export const SILENT_SECONDS = 3;

export const STATES = ["failed", "restarting", "pending", "starting", "alive", "dead"];
export const stateOf = (actor) =>
  actor.failed ? "failed" : actor.exit_code === 0 ? "finished" : actor.state;
export const titleOf = (actor) =>
  (actor.name ?? actor.class_name) + (actor.rank === null ? "" : `[${actor.rank}]`);

const linesOf = (text) => asShown(text).trimEnd().split("\n");

/** Return the last line that a failed run has printed, which is usually its exception. */
export function lastWords({ exit_code, cause, short_cause }) {
  return exit_code && cause && cause !== short_cause ? linesOf(cause).at(-1) : "";
}

/** A traceback's last line says the most. */
function headline(actor) {
  const [lines, last] = [linesOf(actor.short_cause ?? ""), lastWords(actor)];
  if (last) return `${last} (${lines[0]})`;
  return lines.length > 1 ? `${lines[0]} ${lines.at(-1)}` : lines[0];
}

function urgency(actor) {
  if (actor.state !== "dead") return STATES.indexOf(actor.state);
  const rank = actor.failed && actor.dead_seconds < RECENT_SECONDS ? 0 : STATES.length - actor.failed;
  return rank + (actor.dead_seconds ?? 0) / 1e9;
}

const titled = (kind, text) => element("span", { class: kind, title: text }, text);
const why = (actor) =>
  titled(actor.failed ? "bad" : actor.state === "dead" ? "faint" : "warn", headline(actor));

/** Where room is short, the name gives way to the time. */
const timed = (name, time) => span("timed", span("what", ...name), time);

export function running(actor) {
  if (!actor.method) return span("faint", actor.call_rate ? "between calls" : "idle");
  const others = actor.running > 1 ? ` +${exact(actor.running - 1)} more` : "";
  const name = [element("code", { title: actor.method }, actor.method), span("faint", others)];
  const tone = actor.method_seconds > SLOW_SECONDS && actor.kind !== "run" ? "warn" : "faint";
  return timed(name, span(`time ${tone}`, duration(actor.method_seconds)));
}

function doing(actor) {
  if (actor.state === "dead" || actor.state === "restarting") return why(actor);
  if (actor.state !== "pending") return running(actor);
  return timed([span("faint", "waiting for")], span("time faint", age(actor.age_seconds)));
}

function figure(title, field, format, options = {}) {
  const cell = (record) =>
    record[field] ? span(options.kind ?? "", format(record[field])) : span("none", "–");
  return { title, numeric: true, width: 78, sort: (record) => record[field] ?? 0, cell, ...options };
}

function share(title, used, total, format, options = {}) {
  const cell = (record) => {
    if (!total(record)) return span("none", "–");
    const bar = element("meter", { value: used(record) / total(record), "aria-hidden": "true" });
    return [bar, `${format(used(record))} / ${format(total(record))}`];
  };
  return { title, sort: (record) => used(record) / (total(record) || 1), cell, ...options };
}

const text = (title, field, options = {}) => ({
  title,
  sort: (record) => record[field] ?? "",
  cell: (record) => titled("", String(record[field] ?? "")),
  ...options,
});

const onWorker = (id) => (id ? [swatch(id), titled("", id)] : span("none", "–"));

const actorColumn = {
  title: "Actor",
  width: 230,
  least: 100,
  sort: titleOf,
  cell: (actor) => [
    element("code", { class: "faint id" }, actor.job_id.slice(0, 8)),
    titled("name", titleOf(actor)),
  ],
};
const stateColumn = {
  title: "State",
  width: 140,
  least: 104,
  sort: urgency,
  cell: (actor) => [
    badge(stateOf(actor)),
    actor.restarts
      ? element("span", { class: "warn restarts", title: "Restarts" }, ` ↻${actor.restarts}`)
      : "",
  ],
};
const nowColumn = {
  title: "Now",
  hint: "The method that is running and for how long, or the cause of death",
  width: 190,
  grows: true,
  sort: (actor) => -actor.method_seconds,
  cell: doing,
};
const workerColumn = text("Worker", "worker", {
  width: 150,
  minor: 4,
  cell: (actor) => onWorker(actor.worker),
});

export const actorColumns = [
  actorColumn,
  stateColumn,
  nowColumn,
  figure("Queue", "queued", amount, { hint: "Calls that have been made and have not started", minor: 1 }),
  figure("Calls/s", "call_rate", amount, { minor: 3 }),
  figure("Latency", "latency", duration, {
    hint: "Mean running time of the latest calls",
    width: 92,
    minor: 7,
  }),
  figure("Errors", "errors", amount, { hint: "Calls that raised", kind: "bad", minor: 2 }),
  figure("CPU", "cpu", percent, { width: 68, minor: 5 }),
  figure("Memory", "memory", bytes, { width: 92, minor: 6 }),
  workerColumn,
];

export const runColumns = [
  { ...actorColumn, title: "Run" },
  stateColumn,
  nowColumn,
  {
    title: "Exit code",
    numeric: true,
    width: 88,
    minor: 1,
    sort: (run) => run.exit_code ?? -1,
    cell: (run) => (run.exit_code === null ? span("none", "–") : String(run.exit_code)),
  },
  workerColumn,
];

export const jobColumns = [
  actorColumn,
  stateColumn,
  {
    title: "Cause",
    hint: "Of its end, or of its last restart",
    width: 190,
    grows: true,
    sort: headline,
    cell: why,
  },
  workerColumn,
];

export function conditionOf(worker) {
  return worker.silent_seconds > SILENT_SECONDS ? "silent" : worker.draining ? "draining" : "up";
}

const held = (kind) => [
  (worker) => worker[`total_${kind}`] - worker[`vacant_${kind}`],
  (worker) => worker[`total_${kind}`],
];

export const workerColumns = [
  text("Worker", "worker_id", { width: 130, grows: true, cell: (worker) => onWorker(worker.worker_id) }),
  { title: "State", width: 104, sort: conditionOf, cell: (worker) => badge(conditionOf(worker)) },
  text("Address", "address", { width: 160, grows: true, minor: 7 }),
  share("CPUs held", ...held("cpus"), exact, { width: 150, least: 100 }),
  share("GPUs held", ...held("gpus"), exact, { width: 120, minor: 5 }),
  share(
    "Machine's memory",
    (each) => each.host_memory_used,
    (each) => each.host_memory,
    bytes,
    { width: 210, minor: 6 },
  ),
  figure("Actors", "actors", exact, { minor: 1 }),
  figure("Calls/s", "call_rate", amount, { minor: 2 }),
  figure("CPU", "cpu", percent, { minor: 3 }),
  figure("Memory", "memory", bytes, { width: 92, hint: "Resident memory of its actors", minor: 4 }),
];

const wide = { width: 150, grows: true };

export const gangColumns = [
  text("Of", "class_name", { ...wide, cell: (gang) => `${exact(gang.size)} × ${gang.class_name}` }),
  text("Name", "name", wide),
  text("State", "state", { width: 110, least: 84 }),
  text("Workers", "workers", {
    ...wide,
    minor: 1,
    cell: (gang) => [...new Set(gang.workers.filter(Boolean))].join(", "),
  }),
  text("Placement", "placement", { width: 150, minor: 5 }),
  figure("CPUs", "n_cpu", exact, { minor: 3 }),
  figure("GPUs", "n_gpu", exact, { minor: 4 }),
  figure("Restarts", "restarts", exact, { minor: 2 }),
];

export const clientColumns = [
  text("Script", "script", wide),
  text("Host", "hostname", { width: 170, minor: 1 }),
  figure("Pid", "pid", String, { width: 90, minor: 2 }),
  figure("Actors", "actors", exact),
  text("Id", "client_id", {
    width: 110,
    cell: ({ client_id: id }) =>
      element("a", { href: `logs?client_id=${encodeURIComponent(id)}` }, code(id.slice(0, 8))),
  }),
];
