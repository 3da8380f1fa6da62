// Unpacks the data, and fills the sections.

const packed = Uint8Array.from(atob(document.getElementById("data").textContent), (letter) => letter.charCodeAt(0));
const compiles = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();

function render(shown) {
  const fill = (id, ...content) => document.querySelector(`#${id} > div`).replaceChildren(el("div", {}, content));
  const { elements, reveal } = stages(shown);
  fill("summary", summary(compiles, shown, reveal));
  fill("layers", layers(compiles, shown, reveal));
  fill("memory", memory(shown, reveal));
  fill("timeline", timeline(shown));
  fill("stages", elements);
}

const names = [...new Set(compiles.map((compile) => compile.name))].join(" and ");
document.title = `${names} · Poptile`;
document.getElementById("title").textContent = names;
// An anchor would leave the page where a notebook shows it in a frame.
document.getElementById("sections").append(...[...document.querySelectorAll("section")].map((section) =>
  link(section.firstChild.textContent, () => {
    section.scrollIntoView();
    section.querySelector("button, input, select, [tabindex]")?.focus({ preventScroll: true });
  })));
if (compiles.length > 1) {
  const options = compiles.map((compile, at) => [at, `${"AB"[at]}: ${compile.name}`]);
  document.getElementById("chooser").append(choice("Show", options, 0, (at) => render(compiles[at])));
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const redrawAll = () => document.querySelectorAll("canvas").forEach((canvas) => canvas.dispatchEvent(new Event("redraw")));
prefersDark.addEventListener("change", redrawAll);
document.getElementById("theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  style.colorScheme = (style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches) ? "light" : "dark";
  redrawAll();
});

render(compiles[0]);
document.body.dataset.ready = "true";
