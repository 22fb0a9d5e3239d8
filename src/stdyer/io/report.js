// Fills the map and the tables of report.html. The user's text only ever goes into textContent and value.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const view = (await Bokeh.embed.embed_item(JSON.parse(data.plot), "map")).roots[0];
const model = (name) => view.model.document.get_model_by_name(name);
const plot = view.model, dots = model("dots");
const regions = [];
let alone = null, units = null, unsaved = false;

const section = () => data.sections[$("section").selectedIndex];
const level = () => data.levels[$("level").value];
const unpack = (text, Type) => new Type(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
const total = (counts) => counts.reduce((a, b) => a + b, 0);
const percent = (share) => (share > 0 && share < 0.001 ? "<0.1" : (100 * share).toFixed(1)) + "%";
const sizes = (own) => level().names.map((_, d) => total(own.counts.filter((_, part) => level().of_part[part] === d)));

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function showSection() {
  const { xy, parts, box, step, images, radius } = section();
  const steps = unpack(xy, Uint16Array), n = steps.length / 2;
  const axis = (a) => Float64Array.from(steps.subarray(a * n, (a + 1) * n), (s) => box[a] + s * step);
  units = { x: axis(0), y: axis(1), parts: unpack(parts, Uint16Array) };
  model("images").data = Object.fromEntries(["url", "x", "y", "w", "h"].map((k) => [k, images.map((one) => one[k])]));
  dots.glyph.radius = { value: radius };
  $("fade").hidden = !images.length;
  showAll(), showRegions(), paint();
}

function showAll() {
  const [left, top, right, bottom] = section().box, { clientWidth: width, clientHeight: height } = $("map");
  const pixel = 1.05 * Math.max((right - left) / width, (bottom - top) / height) || 1;
  plot.x_range.setv({ start: (left + right - pixel * width) / 2, end: (left + right + pixel * width) / 2 });
  plot.y_range.setv({ start: (top + bottom + pixel * height) / 2, end: (top + bottom - pixel * height) / 2 });
}

function showScale() {
  const pixel = ((plot.x_range.end - plot.x_range.start) / $("map").clientWidth) * section().scale;
  const power = 10 ** Math.floor(Math.log10(220 * pixel));
  const length = power * [5, 2, 1].find((factor) => factor * power <= 220 * pixel);
  $("bar").style.width = `${length / pixel}px`;
  $("bar").textContent = `${length.toLocaleString("en", { maximumSignificantDigits: 1 })} ${data.unit}`;
}

function paint() {
  const layer = $("layer").selectedIndex - 1, { of_part, colors } = level();
  const value = layer < 0 ? Float32Array.from(units.parts, (part) => of_part[part]) : Float32Array.from(unpack(section().values[layer], Uint8Array));
  if (alone !== null) units.parts.forEach((part, unit) => of_part[part] === alone || (value[unit] = NaN));
  const palette = layer < 0 ? colors : data.viridis;
  model("colors").setv({ palette, low: -0.5, high: palette.length - 0.5, nan_color: section().images.length ? "#00000000" : "#e4e6ea" });
  dots.glyph.fill_alpha = { value: section().images.length ? +$("opacity").value : 1 };
  model("units").data = { x: units.x, y: units.y, value };
  $("key").hidden = layer < 0;
}

function showLevel() {
  const { names, colors, markers, is_result } = level(), each = data.sections.map(sizes);
  $("count").textContent = `${names.length} domains` + (data.levels.length < 2 ? "" : is_result ? " (the result)" : " (another level of detail)");
  $("domains").tBodies[0].replaceChildren(...names.map((name, d) => {
    const swatch = element("button", { className: "swatch", title: "Show alone", onclick: () => ((alone = alone === d ? null : d), paint()) });
    swatch.style.background = colors[d];
    const input = element("input", { value: name, ariaLabel: "Name of the domain" });
    input.onchange = () => ((names[d] = input.value = input.value.trim() || names[d]), (unsaved = true));
    const size = total(each.map((own) => own[d]));
    const cells = [swatch, input, element("span", { title: `${size.toLocaleString("en")} cells or spots` }, percent(size / data.n_units)), (markers?.[d] ?? []).join(", ")];
    return element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  }));
  $("shares").tBodies[0].replaceChildren(...data.sections.map((own, s) => {
    const parts = each[s].map((size, d) => element("span", { title: `${names[d]}: ${percent(size / total(each[s]))}`, style: `flex: ${size}; background: ${colors[d]}` }));
    const open = () => (($("section").selectedIndex = s), showSection(), scrollTo(0, 0));
    return element("tr", {}, element("td", { onclick: open }, own.name), element("td", {}, element("div", { className: "share" }, ...parts)), element("td", { className: "note" }, own.about));
  }));
}

function showRegions() {
  const own = regions.filter((region) => region.section === section().name), mean = (values) => total(values) / values.length;
  const column = (read) => own.map(read);
  model("regions").data = { xs: column((r) => r.x), ys: column((r) => r.y), x: column((r) => mean(r.x)), y: column((r) => mean(r.y)), name: column((r) => r.name) };
  $("undo").disabled = !regions.length;
}

function draw(on) {
  if (on && !$("name").value.trim()) return $("name").focus();
  $("draw").ariaPressed = on;
  model(on ? "lasso" : "pan").active = true;
}

// Beside the regions, a few sure points of each domain are saved, so that a new fit keeps the domains and their names.
function save() {
  const feature = (name, section, type, coordinates) => ({ type: "Feature", geometry: { type, coordinates }, properties: { section, objectType: "annotation", classification: { name } } });
  const points = data.seeds.flatMap((own, part) => own.map(([s, x, y]) => feature(level().names[level().of_part[part]], data.sections[s].name, "Point", [x, y])));
  const polygons = regions.map((r) => feature(r.name, r.section, "Polygon", [[...r.x, r.x[0]].map((x, i) => [x, r.y[i % r.y.length]])]));
  const file = new Blob([JSON.stringify({ type: "FeatureCollection", stdyer: data.frame, features: [...points, ...polygons] })]);
  element("a", { href: URL.createObjectURL(file), download: "labels.geojson" }).click();
  unsaved = false;
}

window.report = {
  lassoed({ geometry, final }) {
    if (!final || geometry.x.length < 3) return;
    regions.push({ name: $("name").value.trim() || "region", section: section().name, x: [...geometry.x], y: [...geometry.y] });
    unsaved = true;
    showRegions(), draw(false);
  },
  pointed({ x, y }) {
    const unit = units.x.findIndex((own, i) => Math.abs(own - x) + Math.abs(units.y[i] - y) < 2 * section().radius);
    $("pointer").textContent = unit < 0 ? "" : `Domain ${level().names[level().of_part[units.parts[unit]]]}`;
  },
};
$("ramp").style.background = `linear-gradient(to right, ${data.viridis})`;
$("section").onchange = showSection;
$("layer").onchange = $("opacity").oninput = paint;
$("level").oninput = () => ((alone = null), showLevel(), paint());
$("reset").onclick = window.onresize = showAll;
$("draw").onclick = () => draw($("draw").ariaPressed !== "true");
$("undo").onclick = () => (regions.pop(), showRegions());
$("save").onclick = save;
window.onbeforeunload = () => unsaved || null;
plot.x_range.change.connect(showScale);
showLevel(), showSection();
await view.ready;
document.body.dataset.ready = true;
