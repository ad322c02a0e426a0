// The viewer of one actor's log: followed live, and searchable. logreader.js does the reading.

import { element, exact, fill, patternFor, plural } from "./format.js";
import { asShown } from "./terminal.js";

const BLOCK_LINES = 100; // the browser lays out only the blocks that are in view
const MAX_MARKS = 50; // in one line
const TYPING_MILLISECONDS = 150;
const STATES = {
  live: "Live",
  waiting: "Not running just now",
  unreachable: "Its worker is out of reach",
  ended: "The log has ended",
};

export class LogView {
  #reader = new Worker(new URL("logreader.js", import.meta.url), { type: "module" });
  #jobId = null;
  #blocks = new Map(); // by number; each has its `box`, and the `content` that it was drawn from
  #typing = null;
  #resizes = new ResizeObserver(() => this.#keepUp());

  constructor(box) {
    this.search = element("input", { type: "search", placeholder: "Search", "aria-label": "Search the log" });
    this.follow = element("input", { type: "checkbox", checked: "" });
    this.download = element("a", { class: "button" }, "Download");
    this.lines = element("div", {
      class: "lines",
      tabindex: 0,
      role: "log",
      "aria-live": "off",
      "aria-label": "Log",
    });
    this.status = element("small", { role: "status" });
    const tools = element(
      "header",
      {},
      this.search,
      element("label", {}, this.follow, "Follow"),
      this.download,
    );
    box.className = "logview";
    box.append(tools, this.status, this.lines);
    this.#reader.addEventListener("message", ({ data }) => this.#show(data));
    this.search.addEventListener("input", () => {
      clearTimeout(this.#typing);
      this.#typing = setTimeout(() => this.#ask(), TYPING_MILLISECONDS);
    });
    this.follow.addEventListener("change", () => this.#keepUp());
    document.addEventListener("visibilitychange", () => this.#ask());
    this.#resizes.observe(this.lines);
    let previous = 0;
    this.lines.addEventListener("scroll", () => {
      const { scrollTop, scrollHeight, clientHeight } = this.lines;
      if (scrollTop < previous && scrollHeight - scrollTop - clientHeight > 24) this.follow.checked = false;
      previous = scrollTop;
    });
  }

  /** Show this actor's log, or with null none. */
  open(jobId) {
    if (jobId === this.#jobId) return;
    this.#jobId = jobId;
    this.download.href = `ui/download-log?job_id=${encodeURIComponent(jobId)}`;
    this.follow.checked = true;
    this.#draw([], 0, "");
    this.#ask();
  }

  /** A browser has six connections to a server for all its tabs, so a hidden one gives its own back.
   *  One that was scrolled back keeps it, since reading again could lose the place. */
  #ask() {
    const isResting = document.hidden && this.follow.checked;
    fill(this.status, this.search.value ? "Searching…" : "Loading…");
    this.#reader.postMessage({ jobId: isResting ? null : this.#jobId, search: this.search.value });
  }

  #show({ jobId, search, state, trouble, isPartial, lines, first }) {
    if (jobId !== this.#jobId || search !== this.search.value) return;
    if (lines) this.#draw(lines, first, search);
    const extent = lines && describeExtent(lines, first, isPartial, search);
    fill(this.status, trouble ? `The log cannot be read: ${trouble}` : `${STATES[state]} · ${extent}`);
    this.status.className = trouble || first || isPartial ? "warn" : "";
  }

  #draw(lines, first, search) {
    const [pattern, blocks] = [patternFor(search), new Map()];
    for (let start = 0, end; start < lines.length; start = end) {
      const number = Math.floor((first + start) / BLOCK_LINES);
      end = (number + 1) * BLOCK_LINES - first;
      const part = lines.slice(start, end);
      const block = this.#blocks.get(number) ?? { box: element("section") };
      const content = JSON.stringify([search, part]);
      if (content !== block.content) fill(block.box, ...part.map((line) => drawLine(line, pattern)));
      blocks.set(number, { box: block.box, content });
    }
    for (const [number, { box }] of this.#blocks) {
      if (!blocks.has(number)) (box.remove(), this.#resizes.unobserve(box));
    }
    [...blocks.values()].forEach(({ box }, index) => {
      if (!box.parentNode)
        (this.lines.insertBefore(box, this.lines.children[index]), this.#resizes.observe(box));
    });
    this.#blocks = blocks;
    this.#keepUp();
  }

  #keepUp() {
    if (this.follow.checked) this.lines.scrollTop = this.lines.scrollHeight;
  }
}

function drawLine({ text, kind }, pattern) {
  const shown = kind ? asShown(text) : text;
  const parts = pattern ? shown.split(pattern, 2 * MAX_MARKS) : [shown];
  const marked = parts.map((part, index) => (index % 2 ? element("mark", {}, part) : part));
  return element("div", kind ? { class: `note ${kind}` } : {}, ...marked, shown.slice(parts.join("").length));
}

function describeExtent(lines, first, isPartial, search) {
  if (search) {
    const last = first ? `the last ${exact(lines.length)} of ` : "";
    return `${last}${plural(first + lines.length, "matching line")} in all that is kept`;
  }
  const count = lines.filter(({ kind }) => !kind).length;
  if (first || isPartial)
    return `only a part is shown, ${plural(count, "line")}; search and Download cover all`;
  return count ? plural(count, "line") : "no output";
}
