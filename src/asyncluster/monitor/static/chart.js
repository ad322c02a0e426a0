// One figure over the last minutes, with a line for each worker.

import { age, element, fill, span } from "./format.js";

const HEIGHT = 132;
const MARGIN = { left: 54, right: 6, top: 8, bottom: 20 };
const COLOURS = 8; // as in style.css
const MAX_LISTED = 8;
const MAX_SECONDS = 300;

const colours = new Map();

/** Return the class that gives a worker its colour, which stays the same for as long as the page is open. */
export function colourOf(workerId) {
  if (!colours.has(workerId)) colours.set(workerId, `series-${colours.size % COLOURS}`);
  return colours.get(workerId);
}

export const swatch = (workerId) => span(`swatch ${colourOf(workerId)}`);

/** `column` is the figure's place in a sample, after the time. The scale goes up to at least `least`. */
export class Chart {
  #pointer = null;

  constructor(figure, { column, format, least, binary = false }) {
    Object.assign(this, { figure, column, format, least, binary, history: [], now: 0 });
    this.svg = element("svg:svg", { height: HEIGHT, role: "img" });
    this.tip = element("div", { class: "tip", hidden: "" });
    figure.append(this.svg, this.tip);
    new ResizeObserver(() => this.#draw()).observe(figure);
    for (const type of ["pointermove", "pointerleave"]) {
      this.svg.addEventListener(type, (event) => {
        this.#pointer = type === "pointermove" ? event.clientX - this.svg.getBoundingClientRect().left : null;
        this.#draw();
      });
    }
  }

  show(history, now, headline) {
    const recent = history.map((each) => ({
      ...each,
      samples: each.samples.filter(([at]) => now - at <= MAX_SECONDS),
    }));
    Object.assign(this, { history: recent.filter(({ samples }) => samples.length), now });
    fill(this.figure.querySelector("b"), headline);
    this.svg.ariaLabel = `${this.figure.querySelector("h2").textContent}: ${headline}`;
    this.#draw();
  }

  #draw() {
    const { history, now, column, format } = this;
    const [left, right, floor] = [MARGIN.left, this.svg.clientWidth - MARGIN.right, HEIGHT - MARGIN.bottom];
    const known = now - Math.min(now, ...history.map(({ samples }) => samples[0][0]));
    const seconds = [60, 120, 180].find((each) => known <= each) ?? MAX_SECONDS;
    const peaks = history.map(({ samples }) => Math.max(...samples.map((sample) => sample[column])));
    const top = this.#roundUp(Math.max(this.least, ...peaks));
    const x = (time) => (right - ((now - time) / seconds) * (right - left)).toFixed(1);
    const y = (value) => (floor - (value / top) * (floor - MARGIN.top)).toFixed(1);
    const label = (text, x, y, anchor) => element("svg:text", { x, y, "text-anchor": anchor }, text);
    const rule = (x1, y1, x2, y2, kind = "") => element("svg:line", { x1, y1, x2, y2, class: kind });

    const parts = [0, top / 2, top].flatMap((value) => [
      rule(left, y(value), right, y(value)),
      label(value ? format(value) : "0", left - 8, +y(value) + 4, "end"),
    ]);
    parts.push(
      label(`${seconds / 60} min ago`, left, HEIGHT - 4, "start"),
      label("now", right, HEIGHT - 4, "end"),
    );
    for (const { worker_id, samples } of history) {
      const shown = samples.filter(([time]) => now - time <= seconds);
      if (!shown.length) continue;
      const line = "M" + shown.map((sample) => `${x(sample[0])},${y(sample[column])}`).join("L");
      const area = `${line}V${floor}H${x(shown[0][0])}Z`;
      if (history.length <= 4)
        parts.push(element("svg:path", { d: area, class: `area ${colourOf(worker_id)}` }));
      parts.push(element("svg:path", { d: line, class: `line ${colourOf(worker_id)}` }));
    }

    const pointer = this.#pointer;
    const ago = ((right - pointer) / (right - left)) * seconds;
    const readings = pointer >= left && pointer <= right ? this.#readingsAt(now - ago) : [];
    this.tip.hidden = !readings.length;
    if (readings.length) {
      parts.push(rule(pointer, MARGIN.top, pointer, floor, "crosshair"));
      const rows = readings.map(([id, value]) =>
        element("p", {}, swatch(id), id, element("b", {}, format(value))),
      );
      fill(this.tip, element("small", {}, `${age(ago)} ago`), ...rows);
      this.tip.style.left = `${pointer > right / 2 ? pointer - this.tip.offsetWidth - 10 : pointer + 10}px`;
    }
    this.svg.replaceChildren(...parts);
  }

  #readingsAt(time) {
    return this.history
      .map(({ worker_id, samples }) => [
        worker_id,
        samples.find(([at]) => Math.abs(at - time) < 0.7)?.[this.column],
      ])
      .filter(([, value]) => value !== undefined)
      .sort((a, b) => b[1] - a[1])
      .slice(0, MAX_LISTED);
  }

  #roundUp(value) {
    const unit = this.binary ? 1024 ** Math.floor(Math.log2(value) / 10) : 1;
    const decade = unit * 10 ** Math.floor(Math.log10(value / unit));
    const rounded = decade * [1, 2, 3, 4, 6, 8, 10].find((step) => step * decade >= value * 0.999);
    return this.binary && rounded >= 1000 * unit ? Math.max(1024 * unit, rounded) : rounded;
  }
}
