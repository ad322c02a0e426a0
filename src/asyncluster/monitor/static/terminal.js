// Output as a terminal would leave it. The cursor's movements and erasures count; other escape codes vanish.

const HEIGHT = 200; // rows that the cursor can still go back to
const WIDTH = 1_000_000; // a line goes on in the next row past this
const MAX_OVERWRITTEN = 10_000; // a terminal would have wrapped a longer row, and each update would copy it
const MAX_MOVE = 1000;
const MAX_ESCAPE_LENGTH = 4096;
const TOKENS =
  /([^\0-\x08\n-\x1f\x7f-\x9f]+)|\x1b\[([0-?]*)[ -/]*([@-~])|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|[^]/g;
const UNFINISHED_ESCAPE = /\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b\n]*\x1b?|[ -/]*)$/;

export class Terminal {
  #rows = [""];
  #row = 0;
  #column = 0;
  #unfinished = "";

  /** Take in more output, and return the rows that can no longer change. */
  write(output) {
    const text = this.#unfinished + output;
    this.#unfinished = UNFINISHED_ESCAPE.exec(text.slice(-MAX_ESCAPE_LENGTH))?.[0] ?? "";
    const whole = text.slice(0, text.length - this.#unfinished.length);
    for (const [token, printed, parameters, command] of whole.matchAll(TOKENS)) {
      if (printed) this.#print(printed);
      else if (command) this.#obey(command, Math.min(parseInt(parameters) || 0, MAX_MOVE));
      else if (token === "\n") this.#moveTo(this.#row + 1, 0);
      else if (token === "\r") this.#column = 0;
      else if (token === "\b") this.#moveTo(this.#row, this.#column - 1);
    }
    const settled = this.#rows.splice(0, Math.max(0, Math.min(this.#row, this.#rows.length - HEIGHT)));
    this.#row -= settled.length;
    return settled;
  }

  /** The rows that can still change, without the blank ones from the cursor on. */
  get screen() {
    const last = this.#rows.findLastIndex((row) => row.trim());
    return this.#rows.slice(0, Math.max(last + 1, this.#row));
  }

  #print(text) {
    const { length } = this.#rows[this.#row];
    if (this.#column >= WIDTH || (this.#column < length && length > MAX_OVERWRITTEN))
      this.#moveTo(this.#row + 1, 0);
    const [row, column] = [this.#rows[this.#row], this.#column];
    this.#column += text.length;
    this.#rows[this.#row] =
      column >= row.length
        ? row.padEnd(column) + text
        : row.slice(0, column) + text + row.slice(this.#column);
  }

  #moveTo(row, column) {
    [this.#row, this.#column] = [Math.max(0, row), Math.max(0, column)];
    while (this.#rows.length <= this.#row) this.#rows.push("");
  }

  #obey(command, number) {
    const [row, column, count] = [this.#row, this.#column, number || 1];
    const below = Math.min(row + count, this.#rows.length + 1);
    switch (command) {
      case "A":
        return this.#moveTo(row - count, column);
      case "B":
        return this.#moveTo(below, column);
      case "C":
        return this.#moveTo(row, column + count);
      case "D":
        return this.#moveTo(row, column - count);
      case "E":
        return this.#moveTo(below, 0);
      case "F":
        return this.#moveTo(row - count, 0);
      case "G":
        return this.#moveTo(row, count - 1);
      case "H":
        return this.#moveTo(this.screen.length, 0); // a new screen, below what the log has shown
      case "J":
        return number || this.#eraseBelow();
      case "K":
        return this.#eraseInRow(number);
    }
  }

  #eraseBelow() {
    this.#eraseInRow(0);
    this.#rows.length = this.#row + 1;
  }

  #eraseInRow(part) {
    const [row, column] = [this.#rows[this.#row], this.#column];
    const rest = row.slice(column + 1).padStart(row.length);
    this.#rows[this.#row] = part === 0 ? row.slice(0, column) : part === 1 ? rest : "";
  }
}

export function asShown(output) {
  const terminal = new Terminal();
  return [...terminal.write(output), ...terminal.screen].join("\n");
}
