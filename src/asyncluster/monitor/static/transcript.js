// What the viewer keeps of a log that passes through: its last lines, and the last that match a search.

import { exact, patternFor } from "./format.js";
import { Terminal } from "./terminal.js";

const MAX_LINES = 5000;
const MAX_CHARACTERS = 1_000_000;
const MAX_LINE_LENGTH = 2000;

/** A line is its `text`, and a note's `kind`. */
export class Transcript {
  isPartial = false; // some of what is kept has not passed through
  #terminal = new Terminal();
  #lines = new LastLines();
  #matches = new LastLines();
  #pattern = null;
  #hasLongLines = false;

  constructor(search) {
    this.#pattern = patternFor(search);
  }

  write(output) {
    for (const text of this.#terminal.write(output)) this.#add(text);
  }

  note({ text, kind }) {
    for (const row of this.#terminal.screen) this.#add(row);
    this.#terminal = new Terminal();
    this.#add(text, kind);
    this.isPartial ||= kind === "skip";
  }

  /** Return false, and change nothing, if the log has to be read again for this. */
  search(words) {
    if (words && (this.isPartial || this.#hasLongLines || this.#lines.with([]).first)) return false;
    [this.#pattern, this.#matches] = [patternFor(words), new LastLines()];
    for (const { text, kind } of this.#lines.with([]).lines) this.#match(text, kind);
    return true;
  }

  /** The `lines` to show, and the number of the `first`, from 0. */
  view() {
    const [screen, pattern] = [this.#terminal.screen, this.#pattern];
    if (!pattern) return this.#lines.with(screen.map((text) => shortened(text)));
    const found = screen.filter((text) => pattern.test(text));
    return this.#matches.with(found.map((text) => shortened(text, undefined, text.search(pattern))));
  }

  #add(text, kind) {
    this.#hasLongLines ||= text.length > MAX_LINE_LENGTH;
    this.#lines.add(shortened(text, kind));
    this.#match(text, kind);
  }

  #match(text, kind) {
    const at = this.#pattern ? text.search(this.#pattern) : -1;
    if (at >= 0) this.#matches.add(shortened(text, kind, at));
  }
}

class LastLines {
  #lines = [];
  #first = 0;

  add(line) {
    if (this.#lines.push(line) < 2 * MAX_LINES) return;
    ({ lines: this.#lines, first: this.#first } = this.with([]));
  }

  /** Return as many as may be shown, if `more` follow them. */
  with(more) {
    const all = this.#lines.concat(more);
    let [start, size] = [all.length, 0];
    while (start > 0 && all.length - start < MAX_LINES && size < MAX_CHARACTERS)
      size += all[--start].text.length;
    return { lines: all.slice(start), first: this.#first + start };
  }
}

/** Of a long line, keep the part around `at`. */
function shortened(text, kind, at = 0) {
  if (text.length <= MAX_LINE_LENGTH) return { text, kind };
  const start = Math.max(0, at - MAX_LINE_LENGTH / 2);
  const omitted = (count) => (count > 0 ? `[… ${exact(count)} characters …]` : "");
  const part = text.slice(start, start + MAX_LINE_LENGTH);
  // A slice would keep the whole line in memory.
  return { text: structuredClone(omitted(start) + part + omitted(text.length - start - part.length)), kind };
}
