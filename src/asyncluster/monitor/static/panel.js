// The side panel that both pages have. The address names its actor, so that Back and links work.

import { lastWords, stateOf, titleOf } from "./columns.js";
import { fill } from "./format.js";
import { LogView } from "./logview.js";
import { asShown } from "./terminal.js";

const $ = (id) => document.getElementById(id);

/** `onChange` is called when `jobId` has changed. Closing gives the keyboard to `table`. */
export class Panel {
  jobId = null;
  #log = new LogView($("log"));

  constructor(table, onChange) {
    Object.assign(this, { table, onChange });
    $("close").addEventListener("click", () => this.#close());
    addEventListener("hashchange", () => this.followAddress());
    addEventListener("keydown", ({ key, target }) => {
      if (key === "Escape" && this.jobId && !(target.type === "search" && target.value)) this.#close();
    });
  }

  /** With `isPassing`, Back leaves out the actor that was open. */
  choose(jobId, { isPassing = false } = {}) {
    if (jobId === this.jobId) return;
    const address = location.pathname + location.search + (jobId ? `#${jobId}` : "");
    history[isPassing ? "replaceState" : "pushState"](null, "", address);
    this.followAddress();
  }

  followAddress() {
    const jobId = /^#([0-9a-f]{32})$/.exec(location.hash)?.[1] ?? null;
    if (jobId === this.jobId) return;
    this.jobId = jobId;
    $("detail").hidden = !jobId;
    this.table.choose(jobId);
    this.#log.open(jobId);
    fill($("detail-title"), jobId?.slice(0, 8));
    this.#showState("loading", null);
    this.onChange();
  }

  /** Without an `actor`, say that the master does not know it. */
  show(actor) {
    if (!actor) {
      const why = "it has ended long ago, or under an earlier master, or its worker has yet to report it";
      return this.showUnknown(`The master does not know this actor: ${why}.`);
    }
    fill($("detail-title"), titleOf(actor));
    const hasEnded = actor.state === "dead";
    const cause = actor.short_cause && [actor.short_cause, lastWords(actor)].filter(Boolean).join("\n");
    const account = cause && `${hasEnded ? "It" : "Before its last restart, it"} ${asShown(cause)}`;
    this.#showState(stateOf(actor), account, hasEnded ? stateOf(actor) : "restarting");
  }

  showUnknown(why) {
    this.#showState("unknown", why);
  }

  #showState(state, account, tone = state) {
    fill($("detail-state"), state);
    $("detail-state").dataset.state = state;
    fill($("cause"), account);
    $("cause").hidden = !account;
    $("cause").dataset.state = tone;
  }

  #close() {
    this.choose(null);
    this.table.grid.focus({ preventScroll: true });
  }
}
