// The page of one client's actors. It comes with a list of them, and asks for a new one every second.

import { jobColumns } from "./columns.js";
import { Panel } from "./panel.js";
import { Poller, showConnection } from "./polling.js";
import { Table } from "./table.js";

const box = document.getElementById("actors");
let actors = [];

const table = new Table(box, {
  label: "Actors",
  columns: jobColumns,
  key: (actor) => actor.job_id,
  sortedBy: null,
  onOpen: (actor, options) => panel.choose(actor.job_id, options),
});
const panel = new Panel(table, showChosen);

function show(listed) {
  actors = listed;
  showConnection(null);
  table.show(actors, "This client has no actors that the master remembers.");
  showChosen();
}

function showChosen() {
  if (panel.jobId) panel.show(actors.find((actor) => actor.job_id === panel.jobId));
}

function showTrouble(trouble) {
  showConnection(trouble);
  panel.showUnknown(null);
}

show(JSON.parse(box.dataset.actors));
panel.followAddress();
if (!panel.jobId && actors.length) panel.choose(actors.at(-1).job_id, { isPassing: true });
new Poller(() => `ui/client-actors${location.search}`, show, showTrouble).now();
