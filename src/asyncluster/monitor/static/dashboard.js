// The dashboard: asks for /cluster every second, and shows it.

import { Chart, colourOf, swatch } from "./chart.js";
import {
  STATES,
  actorColumns,
  clientColumns,
  conditionOf,
  gangColumns,
  runColumns,
  workerColumns,
} from "./columns.js";
import { showFacts, showMethods } from "./facts.js";
import { age, amount, bytes, code, element, exact, fill, percent, plural, withCode } from "./format.js";
import { Panel } from "./panel.js";
import { Poller, showConnection } from "./polling.js";
import { Table } from "./table.js";

const TYPING_MILLISECONDS = 120;

const $ = (id) => document.getElementById(id);
const sum = (records, field) => records.reduce((total, record) => total + record[field], 0);

let cluster = null;
let onlyState = null;
let typing = null;

const charts = {
  rate: new Chart($("chart-rate"), { column: 3, format: amount, least: 10 }),
  cpu: new Chart($("chart-cpu"), { column: 1, format: percent, least: 1 }),
  memory: new Chart($("chart-memory"), { column: 2, format: bytes, least: 100 << 20, binary: true }),
};
const tables = {
  actors: choosingTable("actors", "Actors", actorColumns),
  runs: choosingTable("runs", "Submitted runs", runColumns),
  gangs: filteringTable("gangs", "Gangs and reservations", gangColumns, (gang) => gang.gang_id.slice(0, 8)),
  workers: filteringTable("workers", "Workers", workerColumns, (worker) => worker.worker_id),
  clients: filteringTable("clients", "Clients", clientColumns, (client) => client.client_id.slice(0, 8)),
};
const chips = [null, ...STATES].map((state) => {
  const chip = element("button", { "data-state": state ?? "all" });
  chip.addEventListener(
    "click",
    () => ((onlyState = state === onlyState ? null : state), pollers.cluster.now()),
  );
  return [state, $("states").appendChild(chip)];
});
const panel = new Panel(tables.actors, showChoice);

/** Opening one of its rows shows that actor in the panel. */
function choosingTable(id, label, columns) {
  const onOpen = (actor, options) => panel.choose(actor.job_id, options);
  return new Table($(id), { label, columns, key: (actor) => actor.job_id, sortedBy: 1, onOpen });
}

/** Opening one of its rows shows that row's actors. */
function filteringTable(id, label, columns, key) {
  const onOpen = (record) => {
    $("filter").value = key(record);
    $("filter").scrollIntoView({ block: "nearest" });
    pollers.cluster.now();
  };
  return new Table($(id), { label, columns, key, onOpen });
}

// Asking. The master does the filtering, since it may have more actors than it lists.

const filters = () => new URLSearchParams({ search: $("filter").value.trim(), state: onlyState ?? "" });
const ofChosen = (route) => () => panel.jobId && `ui/${route}?job_id=${panel.jobId}`;
const pollers = {
  cluster: new Poller(() => `cluster?${filters()}`, showCluster, showTrouble),
  actor: new Poller(ofChosen("actor"), showChosen, () => (panel.showUnknown(null), showFacts(null))),
  methods: new Poller(ofChosen("methods"), showMethods, () => showMethods({})),
};

// Showing

function showCluster(answer) {
  cluster = answer;
  showTrouble(null);
  showSummary();
  showActors();
}

function showTrouble(trouble) {
  showConnection(trouble);
  const failed = cluster?.totals.failed_actors;
  document.title = `${trouble ? "disconnected · " : failed ? `${failed} failed · ` : ""}asyncluster`;
}

function showChoice() {
  const listed = cluster?.actors.find((actor) => actor.job_id === panel.jobId);
  listed && !document.body.matches(".stale") ? showChosen(listed) : showFacts(null);
  showMethods({});
  tables.runs.choose(panel.jobId);
  pollers.actor.now();
  pollers.methods.now();
}

function showChosen(actor) {
  panel.show(actor);
  showFacts(actor);
}

