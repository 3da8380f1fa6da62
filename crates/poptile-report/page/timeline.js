// What each chip does over one call. Each activity has a row of its own in a chip's lane.

function timeline({ spans, chips, places, report }) {
  const activities = Object.keys(ACTIVITIES).filter((name) => spans.some((span) => span[1] === name));
  const [left, axis, row] = [104, 20, chips.length > 2 ? 12 : 22];
  const lane = row * activities.length + 10;
  const lanes = chips.map((_, ipu) => spans.filter((span) => span[0] === ipu));
  const end = greatest(spans.map(([, , start, cycles]) => start + cycles)) || 1;
  let [from, length, wide, ipu, chosen] = [0, end, 1, 0, -1];

  const look = (start, cycles) => {
    length = clamp(cycles, Math.min(end, 200), end);
    from = clamp(start, 0, end - length);
  };
  const zoom = (factor, about = from + length / 2) => look(about - (about - from) * factor, length * factor);
  const middle = () => lanes[ipu][chosen]?.[2];
  const choose = (chip, index) => {
    ipu = clamp(chip, 0, lanes.length - 1);
    chosen = clamp(index, 0, lanes[ipu].length - 1);
    if (!lanes[ipu].length) return `IPU ${ipu} does nothing.`;
    const [, activity, start, cycles, step] = lanes[ipu][chosen];
    if (start + cycles < from || start > from + length) look(start - length / 2, length);
    const what = step != null ? placeName(places[chips[ipu].steps[step]])
      : activity === "link" ? "All chips meet and trade tensors." : "A sum over steps that have run before.";
    return `IPU ${ipu}: ${ACTIVITIES[activity]} for ${whole(cycles)} cycles, from cycle ${whole(start)}. ${what}`;
  };
  const at = (chip, cycle) => choose(chip, lanes[clamp(chip, 0, lanes.length - 1)].findLastIndex((span) => span[2] <= cycle));

  const { canvas, show, elements } = chart({
    label: "What each chip does over one call. Arrow keys go from span to span; plus and minus zoom.",
    height: axis + lane * chips.length,
    hint: "Point at a span, or use the arrow keys. Zoom with + and − or Ctrl and the wheel, and drag to move.",
    draw(context, width, colours) {
      wide = width - left;
      const x = (cycle) => left + clamp(((cycle - from) / length) * wide, 0, wide);
      const top = (chip, activity) => axis + chip * lane + row * activities.indexOf(activity);
      const power = 10 ** Math.floor(Math.log10(length / 5));
      const tick = power * [5, 2, 1].find((times) => times * power <= length / 5);
      for (let cycle = Math.ceil(from / tick) * tick; cycle < from + length; cycle += tick) {
        context.fillStyle = colours.line;
        context.fillRect(x(cycle), 0, 1, axis + lane * chips.length);
        context.fillStyle = colours.faint;
        context.fillText(whole(cycle), x(cycle) + 3, 11);
      }
      context.fillText("cycles", 0, 11);
      chips.forEach((_, chip) => {
        [context.fillStyle, context.textAlign] = [colours.text, "left"];
        context.fillText(`IPU ${chip}`, 0, top(chip, activities[0]) + row / 2 + 3);
        [context.fillStyle, context.textAlign] = [colours.faint, "right"];
        for (const name of activities) context.fillText(ACTIVITIES[name], left - 6, top(chip, name) + row / 2 + 3);
      });
      // A span narrower than a pixel is as faint as it is short.
      for (const [chip, activity, start, cycles] of spans) {
        context.fillStyle = colours[activity];
        context.fillRect(x(start), top(chip, activity), x(start + cycles) - x(start), row - 1);
      }
      if (lanes[ipu][chosen]) {
        const [, activity, start, cycles] = lanes[ipu][chosen];
        context.strokeStyle = colours.text;
        context.strokeRect(x(start), top(ipu, activity), x(start + cycles) - x(start), row - 1);
      }
    },
    point(x, y, event) {
      if (event.buttons) return look(from - (event.movementX * length) / wide, length);
      return at(Math.floor((y - axis) / lane), from + (clamp(x - left, 0, wide) * length) / wide);
    },
    keys: {
      ArrowLeft: () => choose(ipu, chosen - 1),
      ArrowRight: () => choose(ipu, chosen + 1),
      ArrowUp: () => at(ipu - 1, middle()),
      ArrowDown: () => at(ipu + 1, middle()),
      "+": () => zoom(0.5, middle()),
      "-": () => zoom(2, middle()),
    },
  });
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    show(zoom(event.deltaY > 0 ? 1.4 : 1 / 1.4, from + ((event.offsetX - left) * length) / wide));
  }, { passive: false });

  const button = (text, action) => el("button", { type: "button", onclick: () => show(action()) }, text);
  const notes = [
    chips.length > 1 && "A chip is idle where all its rows are empty.",
    report.batches > report.replicas && "A step shows the first time that it runs; its later runs are summed by activity.",
  ];
  return el("div", { class: "card" },
    el("div", { class: "controls" }, button("Zoom in", () => zoom(0.5)), button("Zoom out", () => zoom(2)),
      button("Whole call", () => look(0, end)), el("span", { class: "faint" }, notes.filter(Boolean).join(" "))),
    elements);
}
