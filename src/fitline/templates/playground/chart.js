// SVG charts. A range is an array [min, max]. Text is inserted only through textContent, so it is never parsed as markup.

const CHART_WIDTH = 420;
const CHART_HEIGHT = 300;
const PLOT_LEFT = 68;
const PLOT_RIGHT = 410;
const PLOT_TOP = 8;
const PLOT_BOTTOM = 258;
const PLOT_WIDTH = PLOT_RIGHT - PLOT_LEFT;
const PLOT_HEIGHT = PLOT_BOTTOM - PLOT_TOP;
const PIXEL_LIMITS = [-1e6, 1e6];
const TICK_CHARACTER_WIDTH = 7.5;
const MAX_TICK_COUNT = 8;
const DAYS_PER_MONTH = 30.4;
const ARROW_PRESSES_PER_AXIS = 50;
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

const getSpan = ([min, max]) => max - min;
const createArray = (length, getElement) => Array.from({ length }, (_, index) => getElement(index));

function appendSvgElement(parent, tag, attributes, text) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

function formatTick(value) {
  const magnitude = Math.abs(value);
  if (magnitude >= 1e9 && magnitude < 1e12) return `${format(value / 1e9, 8)}bn`;
  if (magnitude >= 1e6 && magnitude < 1e9) return `${format(value / 1e6, 8)}M`;
  return format(value, 8);
}

function computeNumericTicks([min, max], formatLabel) {
  const step = roundStep((max - min) / 6.5);
  const firstIndex = Math.ceil(min / step);
  const tickCount = Math.min(MAX_TICK_COUNT, Math.floor(max / step) - firstIndex + 1);
  return createArray(tickCount, (index) => (firstIndex + index) * step).map((value) => ({ value, label: formatLabel(value) }));
}

/** Compute ticks at whole days or hours. */
function computeDayTicks([min, max]) {
  const step = [1 / 24, 1 / 8, 1 / 4, 1 / 2, 1, 2, 7, 14, 28].find((days) => 4 * days >= max - min);
  // The offset prevents rounding error from truncating 06:00 to 05:59.
  const formatHour = (days) => formatDays(days + 1e-6, "YYYY-MM-DDThh:mm".length).slice("YYYY-".length).replace("T", " ");
  return createArray(5, (index) => (Math.ceil(min / step) + index) * step)
    .filter((value) => value <= max)
    .map((value) => ({ value, label: step < 1 ? formatHour(value) : formatDays(value) }));
}

/** Compute ticks at whole years or months. */
function computeMonthTicks([min, max]) {
  const yearStep = Math.max(1, roundStep((max - min) / 365 / 6));
  const monthStep = [1, 2, 3, 6].find((months) => months * DAYS_PER_MONTH * 4 >= max - min) ?? 12 * yearStep;
  const startDate = new Date(min * DAY);
  const firstMonth = Math.ceil((12 * startDate.getUTCFullYear() + startDate.getUTCMonth() + 1) / monthStep) * monthStep;
  // Date.UTC maps years 0 to 99 to the 1900s, so months are counted from the year 2000.
  const convertMonthToDays = (month) => Date.UTC(2000, month - 12 * 2000) / DAY;
  const labelLength = monthStep < 12 ? "YYYY-MM".length : "YYYY".length;
  return createArray(MAX_TICK_COUNT, (index) => convertMonthToDays(firstMonth + index * monthStep))
    .filter((value) => value <= max)
    .map((value) => ({ value, label: formatDays(value, labelLength) }));
}

const computeDateTicks = (range) => (getSpan(range) < 60 ? computeDayTicks(range) : computeMonthTicks(range));

/** Compute the range of `values` with a 10% margin on each side. It is never empty. */
function computePaddedRange(values) {
  const min = Math.min(...values);
  const max = Math.max(...values);
  const margin = 0.1 * (max - min) || Math.abs(max) / 10 || 1;
  return [min - margin, max + margin];
}

