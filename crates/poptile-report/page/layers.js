// The table by layer, which can be sorted, filtered and grouped.

/** The most rows that are drawn. */
const MOST_LAYERS = 400;

/** A report's layers, summed by the first `depth` parts of their paths. */
function grouped(report, depth) {
  const groups = new Map();
  for (const layer of report.layers) {
    const scope = layer.scope.split(".").slice(0, depth).join(".");
    const sum = groups.get(scope) ?? { scope, cycles: 0, macs: 0, weight_bytes: 0, temporary_bytes: 0, ops: new Set() };
    for (const key of ["cycles", "macs", "weight_bytes"]) sum[key] += layer[key];
    sum.temporary_bytes = Math.max(sum.temporary_bytes, layer.temporary_bytes);
    groups.set(scope, sum);
  }
  for (const { op, scope } of report.ops) groups.get(scope.split(".").slice(0, depth).join("."))?.ops.add(op);
  return groups;
}

function layers(compiles, shown, reveal) {
  const deepest = greatest(compiles.flatMap((c) => c.report.layers.map((layer) => layer.scope.split(".").length)));
  const busy = shown.report.layers.reduce((sum, layer) => sum + layer.cycles, 0) || 1;
  const state = { depth: deepest, filter: "", column: 2, sign: -1 };
  const signed = (number) => el("span", { class: number > 0 ? "bad" : number < 0 ? "good" : null }, (number > 0 ? "+" : "") + whole(number));
  // Each has a head, a key to sort by, and a way to show that key.
  const columns = [
    ["Layer", (row) => row.scope, (scope) => link(layerName(scope), () => reveal(scope, state.depth < deepest))],
    ["Ops", (row) => [...row.ops].join(", "), String],
    ["Cycles", (row) => row.cycles, whole],
    ["Share", (row) => row.cycles / busy, percent],
    ["Multiply-adds", (row) => row.macs, whole],
    ["Weights", (row) => row.weight_bytes, bytes],
    ["Temporaries at their peak", (row) => row.temporary_bytes, bytes],
  ];
  if (compiles.length > 1) columns.push(["Cycles, B less A", (row) => row.change, signed]);

  const heads = columns.map(([head], column) => el("th", { class: column === 1 ? "words" : null }, link(head, () => {
    state.sign = state.column === column ? -state.sign : column < 2 ? 1 : -1;
    state.column = column;
    update();
  })));
  const body = el("tbody");
  const count = el("span", { class: "faint", "aria-live": "polite" });
  function update() {
    const [a, b] = compiles.map((compile) => grouped(compile.report, state.depth));
    const own = shown === compiles[0] ? a : b;
    const absent = { cycles: 0, macs: 0, weight_bytes: 0, temporary_bytes: 0, ops: [] };
    const scopes = [...new Set([...a.keys(), ...(b?.keys() ?? [])])];
    const rows = scopes.filter((scope) => scope.includes(state.filter)).map((scope) =>
      ({ ...absent, ...own.get(scope), scope, change: (b?.get(scope)?.cycles ?? 0) - (a.get(scope)?.cycles ?? 0) }));
    const key = columns[state.column][1];
    const { compare } = new Intl.Collator("en", { numeric: true });
    rows.sort((x, y) => state.sign * (state.column < 2 ? compare(key(x), key(y)) : key(x) - key(y)));
    heads.forEach((head, column) =>
      head.setAttribute("aria-sort", column !== state.column ? "none" : state.sign > 0 ? "ascending" : "descending"));
    body.replaceChildren(...rows.slice(0, MOST_LAYERS).map((row) => el("tr", {}, columns.map(([, get, format], column) =>
      el("td", { class: column === 1 ? "words faint" : null }, format(get(row)))))));
    count.textContent = `${whole(Math.min(rows.length, MOST_LAYERS))} of ${whole(scopes.length)} layers. Choose one to see its code.`;
  }
  update();

  const depths = Array.from({ length: deepest }, (_, at) => [at + 1, at + 1 === deepest ? "none" : `${at + 1} deep`]);
  const filter = el("input", { type: "search", oninput: () => { state.filter = filter.value; update(); } });
  return el("div", { class: "card" },
    el("div", { class: "controls" }, el("label", {}, "Filter ", filter),
      choice("Group by module", depths, deepest, (depth) => { state.depth = Number(depth); update(); }), count),
    el("div", { class: "scroller" }, el("table", {}, el("thead", {}, el("tr", {}, heads)), body)),
    el("p", { class: "faint" }, "Bytes are summed over all tiles. The host I/O of an input counts under the first layer that reads it. " +
      "The top module also has the work of no layer, such as outputs and a pipeline's stashes."));
}
