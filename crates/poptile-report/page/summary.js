// The answers first: whether it fits, how fast it is, and where the time goes.

function summary(compiles, shown, reveal) {
  const { report, inputs } = shown;
  const { cycles } = report;
  const share = (part) => part / (cycles.total || 1);
  const parts = ["compute", "exchange", "sync", "host_io"];
  const costliest = [...report.layers].sort((a, b) => b.cycles - a.cycles).slice(0, 3);
  const busy = report.layers.reduce((sum, layer) => sum + layer.cycles, 0) || 1;
  const manner = report.chips.length > 1 ? (report.pipelined ? ", pipelined" : ", sharded") : "";
  const replicas = report.replicas > 1 ? `, in ${report.replicas} replicas` : "";
  const cards = [
    fitCard(shown),
    card(
      "Throughput",
      el("p", { class: "headline" }, figure("batches_per_second", report.batches_per_second, SHORT.format), " batches/s"),
      el("p", {}, `A call of ${report.batches === 1 ? "one batch" : `${whole(report.batches)} batches`} takes `,
        figure("cycles.total", cycles.total), " cycles, or ", figure("device_seconds", report.device_seconds, seconds), "."),
      report.loops.length ? el("p", { id: "rounds" }, report.loops[0].rounds === null
        ? "That counts only one round of each loop that ends on a value."
        : "That counts the rounds that each loop took in the latest call.") : null,
      el("p", { class: "faint" }, `On ${report.ipus} × ${report.target}${manner}${replicas}. Inputs: ${inputs.join(", ") || "none"}`),
    ),
    card(
      "Share of peak arithmetic",
      el("p", { class: "headline" }, figure("peak_share", report.peak_share, percent)),
      el("p", { class: "faint" }, "The call's cycles go to:"),
      el("div", { class: "bar" }, parts.map((part) =>
        el("span", { style: `width: ${100 * share(cycles[part])}%; background: var(--${part})` }))),
      legend(parts.map((part) => [part, `${ACTIVITIES[part]} `, figure(`cycles.${part}`, cycles[part], (n) => percent(share(n)))])),
    ),
    card("Costliest layers", el("div", { id: "costliest" }, costliest.map((layer) =>
      el("p", {}, link(layerName(layer.scope), () => reveal(layer.scope, false)),
        el("span", { class: "faint" }, ` ${whole(layer.cycles)}\u00a0cycles, ${percent(layer.cycles / busy)}`))))),
  ];
  return [
    compiles.length > 1 ? el("div", { class: "cards" }, comparison(compiles)) : null,
    el("div", { class: "cards" }, cards),
    report.chips.length > 1 || report.chips[0].streaming_memory_bytes ? chipsCard(report) : null,
    report.loops.length ? loopsCard(report) : null,
  ];
}

function fitCard({ report: { fits, memory, fit }, remedies }) {
  const chosen = fit && [
    `a memory proportion of ${fit.memory_proportion}`,
    fit.sliced.length && `${fit.sliced.length} chains of ops in slices`,
    fit.recomputed_ops && `${fit.recomputed_ops} ops recomputed`,
  ].filter(Boolean).join(", ");
  return card(
    "Memory",
    el("p", { class: `headline ${fits ? "good" : "bad"}`, id: "verdict" }, fits ? "Fits" : "Does not fit"),
    el("p", {}, "The fullest tile needs ", figure("memory.max_tile_bytes", memory.max_tile_bytes, bytes), " of its ",
      figure("memory.available_tile_bytes", memory.available_tile_bytes, bytes),
      ` (${percent(memory.max_tile_bytes / memory.available_tile_bytes)}).`),
    remedies.length ? el("p", { id: "remedies" }, `It would fit ${remedies.join(", or ")}.`) : null,
    fits ? null : el("p", { class: "faint" }, "This page shows the plan that came nearest."),
    fits && fit ? el("p", { class: "faint" }, `To fit, the compiler chose: ${chosen}.`) : null,
  );
}

function chipsCard(report) {
  const share = (cycles) => percent(cycles / (report.cycles.total || 1));
  const rows = report.chips.map((chip, ipu) => [
    `IPU\u00a0${ipu}`,
    dotted(report.stages.filter((stage) => stage.ipu === ipu).map(({ first, last }) => `${first} to ${last}`).join("; ")),
    figure(`chips.${ipu}.memory.max_tile_bytes`, chip.memory.max_tile_bytes, bytes),
    figure(`chips.${ipu}.cycles.total`, chip.cycles.total, share),
    figure(`chips.${ipu}.link_cycles`, chip.link_cycles, share),
    figure(`chips.${ipu}.idle_cycles`, chip.idle_cycles, share),
    figure(`chips.${ipu}.traffic.link_bytes_sent`, chip.traffic.link_bytes_sent, bytes),
    figure(`chips.${ipu}.streaming_memory_bytes`, chip.streaming_memory_bytes, bytes),
  ]);
  return card("Chips", table(["Chip", " Layers", "Fullest tile", "Busy", "On links", "Idle", "Sent over links", "Held off chip"], rows));
}

function loopsCard(report) {
  const rows = report.loops.map((loop, at) => [
    layerName(loop.scope),
    loop.source ?? "",
    figure(`loops.${at}.round_cycles`, loop.round_cycles),
    loop.rounds === null ? "not run" : figure(`loops.${at}.rounds`, loop.rounds),
  ]);
  return card("Loops that end on a value", table(["Layer", " Source", "Cycles a round", "Rounds taken"], rows));
}

function comparison([a, b]) {
  const rows = [
    ["Fits", (c) => c.report.fits, (fits) => (fits ? "yes" : "no")],
    ["Batches per second", (c) => c.report.batches_per_second, SHORT.format],
    ["Cycles of a call", (c) => c.report.cycles.total, whole],
    ["Share of peak arithmetic", (c) => c.report.peak_share, percent],
    ["Fullest tile", (c) => c.report.memory.max_tile_bytes, bytes],
    ["Chips", (c) => c.report.ipus, whole],
    ...Object.keys(a.target).filter((key) => a.target[key] !== b.target[key])
      .map((key) => [`Chip: ${key}`, (c) => c.target[key], String]),
  ].map(([name, get, format]) => {
    const [before, after] = [get(a), get(b)];
    const hasRatio = typeof before === "number" && before !== after && before > 0;
    return [name, format(before), format(after), hasRatio ? `${SHORT.format(after / before)}×` : ""];
  });
  return card("Comparison", el("div", { id: "comparison" }, table(["Figure", `A: ${a.name}`, `B: ${b.name}`, "B over A"], rows)));
}
