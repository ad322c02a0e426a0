// What the dashboard's panel adds above the log: an actor's figures, its methods and its latest exception.

import { SILENT_SECONDS, running } from "./columns.js";
import {
  age,
  amount,
  bytes,
  code,
  duration,
  element,
  exact,
  fill,
  percent,
  plural,
  span,
  withCode,
} from "./format.js";
import { asShown } from "./terminal.js";

const WIDE = ["Job", "Now", "Waits", "Silent", "Process", "Stack"];

const $ = (id) => document.getElementById(id);

export function showFacts(actor) {
  const known = Object.entries(actor ? factsOf(actor) : {}).filter(([, value]) => value);
  const entries = known.map(([name, value]) =>
    element(
      "div",
      { class: WIDE.includes(name) ? "wide" : "" },
      element("dt", {}, name),
      element("dd", {}, ...[value].flat()),
    ),
  );
  fill($("facts"), ...entries);
}

function factsOf(actor) {
  const [hasEnded, isRun] = [actor.state === "dead", actor.kind === "run"];
  const isRunning = actor.pid && !hasEnded;
  const silence = `Nothing has come from its worker for ${age(actor.silent_seconds)}, so this may be out of date.`;
  return {
    Job: code(actor.job_id),
    Silent: actor.silent_seconds > SILENT_SECONDS && span("bad", silence),
    Waits: actor.waiting_for && span("warn", ...withCode(actor.waiting_for)),
    Now: isRunning && running(actor),
    Queue: isRunning && !isRun && plural(actor.queued, "call"),
    Class: actor.name && !isRun && actor.class_name,
    Functions: actor.kind === "function" && actor.class_name,
    [hasEnded ? "Ended" : "Age"]: hasEnded ? `${age(actor.dead_seconds)} ago` : age(actor.age_seconds),
    Exit: actor.exit_code !== null && `code ${actor.exit_code}`,
    [actor.worker ? "Holds" : "Needs"]:
      !hasEnded && plural(actor.n_cpu, "CPU") + (actor.n_gpu ? `, ${plural(actor.n_gpu, "GPU")}` : ""),
    CPU: isRunning && percent(actor.cpu),
    Memory: isRunning && bytes(actor.memory),
    Calls: !isRun && exact(actor.calls),
    Errors: !isRun && span(actor.errors ? "bad" : "", exact(actor.errors)),
    Latency: !isRun && actor.latency && duration(actor.latency),
    Restarts: actor.restarts && exact(actor.restarts),
    Process: actor.pid && `${actor.pid} on ${actor.worker}`,
    Stack: isRunning && code(`asyncluster stack ${actor.job_id.slice(0, 8)}`),
  };
}

/** Takes what /ui/methods gives. */
export function showMethods({ methods = [], exception = null, trouble = null }) {
  const rows = methods
    .toSorted((a, b) => b.seconds - a.seconds)
    .map(({ name, calls, errors, seconds }) => {
      const figures = [
        amount(calls),
        span(errors ? "bad" : "none", amount(errors)),
        duration(seconds),
        calls ? duration(seconds / calls) : "–",
      ];
      const cells = figures.map((figure) => element("td", { class: "numeric" }, figure));
      return element("tr", {}, element("td", { title: name }, code(name)), ...cells);
    });
  $("methods").hidden = !rows.length;
  fill($("methods").querySelector("tbody"), ...rows);
  $("no-methods").hidden = !trouble;
  fill($("no-methods"), trouble && `Its methods' figures cannot be read: ${trouble}`);
  $("exception").hidden = !exception;
  if (!exception) return fill($("exception").querySelector("pre"));
  const life = exception.life ? `, in life ${exception.life}` : "";
  fill($("exception").querySelector("small"), `${age(exception.age)} ago${life}`);
  const [box, text] = [$("exception").querySelector("pre"), asShown(exception.text)];
  if (box.textContent === text) return;
  fill(box, text);
  box.scrollTop = box.scrollHeight; // a traceback's last line says the most
}
