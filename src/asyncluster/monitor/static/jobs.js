// The page of one client's actors. The monitor has filled in its table.

import { fill } from "./format.js";
import { LogView } from "./logview.js";

const log = new LogView(document.getElementById("log"));
const rows = [...document.querySelectorAll("tr[data-job]")];

function open(chosen) {
  for (const row of rows) row.ariaSelected = row === chosen;
  document.getElementById("detail").hidden = false;
  fill(document.getElementById("detail-title"), chosen.cells[0].textContent);
  log.open(chosen.dataset.job);
}

for (const row of rows) row.addEventListener("click", (event) => event.target.closest("a") || open(row));
if (rows.length) open(rows.at(-1));
