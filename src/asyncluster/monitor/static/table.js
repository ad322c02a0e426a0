// A sortable table that holds elements only for the rows in view, so that its length costs nothing.

import { element, fill } from "./format.js";

const ROW_HEIGHT = 34; // as in style.css
const SPARE_ROWS = 6;
const collator = new Intl.Collator("en", { numeric: true });

/**
 * A column has a `title`, a `sort` that gives a record's key, a `cell` that gives its content, and a `width`
 * in pixels. It may have a `hint`, be `numeric`, and be one that `grows` into the room that is left. Where
 * room is short, those with a `minor` are left out, the highest first; then the others shrink to their `least`.
 */
export class Table {
  #records = [];
  #cursor = null; // the key of the row that the keyboard is on
  #rows = new Map(); // by index
  #shown = []; // the columns that there is room for
  #isPressed = false; // nothing changes under a pressed pointer, or its click would be lost

  constructor(box, { label, columns, key, sortedBy = 0, onOpen }) {
    Object.assign(this, { box, columns, key, sortedBy, onOpen, direction: 1, chosen: null });
    this.headings = columns.map((column, index) => {
      const button = element("button", { title: column.hint ?? "" }, column.title);
      button.addEventListener("click", () => this.#sortBy(index));
      return element("th", { scope: "col", class: classOf(column) }, button);
    });
    [this.above, this.below] = [0, 1].map(() => element("tr", { "aria-hidden": "true", class: "spacer" }));
    this.body = element("tbody", {}, this.above, this.below);
    this.grid = element(
      "table",
      { role: "grid", tabindex: 0, "aria-label": label },
      element("thead", {}, element("tr")),
      this.body,
    );
    this.empty = element("p", { class: "empty" });
    box.className = "scroller";
    box.append(this.grid, this.empty);
    box.addEventListener("scroll", () => this.#draw(), { passive: true });
    new ResizeObserver(() => this.#fit()).observe(box);
    this.body.addEventListener("pointerdown", (event) => (this.#isPressed = event.button === 0));
    for (const type of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
      addEventListener(
        type,
        () => this.#isPressed && setTimeout(() => ((this.#isPressed = false), this.#sort())),
      );
    }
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
    if (!this.#isPressed) this.#sort();
  }

  choose(key) {
    this.chosen = key;
    this.#cursor = key ?? this.#cursor;
    this.#draw();
  }

  #fit() {
    const isTooWide = (columns) => columns.reduce((sum, { width }) => sum + width, 0) > this.box.clientWidth;
    let shown = this.columns;
    for (const column of shown.filter(({ minor }) => minor).sort((a, b) => b.minor - a.minor)) {
      if (isTooWide(shown)) shown = shown.filter((each) => each !== column);
    }
    const isTight = this.grid.classList.toggle("tight", isTooWide(shown));
    this.columns.forEach(({ width, least, grows }, index) => {
      this.headings[index].style.width = grows ? "" : `${(isTight && least) || width}px`;
    });
    if (shown.length !== this.#shown.length) {
      this.#shown = shown;
      this.grid.tHead.rows[0].replaceChildren(
        ...shown.map((each) => this.headings[this.columns.indexOf(each)]),
      );
      this.#rows.forEach((row) => row.replaceChildren(...this.#emptyCells()));
    }
    this.#draw(true);
  }

  #emptyCells() {
    return this.#shown.map((column) => element("td", { class: classOf(column) }));
  }

  #sortBy(index) {
    this.direction = index === this.sortedBy ? -this.direction : this.columns[index].numeric ? -1 : 1;
    this.sortedBy = index;
    this.box.scrollTop = 0;
    this.#sort();
  }

  #sort() {
    const sort = this.columns[this.sortedBy]?.sort ?? (() => 0);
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
        const attributes = { id: `${this.box.id}-${index}`, "aria-rowindex": index + 2 };
        this.#rows.set(index, element("tr", attributes, ...this.#emptyCells()));
        previous.after(this.#rows.get(index));
      }
      const row = this.#rows.get(index);
      if (isNew || isNews) this.#shown.forEach(({ cell }, n) => fill(row.cells[n], ...[cell(record)].flat()));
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
    this.#cursor = this.key(this.#records[index]);
    if (!step || this.chosen) this.onOpen(this.#records[index], { isPassing: event.repeat });
    this.#reveal(index);
  }

  #open(record) {
    this.#cursor = this.key(record);
    this.onOpen(record);
    if (this.chosen) this.#reveal(this.#records.indexOf(record));
    else this.#draw();
  }

  /** Scroll the table to the row, and then the page, where the panel may cover a part. */
  #reveal(index) {
    const [top, bottom] = [index * ROW_HEIGHT, (index + 2) * ROW_HEIGHT - this.box.clientHeight];
    this.box.scrollTop = Math.min(top, Math.max(bottom, this.box.scrollTop));
    this.#draw();
    this.#rows.get(index).scrollIntoView({ block: "nearest" });
  }
}

const classOf = (column) => (column.numeric ? "numeric" : "");
