// Small SVG charts, drawn in pixels so that their labels keep their size.

const MARGIN = { left: 46, right: 16, top: 8, bottom: 20 };

function add(svg, tag, attributes, text) {
  const node = document.createElementNS(svg.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = text;
  svg.append(node);
}

// Clears the chart and draws its axes. Returns functions from values to pixels.
function frame(svg, { xMax, yMax, xLabels, yLabel }) {
  const { width, height } = svg.getBoundingClientRect();
  const x = (value) => MARGIN.left + (value / xMax) * Math.max(width - MARGIN.left - MARGIN.right, 0);
  const y = (value) => height - MARGIN.bottom - (value / yMax) * (height - MARGIN.top - MARGIN.bottom);
  svg.replaceChildren();
  for (const value of [0, yMax / 2, yMax]) {
    add(svg, "line", { class: "grid", x1: x(0), x2: x(xMax), y1: y(value), y2: y(value) });
    add(svg, "text", { x: x(0) - 6, y: y(value) + 4, "text-anchor": "end" }, yLabel(value));
  }
  xLabels.forEach((label, index) => {
    const share = index / (xLabels.length - 1);
    const anchor = share === 0 ? "start" : share === 1 ? "end" : "middle";
    add(svg, "text", { x: x(share * xMax), y: height - 4, "text-anchor": anchor }, label);
  });
  return { x, y };
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].map((step) => step * unit).find((candidate) => candidate >= value);
}

const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;

// Each bar is [plain, marked], stacked.
export function bars(svg, values, { xLabels, smallest, yLabel = compact }) {
  const yMax = roundUp(Math.max(smallest, ...values.map(([plain, marked]) => plain + marked)));
  const { x, y } = frame(svg, { xMax: values.length, yMax, xLabels, yLabel });
  const width = (x(1) - x(0)) * 0.85;
  values.forEach(([plain, marked], index) => {
    const place = { x: x(index), width };
    if (plain) add(svg, "rect", { ...place, y: y(plain), height: y(0) - y(plain) });
    if (marked) add(svg, "rect", { ...place, class: "marked", y: y(plain + marked), height: y(0) - y(marked) });
  });
}

export const surprise = (pValue) => -Math.log10(pValue);

export function curve(svg, history, alpha) {
  const points = [{ tokens: 0, p_value: 1 }, ...history];
  const xMax = Math.max(points.at(-1).tokens, 62);
  const yMax = 4 * Math.ceil(Math.max(surprise(alpha) * 2, surprise(points.at(-1).p_value)) / 4);
  const yLabel = (value) => (value ? `1e-${value}` : "p = 1");
  const { x, y } = frame(svg, { xMax, yMax, xLabels: ["0", `${Math.round(xMax / 2)}`, `${xMax} tokens`], yLabel });
  const threshold = y(surprise(alpha));
  add(svg, "line", { class: "threshold", x1: x(0), x2: x(xMax), y1: threshold, y2: threshold });
  add(svg, "text", { x: x(0) + 4, y: threshold - 4 }, `alpha ${alpha.toExponential()}`);
  add(svg, "polyline", { points: points.map((point) => `${x(point.tokens)},${y(surprise(point.p_value))}`).join(" ") });
  for (const point of history.length <= 100 ? history : []) {
    const place = { cx: x(point.tokens), cy: y(surprise(point.p_value)), r: 3.5 };
    add(svg, "circle", { ...place, class: point.p_value <= alpha ? "marked" : "" });
  }
}
