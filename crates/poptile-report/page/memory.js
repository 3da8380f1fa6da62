// One chip's memory: by tile, and on its fullest tile over the steps.

function memory(shown, reveal) {
  const { chips, report } = shown;
  const view = el("div");
  const show = (ipu) => view.replaceChildren(
    el("div", { class: "cards wide" }, heatMap(chips[ipu], report.chips[ipu].memory), liveChart(shown, ipu)),
    peakCard(shown, ipu, reveal));
  const fullest = report.chips.findIndex((chip) => chip.memory.max_tile_bytes === report.memory.max_tile_bytes);
  show(fullest);
  const options = chips.map((_, ipu) => [ipu, `IPU ${ipu}${ipu === fullest ? " (the fullest)" : ""}`]);
  return [chips.length > 1 ? el("div", { class: "controls" }, choice("Chip", options, fullest, show)) : null, view];
}

function heatMap({ tileBytes, fullest }, { available_tile_bytes: available, total_bytes: total }) {
  const height = 220;
  const used = tileBytes.filter(Boolean);
  const [least, most] = [used.reduce((a, b) => Math.min(a, b), tileBytes[fullest]), tileBytes[fullest]];
  const colour = (share) => `hsl(${215 - 25 * (1 - share)} 70% ${85 - 60 * share}%)`;
  let [chosen, columns, cell] = [fullest, 1, [1, 1]];
  const choose = (tile) => {
    chosen = clamp(tile, 0, tileBytes.length - 1);
    return `Tile ${chosen} needs ${whole(tileBytes[chosen])} bytes, ${percent(tileBytes[chosen] / available)} of what it has.`;
  };
  const { elements } = chart({
    label: "The bytes that each tile needs. Arrow keys go from tile to tile.",
    height,
    hint: `${choose(fullest)} It is the fullest; the mean of the ${whole(used.length)} in use is ${bytes(total / (used.length || 1))}.`,
    draw(context, width, colours) {
      columns = Math.min(tileBytes.length, Math.ceil(Math.sqrt((tileBytes.length * width) / height)));
      cell = [width / columns, height / Math.ceil(tileBytes.length / columns)];
      const gap = cell[0] > 4 ? 1 : 0;
      const box = (tile) => [(tile % columns) * cell[0], Math.floor(tile / columns) * cell[1], cell[0] - gap, cell[1] - gap];
      tileBytes.forEach((own, tile) => {
        context.fillStyle = own > available ? colours.bad : own ? colour(most > least ? (own - least) / (most - least) : 1) : colours.line;
        context.fillRect(...box(tile));
      });
      [context.strokeStyle, context.lineWidth] = [colours.exchange, 2];
      context.strokeRect(...box(chosen));
    },
    point: (x, y) => choose(Math.floor(y / cell[1]) * columns + Math.floor(x / cell[0])),
    keys: {
      ArrowLeft: () => choose(chosen - 1),
      ArrowRight: () => choose(chosen + 1),
      ArrowUp: () => choose(chosen - columns),
      ArrowDown: () => choose(chosen + columns),
    },
  });
  const ramp = el("span", { class: "ramp", style: `background: linear-gradient(to right, ${colour(0)}, ${colour(1)})` });
  const key = el("p", { class: "legend faint" }, el("span", {}, bytes(least), ramp, bytes(most)),
    used.length < tileBytes.length ? el("span", {}, swatch("line"), "unused") : null,
    most > available ? el("span", {}, swatch("bad"), `over ${bytes(available)}`) : null);
  return card("What each tile needs, in order of number", key, elements);
}

function liveChart({ chips, places, report }, ipu) {
  const { live, resident, peak, fullest, steps } = chips[ipu];
  const { overhead_tile_bytes: code, available_tile_bytes: available, max_tile_bytes: needed } = report.chips[ipu].memory;
  const height = 220;
  // A limit that is far above would flatten the curve.
  const top = 1.12 * (available < 3 * needed ? Math.max(available, needed) : needed) || 1;
  const y = (amount) => height * (1 - amount / top);
  let [chosen, wide] = [peak, 1];
  const choose = (step) => {
    if (!live.length) return "This chip has no steps.";
    chosen = clamp(step, 0, live.length - 1);
    const which = chosen === peak ? "The peak is at step" : "Step";
    return `${which} ${whole(chosen)} of ${whole(live.length)}: ${bytes(live[chosen])} of temporaries. ${placeName(places[steps[chosen]])}`;
  };
  const { elements } = chart({
    label: "The bytes that are live on the fullest tile at each step. Arrow keys go from step to step.",
    height,
    hint: choose(peak),
    draw(context, width, colours) {
      wide = width;
      const band = (name, from, to, x = 0, length = width) => {
        context.fillStyle = colours[name];
        context.fillRect(x, y(to), length, y(from) - y(to));
      };
      band("sync", 0, code);
      band("compute", code, code + resident);
      for (let x = 0; x < width; x++) {
        const [first, next] = [x, x + 1].map((edge) => Math.floor((edge * live.length) / width));
        band("exchange", code + resident, code + resident + greatest(live.slice(first, Math.max(next, first + 1))), x, 1);
      }
      const rule = (name, amount, text, align) => {
        [context.fillStyle, context.textAlign] = [colours[name], align];
        context.fillRect(0, y(amount), width, 1);
        context.fillText(`${text}: ${bytes(amount)}`, align === "left" ? 2 : width - 2, y(amount) - 4);
      };
      rule("faint", needed, "Needed, with the gaps between variables", "left");
      rule("bad", available, "The tile has", "right");
      context.fillStyle = colours.text;
      context.fillRect(((chosen + 0.5) * width) / live.length, y(needed), 1, height);
    },
    point: (x) => choose(Math.floor((x * live.length) / wide)),
    keys: { ArrowLeft: () => choose(chosen - 1), ArrowRight: () => choose(chosen + 1), Home: () => choose(peak) },
  });
  const key = legend([["exchange", "temporaries"], ["compute", `weights, ${bytes(resident)}`], ["sync", `code and stacks, about ${bytes(code)}`]]);
  return card(`Live memory of tile ${fullest}, step by step`, key, elements);
}

function peakCard({ chips, places }, ipu, reveal) {
  const { largest, atPeak, fullest } = chips[ipu];
  const rows = largest.map(({ name, type, bytes: own, resident, place }) => [
    dotted(name), type, resident ? "weight" : "temporary",
    link(placeName(places[place]), () => reveal(places[place].scope, false)), whole(own),
  ]);
  return card(`The largest of the ${whole(atPeak)} variables on tile ${fullest} at its peak`,
    el("div", { id: "peak", style: "overflow-x: auto" }, table(["Variable", " Type", " Kind", " Belongs to", "Bytes on the tile"], rows)));
}
