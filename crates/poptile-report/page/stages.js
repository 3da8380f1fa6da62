// The stages side by side. Choosing a line in one lights up, in all, what has the same origin.

/** The height of a line, as the style sheet has it. */
const LINE = 18;

/** A list box that draws only the lines in view. `places` has, for each line, where it came from. */
function listBox(id, onchoose) {
  let [lines, places, isLit, current] = [[], [], () => false, -1];
  const inner = el("div", { role: "presentation" });
  const box = el("div", { class: "list", id, role: "listbox", tabindex: 0, onscroll: draw }, inner);
  const count = el("span", { class: "faint" });
  const lights = (at) => places[at].some(isLit);

  function draw() {
    const first = Math.max(0, Math.floor(box.scrollTop / LINE) - 5);
    const shown = lines.slice(first, first + Math.ceil(box.clientHeight / LINE) + 40);
    inner.replaceChildren(...shown.map((text, offset) => {
      const at = first + offset;
      return el("div", {
        id: `${id}-${at}`, role: "option", "aria-selected": at === current, class: lights(at) ? "lit" : null,
        title: text.trim(), style: `top: ${at * LINE}px`, onclick: () => choose(at),
      }, text);
    }));
  }
  function choose(at) {
    current = clamp(at, 0, lines.length - 1);
    box.scrollTop = clamp(box.scrollTop, (current + 2) * LINE - box.clientHeight, current * LINE);
    box.setAttribute("aria-activedescendant", `${id}-${current}`);
    onchoose(places[current] ?? [], box);
  }
  /** The next lit line that starts a run of them. */
  function nextLit() {
    const starts = [...lines.keys()].filter((at) => lights(at) && !(at > 0 && lights(at - 1)));
    const next = starts.find((at) => (at - 3) * LINE > box.scrollTop + 1) ?? starts[0];
    if (next != null) box.scrollTop = (next - 3) * LINE;
  }
  box.addEventListener("keydown", (event) => {
    const page = Math.floor(box.clientHeight / LINE);
    const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, Home: -Infinity, End: Infinity };
    if (!Object.hasOwn(moves, event.key)) return;
    event.preventDefault();
    choose(current + moves[event.key]);
  });
  new ResizeObserver(draw).observe(box);

  return {
    elements: [box, el("p", {}, link("Next lit lines", nextLit), " ", count)],
    fill(label, newLines, newPlaces) {
      [lines, places, current] = [newLines, newPlaces, -1];
      box.setAttribute("aria-label", label);
      box.removeAttribute("aria-activedescendant");
      inner.style.height = `${lines.length * LINE}px`;
      this.light(isLit);
    },
    /** It scrolls to the longest run of lit lines, unless the choice was made here. */
    light(test, chooser) {
      isLit = test;
      const lit = [...lines.keys()].filter(lights);
      count.textContent = `${whole(lit.length)} of ${whole(lines.length)} lit`;
      if (chooser !== box) current = -1;
      if (chooser !== box && lit.length) box.scrollTop = (longestRun(lit) - 3) * LINE;
      draw();
    },
  };
}

/** The first number of the longest run of consecutive ones. */
function longestRun(numbers) {
  const runs = [...Map.groupBy(numbers, (number, at) => number - at).values()];
  return runs.reduce((best, run) => (run.length > best.length ? run : best))[0];
}

/** The source lines that ops come from, each with its places. Without any, the layers stand in. */
function origins(places) {
  const key = places.some((place) => place.source) ? "source" : "scope";
  const groups = Map.groupBy(places.keys(), (number) => places[number][key]);
  const names = [...groups.keys()].filter(Boolean).sort(new Intl.Collator("en", { numeric: true }).compare);
  const line = (name) => {
    const calls = groups.get(name).map((number) => places[number].op).filter((op) => op.includes("."));
    return `${name}  ${[...new Set(calls)].join(", ").replaceAll("aten.", "")}`;
  };
  return { title: key === "source" ? "Source lines" : "Layers", lines: names.map(line), places: names.map((name) => groups.get(name)) };
}

function stages({ stages: all, places }) {
  const status = el("p", { class: "faint", id: "lit", "aria-live": "polite" },
    "Choose a source line or an op, to light up where it came from and what it became.");
  const lists = [];
  const light = (test, text, chooser) => {
    status.textContent = text;
    const isLit = places.map(test);
    for (const list of lists) list.light((number) => isLit[number], chooser);
  };
  // An op's name changes from stage to stage, so it counts only where nothing else is known.
  const origin = ({ op, scope, source }) => (scope || source ? `${scope}\n${source}` : op.replace(/^aten\./, "").toLowerCase());
  const onchoose = (numbers, chooser) => {
    const chosen = new Set(numbers.map((number) => origin(places[number])));
    const more = chosen.size > 1 ? `, and ${chosen.size - 1} more` : "";
    light((place) => chosen.has(origin(place)), numbers.length ? `Lit: ${placeName(places[numbers[0]])}${more}` : "That line stems from no op.", chooser);
  };
  const add = (id) => lists[lists.push(listBox(id, onchoose)) - 1];

  const sources = origins(places);
  const first = add("sources");
  first.fill(sources.title, sources.lines, sources.places);
  const names = all.map((stage) => stage.name);
  const panes = [names[0], names[0] === "ir" ? "optimized" : "ir", "tiles"].map((name, position) => {
    const list = add(`pane${position}`);
    const fill = (chosen) => {
      const stage = all[names.indexOf(chosen)];
      list.fill(`The stage ${chosen}`, stage.lines, stage.places);
    };
    fill(name);
    return el("div", {}, choice("Stage", names.map((own) => [own, own]), name, fill), list.elements);
  });
  return {
    elements: [status, el("div", { class: "panes" }, el("div", {}, el("p", {}, sources.title), first.elements), panes)],
    /** Lights a layer, and with `isGroup` those within it. */
    reveal(scope, isGroup) {
      const test = (place) => place.scope === scope || (isGroup && place.scope.startsWith(`${scope}.`));
      light(test, `Lit: ${layerName(scope)}`);
      document.getElementById("stages").scrollIntoView();
      document.getElementById("pane0").focus({ preventScroll: true });
    },
  };
}
