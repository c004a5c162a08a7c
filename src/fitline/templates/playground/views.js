// Rendering of the three charts and the text outputs from the page state.

const CONTOUR_RELATIVE_RADII = [1.7, 1.3, 0.95, 0.65, 0.4, 0.2];
const CURVE_SEGMENT_COUNT = 60;
const CONTOUR_BISECTION_ITERATIONS = 12;
const MAX_ITERATE_MARKERS = 60;
const FULL_RESOLUTION_STEP_COUNT = 200;
const MAX_PLOTTED_COST = 1e300;
const LOG_SCALE_COST_RATIO = 1000;

/** Return the x at which to predict, in days for a date. It is NaN if the input is empty. */
function readPredictionInput() {
  const input = byId("prediction-input");
  return input.type === "date" ? input.valueAsNumber / DAY : input.valueAsNumber;
}

function drawScatterPlot({ dataset, feature, points, problem, history, viewport, selectedIndex }) {
  const { xRange, yRange } = viewport;
  const axes = { xRange, yRange, xLabel: feature.name, yLabel: dataset.targetName, isDate: feature.isDate };
  const { drawPath, drawMarker } = createChart(byId("points"), axes);
  const currentLine = history.at(-1);
  const getEndpoints = (line) => xRange.map((x) => [x, predict(line, x)]);
  if (byId("residuals").checked) {
    for (const { x, y } of points) drawPath("residual", [[x, y], [x, predict(currentLine, x)]]);
  }
  if (byId("best").checked) {
    for (const [loss, line] of Object.entries(problem.optimalLines)) drawPath(`best ${loss}`, getEndpoints(line));
  }
  drawPath("line", getEndpoints(currentLine));
  const predictionX = readPredictionInput();
  if (Number.isFinite(predictionX)) drawMarker("predicted", [predictionX, predict(currentLine, predictionX)], 4);
  const radius = points.length > 100 ? 2.6 : 4.5;
  points.forEach(({ x, y }, index) => drawMarker(index === selectedIndex ? "point selected" : "point", [x, y], radius));
}

/**
 * Compute the cost contours by bisection along rays from the optimum. The cost is convex, so it increases along each ray.
 * @returns {Line[][]} The vertices of each contour.
 */
function computeContours(problem, parameterRadius) {
  const { toParameters, toLine } = getParameterization(problem, true);
  const [v, c] = toParameters(problem.optimum);
  const getLineOnRay = (angle, radius) => toLine([v + radius * Math.cos(angle), c + radius * Math.sin(angle)]);

  function findVertex(angle, contourCost, maxRadius) {
    let lower = 0;
    let upper = maxRadius;
    for (let iteration = 0; iteration < CONTOUR_BISECTION_ITERATIONS; iteration++) {
      const midpoint = (lower + upper) / 2;
      if (problem.computeCost(getLineOnRay(angle, midpoint)) < contourCost) lower = midpoint;
      else upper = midpoint;
    }
    return getLineOnRay(angle, (lower + upper) / 2);
  }

  const angles = createArray(CURVE_SEGMENT_COUNT + 1, (index) => (index * 2 * Math.PI) / CURVE_SEGMENT_COUNT);
  return CONTOUR_RELATIVE_RADII.map((relativeRadius) => {
    const radius = relativeRadius * parameterRadius;
    const contourCost = problem.computeCost(getLineOnRay(0, radius));
    return angles.map((angle) => findVertex(angle, contourCost, 8 * radius));
  });
}

/**
 * Return the axis ranges of the cost chart, and the conversions between a line and its position on the chart.
 * The axes are the two parameters or, for a model with no bias, the slope and the cost.
 */
function getCostAxes({ problem, viewport }, standardize) {
  const { toParameters, toLine } = getParameterization(problem, standardize);
  const [optimalSlope, optimalBias] = toParameters(problem.optimum);
  const { parameterRadius } = viewport;
  const slopeRadius = standardize ? (parameterRadius * PLOT_WIDTH) / PLOT_HEIGHT : parameterRadius / problem.xScale;
  const biasRadius = standardize ? parameterRadius : Math.hypot(parameterRadius, slopeRadius * problem.xCenter);
  const xRange = [optimalSlope - slopeRadius, optimalSlope + slopeRadius];
  if (problem.hasBias) {
    return { xRange, yRange: [optimalBias - biasRadius, optimalBias + biasRadius], toPosition: toParameters, toLine };
  }
  return {
    xRange,
    yRange: [0, problem.computeCost(toLine([xRange[0], 0]))],
    toPosition: (line) => [toParameters(line)[0], problem.computeCost(line)],
    toLine: ([slope]) => toLine([slope, 0]),
  };
}

/** Draw an arrow from `line` in the direction of the negative gradient. */
function drawDescentArrow(chart, { xRange, yRange, toPosition }, problem, line, standardize) {
  const [x, y] = toPosition(line);
  const gradient = getParameterization(problem, standardize).convertGradient(problem.computeGradient(line));
  const pixelDx = (-gradient[0] * PLOT_WIDTH) / getSpan(xRange);
  const pixelDy = (gradient[1] * PLOT_HEIGHT) / getSpan(yRange);
  const degrees = (Math.atan2(pixelDy, pixelDx) * 180) / Math.PI || 0;
  const transform = `translate(${chart.toPixelX(x)} ${chart.toPixelY(y)}) rotate(${degrees})`;
  appendSvgElement(chart.plotArea, "path", { class: "descent-arrow", d: "M0 0H34M27 -5L34 0L27 5", transform });
}

