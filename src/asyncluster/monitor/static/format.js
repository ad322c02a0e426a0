// Numbers as words, and elements. What comes from the cluster only ever becomes a text node.

const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });

export const exact = (value) => whole.format(value);
export const amount = (value) => compact.format(value).replace("K", "k");
export const plural = (count, noun) => `${exact(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (cores) => `${Math.round(cores * 100)}%`;

/** Return what finds these very characters in either case, or null if there are none. */
export const patternFor = (words) =>
  words ? new RegExp(`(${words.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;

export function bytes(value) {
  let power = 0;
  while (value >= 1000 && power < 5) [value, power] = [value / 1024, power + 1];
  return `${threeDigits.format(value)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 1e-3) return `${threeDigits.format(seconds * 1e6)} µs`;
  if (seconds < 1) return `${threeDigits.format(seconds * 1e3)} ms`;
  return seconds < 10 ? `${seconds.toFixed(1)} s` : age(seconds);
}

export function age(seconds) {
  const [days, hours, minutes] = [86400, 3600, 60].map((unit) => Math.floor(seconds / unit));
  if (days) return `${days} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes ? `${minutes} min ${Math.floor(seconds % 60)} s` : `${Math.floor(seconds)} s`;
}

export function element(tag, attributes = {}, ...children) {
  const [namespace, name] = tag.startsWith("svg:") ? ["2000/svg", tag.slice(4)] : ["1999/xhtml", tag];
  const made = document.createElementNS(`http://www.w3.org/${namespace}`, name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

/** Give `parent` these children, leaving alone those that it has already, and the user's selection in them. */
export function fill(parent, ...children) {
  const nodes = children
    .filter((child) => child !== "" && child != null)
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

export const span = (kind, ...children) => element("span", { class: kind }, ...children);
export const code = (text) => element("code", {}, text);
export const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? code(part) : part));
export const badge = (state, text = state) => element("span", { class: "state", "data-state": state }, text);
