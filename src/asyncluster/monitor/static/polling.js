// Asking the monitor again and again, and saying when it does not answer.

import { element, fill } from "./format.js";

const POLL_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = 12_000; // longer than the monitor waits for a master or a worker

/** Fetches `url()` every second, unless that is null. `show` gets the JSON, and `fail` a sentence. */
export class Poller {
  #stop = null;
  #timer = null;

  constructor(url, show, fail) {
    Object.assign(this, { url, show, fail });
    document.addEventListener("visibilitychange", () => document.hidden || this.now());
  }

  /** An answer that is on its way is dropped. */
  async now() {
    this.#stop?.abort();
    clearTimeout(this.#timer);
    const [url, began, stop] = [this.url(), performance.now(), (this.#stop = new AbortController())];
    if (!url) return;
    const { body, trouble } = await ask(url, stop.signal);
    if (stop.signal.aborted) return;
    const took = performance.now() - began;
    const rest = trouble ? POLL_MILLISECONDS : Math.max(took, POLL_MILLISECONDS - took);
    this.#timer = setTimeout(() => document.hidden || this.now(), rest);
    trouble ? this.fail(trouble) : this.show(body);
  }
}

async function ask(url, stop) {
  const timeout = AbortSignal.timeout(PATIENCE_MILLISECONDS);
  try {
    const answer = await fetch(url, { signal: AbortSignal.any([stop, timeout]) });
    const body = await answer.json();
    return answer.ok ? { body } : { trouble: `The monitor says: ${body.message}.` };
  } catch {
    return { trouble: timeout.aborted ? "The monitor does not answer." : "The monitor cannot be reached." };
  }
}

let heardAt = null;

/** Mark the page as live, or with a `trouble` as out of date. */
export function showConnection(trouble) {
  const [banner, badge] = ["lost", "connection"].map((id) => document.getElementById(id));
  if (!trouble) heardAt = new Date();
  const since = heardAt ? ` What you see is from ${heardAt.toLocaleTimeString()}.` : "";
  fill(
    banner,
    trouble && element("b", {}, "Connection lost. "),
    trouble && `${trouble}${since} Trying again every second.`,
  );
  banner.hidden = !trouble;
  badge.dataset.state = trouble ? "failed" : "alive";
  fill(badge, trouble ? "disconnected" : "live");
  document.body.classList.toggle("stale", Boolean(trouble));
}
