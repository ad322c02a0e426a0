// The dashboard: asks for /cluster every second, and shows it.

import { Chart, colourOf, swatch } from "./chart.js";
import {
  STATES,
  actorColumns,
  clientColumns,
  conditionOf,
  gangColumns,
  stateOf,
  titleOf,
  withoutOutput,
  workerColumns,
} from "./columns.js";
import { age, amount, bytes, duration, element, exact, fill, percent, plural } from "./format.js";
import { LogView } from "./logview.js";
import { Table } from "./table.js";

const POLL_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = 8000;

const $ = (id) => document.getElementById(id);
const code = (text) => element("code", {}, text);
const sum = (records, field) => records.reduce((total, record) => total + record[field], 0);

let cluster = null;
let heardAt = null;
let onlyState = null;
let chosen = null; // the actor in the side panel, as it was last listed
let openLog = null;
let masterFilters = false; // it must, where it has more actors than it lists

const log = new LogView($("log"));
const charts = {
  rate: new Chart($("chart-rate"), { column: 3, format: amount, least: 10 }),
  cpu: new Chart($("chart-cpu"), { column: 1, format: percent, least: 1 }),
  memory: new Chart($("chart-memory"), { column: 2, format: bytes, least: 100 << 20, binary: true }),
};
const tables = {
  actors: new Table($("actors"), {
    label: "Actors",
    columns: actorColumns,
    key: (actor) => actor.job_id,
    sortedBy: 1,
    onOpen: choose,
  }),
  gangs: filteringTable("gangs", "Gangs and reservations", gangColumns, (gang) => gang.gang_id.slice(0, 8)),
  workers: filteringTable("workers", "Workers", workerColumns, (worker) => worker.worker_id),
  clients: filteringTable("clients", "Clients", clientColumns, (client) => client.client_id.slice(0, 8)),
};
const chips = [null, ...STATES].map((state) => {
  const chip = element("button", { "data-state": state ?? "all" });
  chip.addEventListener("click", () => ((onlyState = state === onlyState ? null : state), showActors()));
  return [state, $("states").appendChild(chip)];
});

/** Opening one of its rows shows that row's actors. */
function filteringTable(id, label, columns, key) {
  const onOpen = (record) => {
    $("filter").value = key(record);
    $("filter").scrollIntoView({ block: "nearest" });
    showActors();
  };
  return new Table($(id), { label, columns, key, onOpen });
}

// Asking

async function poll() {
  const search = masterFilters ? `${$("filter").value} ${onlyState ?? ""}`.trim().slice(-200) : "";
  const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
  let answer, body;
  try {
    answer = await fetch(`cluster${search && `?search=${encodeURIComponent(search)}`}`, { signal });
    body = await answer.json();
  } catch {
    return showTrouble(signal.aborted ? "The monitor does not answer." : "The monitor cannot be reached.");
  }
  if (!answer.ok) return showTrouble(`The monitor says: ${body.message}.`);
  [cluster, heardAt] = [body, new Date()];
  if (!search) masterFilters = cluster.unlisted_actors > 0;
  showTrouble(null);
  showSummary();
  showActors();
  showDetail();
}

async function pollForever() {
  const began = performance.now();
  try {
    if (!document.hidden || !cluster) await poll();
  } finally {
    setTimeout(pollForever, Math.max(200, POLL_MILLISECONDS - (performance.now() - began)));
  }
}

// Showing

function showTrouble(trouble) {
  const since = heardAt ? ` What you see is from ${heardAt.toLocaleTimeString()}.` : "";
  fill(
    $("lost"),
    trouble && element("b", {}, "Connection lost. "),
    trouble && `${trouble}${since} Trying again every second.`,
  );
  $("lost").hidden = !trouble;
  $("connection").dataset.state = trouble ? "failed" : "alive";
  fill($("connection"), trouble ? "disconnected" : "live");
  document.body.classList.toggle("stale", Boolean(trouble));
  const failed = cluster?.actor_counts.failed;
  document.title = `${trouble ? "disconnected · " : failed ? `${failed} failed · ` : ""}asyncluster`;
}

