// What the dashboard's tables show of actors, workers and clients.

import { swatch } from "./chart.js";
import { age, amount, badge, bytes, duration, element, exact, percent, span } from "./format.js";

const RECENT_SECONDS = 600; // for so long a failure stays at the top
const SLOW_SECONDS = 30; // a call that has run for longer stands out
const SILENT_SECONDS = 3;

export const STATES = ["failed", "restarting", "pending", "starting", "alive", "dead"];
export const stateOf = (actor) => (actor.failed ? "failed" : actor.state);
export const titleOf = (actor) => (actor.name ?? actor.class_name) + (actor.gang_id ? `[${actor.rank}]` : "");
export const withoutOutput = (cause) => cause.split("\nIts last output:")[0].trimEnd();

/** A traceback's last line says the most. */
function headline(cause) {
  const lines = withoutOutput(cause).split("\n");
  return lines.length > 1 ? `${lines[0]} ${lines.at(-1)}` : lines[0];
}

function urgency(actor) {
  if (actor.state !== "dead") return STATES.indexOf(actor.state);
  const rank = actor.failed && actor.dead_seconds < RECENT_SECONDS ? 0 : STATES.length - actor.failed;
  return rank + actor.dead_seconds / 1e9;
}

const titled = (kind, text) => element("span", { class: kind, title: text }, text);

function doing(actor) {
  if (actor.cause) return titled(actor.failed ? "bad" : "faint", headline(actor.cause));
  if (actor.state === "restarting") return titled("warn", headline(actor.restart_cause ?? ""));
  if (actor.state === "pending") return span("faint", `waiting for ${age(actor.age_seconds)}`);
  if (!actor.method) return span("faint", actor.call_rate ? "between calls" : "idle");
  const others = actor.running > 1 ? ` +${exact(actor.running - 1)} more` : "";
  const time = span(
    actor.method_seconds > SLOW_SECONDS ? "warn" : "faint",
    ` ${duration(actor.method_seconds)}`,
  );
  return [element("code", {}, actor.method), time, span("faint", others)];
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

export const actorColumns = [
  {
    title: "Actor",
    width: 230,
    sort: titleOf,
    cell: (actor) => [
      element("code", { class: "faint id" }, actor.job_id.slice(0, 8)),
      titled("name", titleOf(actor)),
    ],
  },
  {
    title: "State",
    width: 128,
    sort: urgency,
    cell: (actor) => [
      badge(stateOf(actor)),
      actor.restarts ? element("span", { class: "warn", title: "Restarts" }, ` ↻${actor.restarts}`) : "",
    ],
  },
  {
    title: "Now",
    hint: "The method that is running and for how long, or the cause of death",
    sort: (actor) => -actor.method_seconds,
    cell: doing,
  },
  figure("Queue", "queued", amount, { hint: "Calls that have been made and have not started" }),
  figure("Calls/s", "call_rate", amount),
  figure("Latency", "latency", duration, {
    hint: "Mean running time of the latest calls",
    width: 92,
    minor: true,
  }),
  figure("Errors", "errors", amount, { hint: "Calls that raised", kind: "bad" }),
  figure("CPU", "cpu", percent, { width: 68, minor: true }),
  figure("Memory", "memory", bytes, { width: 92, minor: true }),
  text("Worker", "worker", { width: 150, minor: true, cell: (actor) => onWorker(actor.worker) }),
];

export function conditionOf(worker) {
  return worker.silent_seconds > SILENT_SECONDS ? "silent" : worker.draining ? "draining" : "up";
}

const held = (kind) => [
  (worker) => worker[`total_${kind}`] - worker[`vacant_${kind}`],
  (worker) => worker[`total_${kind}`],
];

export const workerColumns = [
  text("Worker", "worker_id", { cell: (worker) => onWorker(worker.worker_id) }),
  { title: "State", width: 104, sort: conditionOf, cell: (worker) => badge(conditionOf(worker)) },
  text("Address", "address", { minor: true }),
  share("CPUs held", ...held("cpus"), exact, { width: 150 }),
  share("GPUs held", ...held("gpus"), exact, { width: 120, minor: true }),
  share(
    "Machine's memory",
    (each) => each.host_memory_used,
    (each) => each.host_memory,
    bytes,
    { width: 210, minor: true },
  ),
  figure("Actors", "actors", exact),
  figure("Calls/s", "call_rate", amount),
  figure("CPU", "cpu", percent),
  figure("Memory", "memory", bytes, { width: 92, hint: "Resident memory of its actors" }),
];

export const gangColumns = [
  text("Of", "class_name", { cell: (gang) => `${exact(gang.size)} × ${gang.class_name}` }),
  text("Name", "name"),
  text("State", "state", { width: 110 }),
  text("Workers", "workers", { cell: (gang) => [...new Set(gang.workers.filter(Boolean))].join(", ") }),
  text("Placement", "placement", { width: 150 }),
  figure("CPUs", "n_cpu", exact),
  figure("GPUs", "n_gpu", exact),
  figure("Restarts", "restarts", exact),
];

export const clientColumns = [
  text("Script", "script"),
  text("Host", "hostname", { width: 170 }),
  figure("Pid", "pid", String, { width: 90 }),
  figure("Actors", "actors", exact),
  text("Id", "client_id", {
    width: 110,
    cell: ({ client_id: id }) =>
      element("a", { href: `logs?client_id=${encodeURIComponent(id)}` }, element("code", {}, id.slice(0, 8))),
  }),
];
