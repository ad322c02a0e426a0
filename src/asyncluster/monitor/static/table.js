// A sortable table that holds elements only for the rows in view, so that its length costs nothing.

import { element, fill } from "./format.js";

const ROW_HEIGHT = 34; // as in style.css
const SPARE_ROWS = 6;
const collator = new Intl.Collator("en", { numeric: true });

/**
 * A column has a `title`, a `sort` that gives a record's key, and a `cell` that gives its content. It may
 * have a `width` in pixels, a `hint`, and be `numeric` or `minor` (left out where room is short).
 */
export class Table {
  #records = [];
  #cursor = null; // the key of the row that the keyboard is on
  #rows = new Map(); // by index

  constructor(box, { label, columns, key, sortedBy = 0, onOpen }) {
    Object.assign(this, { box, columns, key, sortedBy, onOpen, direction: 1, chosen: null });
    this.headings = columns.map((column, index) => {
      const button = element("button", { title: column.hint ?? "" }, column.title);
      button.addEventListener("click", () => this.#sortBy(index));
      const heading = element("th", { scope: "col", class: classOf(column) }, button);
      if (column.width) heading.style.width = `${column.width}px`;
      return heading;
    });
    [this.above, this.below] = [0, 1].map(() => element("tr", { "aria-hidden": "true", class: "spacer" }));
    this.body = element("tbody", {}, this.above, this.below);
    this.grid = element(
      "table",
      { role: "grid", tabindex: 0, "aria-label": label },
      element("thead", {}, element("tr", {}, ...this.headings)),
      this.body,
    );
    this.empty = element("p", { class: "empty" });
    box.className = "scroller";
    box.append(this.grid, this.empty);
    box.addEventListener("scroll", () => this.#draw(), { passive: true });
    new ResizeObserver(() => this.#draw()).observe(box);
    this.grid.addEventListener("keydown", (event) => event.target === this.grid && this.#press(event));
    this.body.addEventListener("click", (event) => {
      const record = this.#records[event.target.closest("tr")?.ariaRowIndex - 2];
      if (record && !event.target.closest("a") && getSelection().isCollapsed) this.#open(record);
    });
  }

  /** Records with equal keys keep the order in which they are given. */
  show(records, ...whenEmpty) {
    this.given = records;
    this.empty.hidden = records.length > 0;
    fill(this.empty, ...whenEmpty);
    this.#sort();
  }

  choose(key) {
    this.chosen = key;
    this.#draw();
  }

  #sortBy(index) {
    this.direction = index === this.sortedBy ? -this.direction : this.columns[index].numeric ? -1 : 1;
    this.sortedBy = index;
    this.box.scrollTop = 0;
    this.#sort();
  }

  #sort() {
    const { sort } = this.columns[this.sortedBy];
    const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
    this.#records = (this.given ?? [])
      .map((record) => [sort(record), record])
      .sort((a, b) => this.direction * compare(a[0], b[0]))
      .map(([, record]) => record);
    this.headings.forEach((heading, index) => {
      heading.ariaSort = index !== this.sortedBy ? null : this.direction > 0 ? "ascending" : "descending";
    });
    this.grid.ariaRowCount = this.#records.length + 1;
    this.#draw(true);
  }

  #draw(isNews = false) {
    const count = this.#records.length;
    const span = Math.ceil(Math.max(this.box.clientHeight, 500) / ROW_HEIGHT) + 2 * SPARE_ROWS;
    const first = Math.max(
      0,
      Math.min(Math.floor(this.box.scrollTop / ROW_HEIGHT) - SPARE_ROWS, count - span),
    );
    const last = Math.min(count, first + span);
    this.above.style.height = `${first * ROW_HEIGHT}px`;
    this.below.style.height = `${(count - last) * ROW_HEIGHT}px`;
    for (const [index, row] of this.#rows) {
      if (index < first || index >= last) (this.#rows.delete(index), row.remove());
    }
    this.grid.removeAttribute("aria-activedescendant");
    for (let index = first, previous = this.above; index < last; previous = this.#rows.get(index++)) {
      const [record, isNew] = [this.#records[index], !this.#rows.has(index)];
      if (isNew) {
        const cells = this.columns.map((column) => element("td", { class: classOf(column) }));
        const attributes = { id: `${this.box.id}-${index}`, "aria-rowindex": index + 2 };
        this.#rows.set(index, element("tr", attributes, ...cells));
        previous.after(this.#rows.get(index));
      }
      const row = this.#rows.get(index);
      if (isNew || isNews)
        this.columns.forEach(({ cell }, n) => fill(row.cells[n], ...[cell(record)].flat()));
      row.ariaSelected = this.key(record) === this.chosen;
      if (row.classList.toggle("cursor", this.key(record) === this.#cursor)) {
        this.grid.setAttribute("aria-activedescendant", row.id);
      }
    }
  }

  #press(event) {
    const count = this.#records.length;
    const at = this.#records.findIndex((record) => this.key(record) === this.#cursor);
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: count, Home: -count }[
      event.key
    ];
    if (!count || !(step || event.key === "Enter")) return;
    event.preventDefault();
    const index = Math.max(0, Math.min(count - 1, at + (step ?? 0)));
    const [top, bottom] = [index * ROW_HEIGHT, (index + 2) * ROW_HEIGHT - this.box.clientHeight];
    this.box.scrollTop = Math.min(top, Math.max(bottom, this.box.scrollTop));
    this.#cursor = this.key(this.#records[index]);
    this.#draw();
    if (!step || this.chosen) this.#open(this.#records[index]);
  }

  #open(record) {
    this.#cursor = this.key(record);
    this.onOpen(record);
    this.#draw();
  }
}

const classOf = (column) => ["numeric", "minor"].filter((name) => column[name]).join(" ");