function showTile(name, figure, ...notes) {
  fill($(`tile-${name}`).querySelector("b"), figure);
  fill($(`tile-${name}`).querySelector("small"), notes.filter(Boolean).join(", "));
}

function showSummary() {
  const { workers, clients, actor_counts: counts, total_cpus: cpus, vacant_cpus: vacant } = cluster;
  const some = (count, what) => count && `${exact(count)} ${what}`;
  const inCondition = (name) => some(workers.filter((worker) => conditionOf(worker) === name).length, name);
  const unready = ["pending", "starting", "restarting"].map((state) => some(counts[state], state));
  const gpus = sum(workers, "total_gpus");
  const heldGpus = gpus && `${exact(gpus - sum(workers, "vacant_gpus"))} / ${plural(gpus, "GPU")} held`;
  showTile("actors", exact(counts.alive ?? 0), "alive", ...unready);
  showTile("cpus", `${exact(cpus - vacant)} / ${exact(cpus)}`, `${exact(vacant)} vacant`, heldGpus);
  showTile(
    "workers",
    exact(workers.length),
    inCondition("silent"),
    inCondition("draining"),
    plural(clients.length, "client"),
  );
  showTile("calls", amount(sum(workers, "calls")), `${amount(sum(workers, "errors"))} raised`);
  showTile("failed", exact(counts.failed ?? 0), `of ${exact(counts.dead)} ended`);
  $("tile-failed").classList.toggle("bad", counts.failed > 0);

  workers.forEach((worker) => colourOf(worker.worker_id));
  const history = cluster.history.toSorted((a, b) =>
    a.worker_id.localeCompare(b.worker_id, "en", { numeric: true }),
  );
  charts.rate.show(history, cluster.time, amount(sum(workers, "call_rate")));
  charts.cpu.show(history, cluster.time, `${sum(workers, "cpu").toFixed(1)} cores`);
  charts.memory.show(history, cluster.time, bytes(sum(workers, "memory")));
  const legend = history.map(({ worker_id: id }) => element("li", {}, swatch(id), id));
  if (history.length < workers.length)
    legend.push(element("li", {}, `(the busiest of ${exact(workers.length)})`));
  fill($("legend"), ...legend);

  $("waiting").hidden = !cluster.waiting.length;
  fill($("waiting").querySelector("ul"), ...cluster.waiting.map(describeWait));
  $("gangs").parentElement.hidden = !cluster.gangs.length;
  tables.gangs.show(cluster.gangs, "");
  tables.workers.show(workers, "No worker has joined. Start one with ", code("asyncluster worker"), ".");
  tables.clients.show(clients, "No client is connected.");
}

function describeWait({ classes, count, seconds, reason }) {
  const named = Object.entries(classes).map(([name, number]) => `${exact(number)} × ${name}`);
  const others = count - Object.values(classes).reduce((total, number) => total + number, 0);
  const who = element("b", {}, named.join(", ") + (others ? ` and ${exact(others)} more` : ""));
  const why = reason.split("`").map((part, index) => (index % 2 ? code(part) : part));
  return element(
    "li",
    {},
    who,
    element("span", { class: "faint" }, ` for ${age(seconds)}: `),
    element("span", {}, ...why),
  );
}

function showActors() {
  if (!cluster) return;
  const counts = cluster.actor_counts;
  const all = STATES.reduce((total, state) => total + (state === "failed" ? 0 : (counts[state] ?? 0)), 0);
  for (const [state, chip] of chips) {
    const count = state === "dead" ? counts.dead - (counts.failed ?? 0) : state ? (counts[state] ?? 0) : all;
    chip.hidden = Boolean(state) && !count && state !== onlyState;
    chip.ariaPressed = state === onlyState;
    fill(chip, `${state ?? "all"} `, element("b", {}, exact(count)));
  }
  const words = $("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (a) => {
    const text = [a.class_name, a.name, stateOf(a), a.worker, a.method, a.cause].join(" ").toLowerCase();
    return words.every(
      (word) => text.includes(word) || [a.job_id, a.client_id, a.gang_id].some((id) => id?.startsWith(word)),
    );
  };
  const shown = cluster.actors.filter(
    (a) => (!onlyState || stateOf(a) === onlyState) && (!words.length || matches(a)),
  );
  const advice = [
    "No actors yet. Those that a script makes after ",
    code("asyncluster.connect()"),
    " appear here.",
  ];
  tables.actors.show(shown, ...(all ? ["No actor fits the filter."] : advice));
  fill(
    $("unlisted"),
    cluster.unlisted_actors ? `${exact(cluster.unlisted_actors)} more are found by filtering` : "",
  );
}