/** Clear `svg` and draw its axes. Return the clipped plot area, and functions that take data coordinates. */
function createChart(svg, { xRange, yRange, xLabel, yLabel, formatYTick = formatTick, isDate = false }) {
  const limitPixel = (pixel) => (Number.isNaN(pixel) ? 0 : clamp(pixel, PIXEL_LIMITS));
  const toPixelX = (x) => limitPixel(PLOT_LEFT + ((x - xRange[0]) / getSpan(xRange)) * PLOT_WIDTH);
  const toPixelY = (y) => limitPixel(PLOT_BOTTOM - ((y - yRange[0]) / getSpan(yRange)) * PLOT_HEIGHT);
  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 ${CHART_WIDTH} ${CHART_HEIGHT}`);

  const xTicks = isDate ? computeDateTicks(xRange) : computeNumericTicks(xRange, formatTick);
  let labelEnd = -Infinity;
  for (const { value, label } of xTicks) {
    const x = toPixelX(value);
    appendSvgElement(svg, "path", { class: "grid", d: `M${x} ${PLOT_TOP}V${PLOT_BOTTOM}` });
    const labelWidth = TICK_CHARACTER_WIDTH * (label.length + 1);
    const labelStart = Math.min(x - labelWidth / 2, CHART_WIDTH - labelWidth);
    if (labelStart < labelEnd) continue;
    labelEnd = labelStart + labelWidth;
    appendSvgElement(svg, "text", { x: labelStart + labelWidth / 2, y: PLOT_BOTTOM + 16, "text-anchor": "middle" }, label);
  }
  for (const { value, label } of computeNumericTicks(yRange, formatYTick)) {
    const y = toPixelY(value);
    appendSvgElement(svg, "path", { class: "grid", d: `M${PLOT_LEFT} ${y}H${PLOT_RIGHT}` });
    appendSvgElement(svg, "text", { x: PLOT_LEFT - 5, y: y + 4, "text-anchor": "end" }, label);
  }
  const labelStyle = { class: "label", "text-anchor": "middle" };
  appendSvgElement(svg, "text", { ...labelStyle, x: (PLOT_LEFT + PLOT_RIGHT) / 2, y: CHART_HEIGHT - 8 }, xLabel);
  appendSvgElement(svg, "text", { ...labelStyle, transform: `translate(11 ${(PLOT_TOP + PLOT_BOTTOM) / 2}) rotate(-90)` }, yLabel);

  const viewBox = `${PLOT_LEFT} ${PLOT_TOP} ${PLOT_WIDTH} ${PLOT_HEIGHT}`;
  const plotArea = appendSvgElement(svg, "svg", { x: PLOT_LEFT, y: PLOT_TOP, width: PLOT_WIDTH, height: PLOT_HEIGHT, viewBox });
  function drawPath(className, vertices) {
    const pixelPairs = vertices.map(([x, y]) => `${toPixelX(x)} ${toPixelY(y)}`);
    appendSvgElement(plotArea, "path", { class: className, d: `M${pixelPairs.join("L")}` });
  }
  function drawMarker(className, [x, y], radius) {
    appendSvgElement(plotArea, "circle", { class: className, cx: toPixelX(x), cy: toPixelY(y), r: radius });
  }
  return { plotArea, toPixelX, toPixelY, drawPath, drawMarker };
}

/** Return the data coordinates of a pointer event, clamped to the axes, and whether it is inside the plot area. */
function getPointerPosition(svg, { clientX, clientY }, { xRange, yRange }) {
  const pixel = new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM().inverse());
  const rawX = xRange[0] + ((pixel.x - PLOT_LEFT) / PLOT_WIDTH) * getSpan(xRange);
  const rawY = yRange[0] + ((PLOT_BOTTOM - pixel.y) / PLOT_HEIGHT) * getSpan(yRange);
  const x = clamp(rawX, xRange);
  const y = clamp(rawY, yRange);
  return { x, y, isInside: x === rawX && y === rawY };
}

/** For an arrow key, prevent scrolling and return the displacement in data coordinates. Return null for other keys. */
function consumeArrowKey(event, { xRange, yRange }) {
  const direction = ARROW_DIRECTIONS[event.key];
  if (!direction) return null;
  event.preventDefault();
  return {
    dx: (direction[0] * getSpan(xRange)) / ARROW_PRESSES_PER_AXIS,
    dy: (direction[1] * getSpan(yRange)) / ARROW_PRESSES_PER_AXIS,
  };
}
