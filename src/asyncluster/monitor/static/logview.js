// The end of one actor's log, as a terminal would show it: followed live, and searchable.

import { bytes, element, exact, fill, plural } from "./format.js";

const MAX_LINES = 5000;
const MAX_LINE_LENGTH = 4000;
const MAX_MARKS = 50; // in one line
const RETRY_MILLISECONDS = 3000;
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|[\0-\x08\x0b-\x1f]/g;

export class LogView {
  #source = null;
  #retry = null;
  #unfinished = ""; // the last line, which has no newline yet
  #pattern = null;
  #note = "";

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
    box.append(tools, this.lines, this.status);
    this.search.addEventListener("input", () => {
      const literal = this.search.value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
      this.#pattern = literal ? new RegExp(`(${literal})`, "i") : null;
      for (const line of this.lines.children) this.#write(line, line.textContent);
      this.#settle();
    });
    this.follow.addEventListener("change", () => this.#settle());
    let previous = 0;
    this.lines.addEventListener("scroll", () => {
      const { scrollTop, scrollHeight, clientHeight } = this.lines;
      if (scrollTop < previous && scrollHeight - scrollTop - clientHeight > 24) this.follow.checked = false;
      previous = scrollTop;
    });
  }

  open(jobId) {
    this.close("Loading…");
    const query = `?job_id=${encodeURIComponent(jobId)}`;
    this.download.href = `ui/download-log${query}`;
    this.download.hidden = false;
    const source = (this.#source = new EventSource(`ui/stream-log${query}&lines=${MAX_LINES}`));
    source.addEventListener("open", () => this.#say("Live"));
    source.addEventListener("message", (event) => this.#append(JSON.parse(event.data)));
    source.addEventListener("gap", (event) => {
      this.#append(`${this.#unfinished ? "\n" : ""}[${bytes(+event.data)} not shown]\n`);
    });
    source.addEventListener("end", () => (source.close(), this.#say("The log has ended")));
    source.addEventListener("error", () => {
      if (source.readyState === EventSource.CLOSED) this.#recover(source, jobId);
      else this.#say("The connection was lost; trying again…");
    });
  }

  /** An EventSource that is refused neither tells why nor tries again. The lines stay meanwhile. */
  async #recover(source, jobId) {
    const answer = await fetch(source.url).catch(() => null);
    if (answer?.ok) answer.body.cancel();
    const reason = answer?.ok === false && (await answer.json().catch(() => null))?.message;
    if (source !== this.#source) return;
    this.#say(`The log cannot be read${reason ? `: ${reason}` : ""}`);
    const again = () => (answer?.ok ? this.open(jobId) : this.#recover(source, jobId));
    this.#retry = setTimeout(again, RETRY_MILLISECONDS);
  }

  close(note = "") {
    this.#source?.close();
    clearTimeout(this.#retry);
    [this.#source, this.#unfinished] = [null, ""];
    this.download.hidden = true;
    this.follow.checked = true;
    this.lines.replaceChildren();
    this.#say(note);
  }

  #append(text) {
    const texts = (this.#unfinished + text).split("\n").slice(-MAX_LINES - 1);
    if (this.#unfinished) this.lines.lastChild.remove();
    this.#unfinished = texts.pop().slice(-2 * MAX_LINE_LENGTH);
    if (this.#unfinished) texts.push(this.#unfinished);
    this.lines.append(...texts.map((each) => this.#write(element("div"), asShown(each))));
    for (let extra = this.lines.childElementCount - MAX_LINES; extra > 0; extra--)
      this.lines.firstChild.remove();
    this.#settle();
  }

  #write(line, text) {
    const parts = this.#pattern ? text.split(this.#pattern, 2 * MAX_MARKS) : [text];
    line.hidden = this.#pattern !== null && parts.length === 1;
    line.replaceChildren(
      ...parts.map((part, index) => (index % 2 ? element("mark", {}, part) : part)),
      text.slice(parts.join("").length),
    );
    return line;
  }

  #say(note) {
    this.#note = note;
    this.#settle();
  }

  #settle() {
    const count = this.lines.childElementCount;
    let extent = count < MAX_LINES ? plural(count, "line") : `the last ${plural(count, "line")}`;
    if (this.#pattern)
      extent = `${exact(this.lines.querySelectorAll("div:not([hidden])").length)} of ${extent}`;
    fill(this.status, this.#source ? `${this.#note} · ${count ? extent : "no output"}` : this.#note);
    if (this.follow.checked) this.lines.scrollTop = this.lines.scrollHeight;
  }
}

/** A carriage return starts the line again, as a progress bar means it to. */
function asShown(line) {
  const text = (line.split("\r").findLast(Boolean) ?? "").replace(ESCAPES, "");
  return text.length > MAX_LINE_LENGTH ? `…${text.slice(-MAX_LINE_LENGTH)}` : text;
}