function choose(actor) {
  chosen = actor;
  history.replaceState(null, "", location.pathname + (actor ? `#${actor.job_id}` : ""));
  showDetail();
}

function showDetail() {
  const jobId = location.hash.slice(1);
  const actor = (chosen = cluster?.actors.find((each) => each.job_id === jobId) ?? chosen);
  $("detail").hidden = !actor;
  tables.actors.choose(actor?.job_id ?? null);
  const logKey = actor && `${actor.job_id} ${actor.worker} ${actor.pid}`; // a restart begins another stream
  const noLog = actor?.restarts ? "It has not started again." : "It has not run, so it has no log.";
  if (logKey !== openLog) actor?.log_path ? log.open(actor.job_id) : log.close(noLog);
  openLog = logKey;
  if (!actor) return;

  fill($("detail-title"), titleOf(actor));
  fill($("detail-state"), stateOf(actor));
  $("detail-state").dataset.state = stateOf(actor);
  const isRunning = actor.pid && !actor.cause;
  const facts = {
    Job: code(actor.job_id),
    Class: actor.name && actor.class_name,
    Functions: actor.kind === "function" && actor.class_name,
    Process: actor.pid && `${actor.pid} on ${actor.worker}`,
    [actor.cause ? "Ended" : "Age"]: actor.cause ? `${age(actor.dead_seconds)} ago` : age(actor.age_seconds),
    [actor.worker ? "Holds" : "Needs"]:
      !actor.cause && plural(actor.n_cpu, "CPU") + (actor.n_gpu ? `, ${plural(actor.n_gpu, "GPU")}` : ""),
    Uses: isRunning && `${percent(actor.cpu)} CPU, ${bytes(actor.memory)}`,
    Calls: `${exact(actor.calls)}, of which ${exact(actor.errors)} raised`,
    Latency: actor.latency && duration(actor.latency),
    Restarts: actor.restarts && exact(actor.restarts),
    Stack: isRunning && code(`asyncluster stack ${actor.job_id.slice(0, 8)}`),
  };
  const known = Object.entries(facts).filter(([, value]) => value);
  fill(
    $("facts"),
    ...known.map(([name, value]) =>
      element(
        "div",
        { class: name === "Job" || name === "Stack" ? "wide" : "" },
        element("dt", {}, name),
        element("dd", {}, value),
      ),
    ),
  );
  const cause = actor.cause ?? actor.restart_cause;
  $("cause").hidden = !cause;
  $("cause").dataset.state = actor.cause ? stateOf(actor) : "restarting";
  const account = cause && actor.log_path ? withoutOutput(cause) : cause; // the log, if any, shows the rest
  fill($("cause"), cause && `${actor.cause ? "It" : "Before its last restart, it"} ${account}`);
}

// The keyboard

function closeDetail() {
  choose(null);
  tables.actors.grid.focus({ preventScroll: true });
}

$("close").addEventListener("click", closeDetail);
$("filter").addEventListener("input", showActors);
addEventListener("hashchange", () => ((chosen = null), showDetail()));
addEventListener("keydown", (event) => {
  const isTyping = event.target.type === "search";
  if (event.key === "/" && !isTyping) $("filter").select();
  else if (event.key === "Escape" && chosen && !(isTyping && event.target.value)) closeDetail();
  else if (["ArrowDown", "Enter"].includes(event.key) && event.target === $("filter"))
    tables.actors.grid.focus();
  else return;
  event.preventDefault();
});

// The token is in a cookie by now, and need not be in screenshots and the browser's history.
history.replaceState(null, "", location.pathname + location.hash);
pollForever();