function drawCostChart(state, { standardize }) {
  const { problem, history } = state;
  const axes = getCostAxes(state, standardize);
  const { xRange, yRange, toPosition, toLine } = axes;
  const xLabel = standardize ? "v, the slope per SD of x" : "weight w";
  const biasLabel = standardize ? "c, the prediction at the mean of x" : "bias b";
  const chart = createChart(byId("contours"), { xRange, yRange, xLabel, yLabel: problem.hasBias ? biasLabel : "cost J" });

  if (problem.hasBias) {
    state.cachedContours ??= computeContours(problem, state.viewport.parameterRadius);
    for (const contour of state.cachedContours) chart.drawPath("contour", contour.map(toPosition));
  } else {
    const slopes = createArray(CURVE_SEGMENT_COUNT + 1, (index) => xRange[0] + (index / CURVE_SEGMENT_COUNT) * getSpan(xRange));
    chart.drawPath("contour", slopes.map((slope) => toPosition(toLine([slope]))));
  }
  const [optimumX, optimumY] = toPosition(problem.optimum);
  const starAttributes = { class: "minimum-marker", x: chart.toPixelX(optimumX), y: chart.toPixelY(optimumY) + 6, "text-anchor": "middle" };
  appendSvgElement(chart.plotArea, "text", starAttributes, "★");

  chart.drawPath("trajectory", downsampleHistory(history).map(([, iterate]) => toPosition(iterate)));
  for (const iterate of history.slice(0, MAX_ITERATE_MARKERS)) chart.drawMarker("iterate", toPosition(iterate), 2.2);
  if (!hasEnded(classifyRun(problem, history))) drawDescentArrow(chart, axes, problem, history.at(-1), standardize);
  chart.drawMarker("current", toPosition(history.at(-1)), 6);
}

/** Return [index, iterate] for the first steps and a subset of later ones. An odd stride keeps oscillations visible. */
function downsampleHistory(history) {
  const stride = 2 * Math.floor(history.length / 1000) + 1;
  const isPlotted = (index) => index < FULL_RESOLUTION_STEP_COUNT || index % stride === 0 || index === history.length - 1;
  return [...history.entries()].filter(([index]) => isPlotted(index));
}

function drawLearningCurve({ problem: { minCost }, history }) {
  const costByStep = downsampleHistory(history).map(([index, { cost }]) => [index, Math.min(MAX_PLOTTED_COST, cost)]);
  const maxCost = Math.max(...costByStep.map(([, cost]) => cost));
  const isLogScale = minCost > 0 && maxCost > LOG_SCALE_COST_RATIO * minCost;
  const transformCost = isLogScale ? Math.log10 : (cost) => cost;
  const xRange = [0, Math.max(10, history.length * 1.03)];
  const { drawPath, drawMarker } = createChart(byId("curve"), {
    xRange,
    yRange: isLogScale ? computePaddedRange([minCost, maxCost].map(transformCost)) : [0, 1.08 * maxCost || 1],
    xLabel: "step",
    yLabel: isLogScale ? "cost J (log scale)" : "cost J",
    formatYTick: (value) => formatTick(isLogScale ? roundToDigits(10 ** value, 1) : value),
  });
  const vertices = costByStep.map(([index, cost]) => [index, transformCost(cost)]);
  drawPath("best", xRange.map((index) => [index, transformCost(minCost)]));
  drawPath("line", vertices);
  drawMarker("current", vertices.at(-1), 5);
}

/** Set an element's text only if it differs, since a screen reader announces every assignment. */
function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

/** Display the last step. Before the first step, preview it if it does not depend on a mini-batch. */
function updateStepCalculation(state, settings) {
  const { problem, history } = state;
  let iterate = history.at(-1);
  setText("step-heading", iterate.step ? `Calculation of step ${format(history.length - 1, 9)}` : "Calculation of the first step");
  if (!iterate.step && hasValidLearningRate(settings) && !settings.batchSize) {
    iterate = computeNextIterate(problem, iterate, settings, { epoch: 0 });
  }
  const textLines = iterate.step ? formatStepCalculation(problem, iterate, isSample(state)) : ["Take a step to see its calculation."];
  setText("arithmetic", textLines.join("\n"));
}

function updateOutputs(state) {
  const { dataset, problem, history } = state;
  const line = history.at(-1);
  const stepCount = history.length - 1;
  const predictionX = readPredictionInput();
  setText("equation", formatEquation(line, problem));
  setText("cost", `J = ${format(line.cost, 5)}; the minimum is ${format(problem.minCost, 5)}`);
  setText("steps", `${format(stepCount, 9)} ${stepCount === 1 ? "step" : "steps"}`);
  setText("cost-definition", describeCost(problem, isSample(state)));
  setText("prediction", Number.isFinite(predictionX) ? `${dataset.targetName} = ${format(predict(line, predictionX), 5)}` : "");
  for (const [loss, optimalLine] of Object.entries(problem.optimalLines)) {
    setText(`best-${loss}`, formatEquation(optimalLine, problem));
  }
}

function updateControls({ points, problem, history, selectedIndex, undoStack, timer }, settings) {
  const { runStatus, message } = describeRun(problem, history, settings);
  setText("status", message);
  setText("run", timer ? "Pause" : "Run");
  byId("status").className = runStatus;
  byId("best-lines").hidden = !byId("best").checked;
  for (const id of ["run", "step"]) byId(id).disabled = runStatus === "invalid";
  for (const id of ["undo", "restore"]) byId(id).disabled = undoStack.length === 0;
  byId("remove").disabled = selectedIndex === null || points.length <= MIN_POINT_COUNT;
  for (const name of ["w", "b"]) {
    const value = history.at(-1)[name];
    byId(`${name}-slider`).value = value;
    if (document.activeElement !== byId(name)) byId(name).value = Number.isFinite(value) ? roundToDigits(value, 6) : "";
  }
}