function showTile(name, figure, ...notes) {
  fill($(`tile-${name}`).querySelector("b"), figure);
  fill($(`tile-${name}`).querySelector("small"), notes.filter(Boolean).join(", "));
}

function showSummary() {
  const { workers, clients, totals, actor_counts: counts, total_cpus: cpus, vacant_cpus: vacant } = cluster;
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
  showTile("calls", amount(totals.calls), plural(totals.errors, "error"));
  showTile("failed", exact(totals.failed_actors), `of ${exact(totals.ended_actors)} ended`);
  $("tile-failed").classList.toggle("bad", totals.failed_actors > 0);

  workers.forEach((worker) => colourOf(worker.worker_id));
  const history = cluster.history.toSorted((a, b) =>
    a.worker_id.localeCompare(b.worker_id, "en", { numeric: true }),
  );
  charts.rate.show(history, cluster.time, amount(sum(workers, "call_rate")));
  charts.cpu.show(history, cluster.time, `${sum(workers, "cpu").toFixed(1)} cores`);
  charts.memory.show(history, cluster.time, bytes(sum(workers, "memory")));
  const legend = history.map(({ worker_id: id, has_left }) =>
    element("li", {}, swatch(id), has_left ? `${id} (left)` : id),
  );
  if (history.filter((each) => !each.has_left).length < workers.length)
    legend.push(element("li", {}, `(the busiest of ${exact(workers.length)})`));
  fill($("legend"), ...legend);

  $("waiting").hidden = !cluster.waiting.length;
  fill($("waiting").querySelector("ul"), ...cluster.waiting.map(describeWait));
  $("runs").parentElement.hidden = !cluster.runs.length;
  tables.runs.show(cluster.runs, "");
  $("gangs").parentElement.hidden = !cluster.gangs.length;
  tables.gangs.show(cluster.gangs, "");
  tables.workers.show(workers, "No worker has joined. Start one with ", code("asyncluster worker"), ".");
  tables.clients.show(clients, "No client is connected.");
}

function describeWait({ classes, count, seconds, reason }) {
  const named = Object.entries(classes).map(([name, number]) => `${exact(number)} × ${name}`);
  const others = count - Object.values(classes).reduce((total, number) => total + number, 0);
  const who = element("b", {}, named.join(", ") + (others ? ` and ${exact(others)} more` : ""));
  return element(
    "li",
    {},
    who,
    element("span", { class: "faint" }, ` for ${age(seconds)}: `),
    element("span", {}, ...withCode(reason)),
  );
}

function showActors() {
  const counts = cluster.actor_counts;
  const all = STATES.reduce((total, state) => total + (state === "failed" ? 0 : (counts[state] ?? 0)), 0);
  for (const [state, chip] of chips) {
    const count = state === "dead" ? counts.dead - (counts.failed ?? 0) : state ? (counts[state] ?? 0) : all;
    chip.hidden = Boolean(state) && !count && state !== onlyState;
    chip.ariaPressed = state === onlyState;
    fill(chip, `${state ?? "all"} `, element("b", {}, exact(count)));
  }
  const advice = [
    "No actors yet. Those that a script makes after ",
    code("asyncluster.connect()"),
    " appear here.",
  ];
  tables.actors.show(cluster.actors, ...(all ? ["No actor fits the filter."] : advice));
  fill(
    $("unlisted"),
    cluster.unlisted_actors ? `${exact(cluster.unlisted_actors)} more are found by filtering` : "",
  );
}

// The keyboard

$("filter").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => pollers.cluster.now(), TYPING_MILLISECONDS);
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target.type !== "search") $("filter").select();
  else if (["ArrowDown", "Enter"].includes(event.key) && event.target === $("filter"))
    tables.actors.grid.focus();
  else return;
  event.preventDefault();
});

// The token is in a cookie by now, and need not be in screenshots and the browser's history.
history.replaceState(null, "", location.pathname + location.hash);
panel.followAddress();
pollers.cluster.now();
