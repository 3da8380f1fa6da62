// Elements, numbers and canvases. Strings only ever become text nodes.

/** A new element. An attribute that starts with "on" is a listener; null children are left out. */
function el(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child != null) element.append(child);
  return element;
}

const card = (title, ...children) => el("div", { class: "card" }, el("h3", {}, title), children);
const link = (text, onclick) => el("button", { class: "plain", type: "button", onclick }, dotted(text));
/** A name that may wrap after each of its dots. */
const dotted = (name) => name.split(/(?<=\.)/).flatMap((part, at) => (at ? [el("wbr"), part] : part));

function choice(label, options, chosen, onchange) {
  const items = options.map(([value, text]) => el("option", { value }, text));
  const select = el("select", { onchange: () => onchange(select.value) }, items);
  select.value = chosen;
  return el("label", {}, `${label} `, select);
}

/** Columns are aligned right, but for the first and those whose head starts with a space. */
function table(heads, rows) {
  const cell = (tag) => (content, at) => el(tag, { class: heads[at][0] === " " ? "words" : null }, content);
  const body = rows.map((row) => el("tr", {}, row.map(cell("td"))));
  return el("table", {}, el("thead", {}, el("tr", {}, heads.map(cell("th")))), el("tbody", {}, body));
}

const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const whole = (number) => WHOLE.format(number);
const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const greatest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);

function scaled(number, base, units) {
  const power = clamp(Math.floor(Math.log(Math.abs(number) || 1) / Math.log(base)), 0, units.length - 1);
  return `${SHORT.format(number / base ** power)} ${units[power]}`;
}
const bytes = (number) => scaled(number, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const seconds = (number) => scaled(number * 1e9, 1000, ["ns", "µs", "ms", "s"]);

/** A figure of the JSON report, which keeps its key and its exact value. */
const figure = (key, value, format = whole) =>
  el("data", { "data-key": key, value, title: String(value) }, format(value));

const layerName = (scope) => scope || "(top module)";

function placeName({ op, scope, source }) {
  return [op, scope && `in ${scope}`, source && `(${source})`].filter(Boolean).join(" ");
}

const ACTIVITIES = { compute: "compute", exchange: "exchange", sync: "sync", host_io: "host I/O", link: "links" };

const swatch = (name) => el("span", { class: "swatch", style: `background: var(--${name})` });
const legend = (entries) =>
  el("p", { class: "legend faint" }, entries.map(([name, ...text]) => el("span", {}, swatch(name), text)));

/** The style sheet's colours, as a canvas needs them. */
function palette() {
  const probe = document.body.appendChild(el("span"));
  const names = [...Object.keys(ACTIVITIES), "text", "faint", "line", "bad", "card"];
  const colours = names.map((name) => {
    probe.style.color = `var(--${name})`;
    return [name, getComputedStyle(probe).color];
  });
  probe.remove();
  return Object.fromEntries(colours);
}

/**
 * A canvas with a line of text below it. `draw` gets a context, the width and the palette. The pointer
 * calls `point` with its place, and a key calls its entry in `keys`; each returns the line's new text.
 */
function chart({ label, height, hint, draw, point, keys }) {
  const canvas = el("canvas", { tabindex: 0, role: "img", "aria-label": label, style: `height: ${height}px` });
  const readout = el("p", { class: "readout", "aria-live": "polite" }, hint);
  const redraw = () => {
    if (!canvas.clientWidth) return;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "11px system-ui, sans-serif";
    draw(context, canvas.clientWidth, palette());
  };
  const show = (text) => {
    if (text != null) readout.textContent = text;
    redraw();
  };
  canvas.addEventListener("pointermove", (event) => show(point(event.offsetX, event.offsetY, event)));
  canvas.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(keys, event.key) || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    show(keys[event.key]());
  });
  canvas.addEventListener("redraw", redraw);
  new ResizeObserver(redraw).observe(canvas);
  return { canvas, show, elements: [canvas, readout] };
}
