// Numbers and times as people read them, and the one way in which text enters the page.

const NONE = "–";
const known = (value) => value !== null && value !== undefined;
const byId = (id) => document.getElementById(id);

function add(parent, tag, className = "") {
  const element = parent.appendChild(document.createElement(tag));
  if (className) element.className = className;
  return element;
}

/** Never as HTML: names and messages come from users. What has not changed is left alone, and stays selected. */
function write(element, text, className) {
  if (element.textContent !== text) element.textContent = text;
  if (known(className) && element.className !== className) element.className = className;
}

function figure(value, digits = 4) {
  if (!known(value)) return NONE;
  const size = Math.abs(value);
  if (size === 0) return "0";
  if (size < 1e-3 || size >= 1e7) return value.toExponential(Math.min(digits - 1, 2)).replace("e+", "e");
  return size >= 10 ** (digits - 1) ? whole(value) : value.toPrecision(digits);
}

const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const whole = (value) => (known(value) ? WHOLE.format(value) : NONE);
const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;
const joined = (...parts) => parts.filter(Boolean).join(" · ");

function duration(seconds) {
  if (!known(seconds)) return NONE;
  const total = Math.round(seconds);
  const pair = (large, unit, small, next) => `${Math.floor(large)} ${unit}${small ? ` ${small} ${next}` : ""}`;
  if (total < 60) return `${total} s`;
  if (total < 3600) return pair(total / 60, "min", total % 60, "s");
  if (total < 86400) return pair(total / 3600, "h", Math.floor(total / 60) % 60, "min");
  return pair(total / 86400, "d", Math.floor(total / 3600) % 24, "h");
}

/** A time into the run, as 4:05 or 1:04:05. */
function clock(seconds) {
  const total = Math.round(seconds);
  const two = (value) => String(Math.floor(value) % 60).padStart(2, "0");
  if (total < 3600) return `${Math.floor(total / 60)}:${two(total)}`;
  return `${Math.floor(total / 3600)}:${two(total / 60)}:${two(total)}`;
}

function brief(seconds) {
  if (!known(seconds)) return NONE;
  return seconds >= 1 ? `${+seconds.toPrecision(3)} s` : `${+(seconds * 1000).toPrecision(3)} ms`;
}

function size(bytes) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(bytes) / 3)));
  return `${+(bytes / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function timeOfDay(date) {
  const soon = Math.abs(date - Date.now()) < 12 * 3600e3;
  return date.toLocaleString([], { weekday: soon ? undefined : "short", hour: "numeric", minute: "2-digit" });
}
