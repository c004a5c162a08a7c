// The page state and its transitions.

const MIN_POINT_COUNT = 2;
const STEPS_PER_SPEEDUP = 25;
const SLIDER_STEP_COUNT = 500;

const datasets = JSON.parse(byId("data").textContent);
const state = {
  dataset: null,
  feature: null,
  points: [],
  selectedIndex: null,
  undoStack: [], // The value of `points` before each edit.
  editsByFeature: new Map(), // The `points` and `undoStack` of each feature that has been shown.
  problem: null,
  cachedContours: null,
  viewport: null, // The scatter plot's xRange and yRange, and the cost chart's radius in standardized parameters.
  initialLine: null, // The line that Reset restores.
  history: [], // Every iterate of the run. The last is the current line.
  batchGenerator: null,
  timer: null,
  hasCustomLearningRate: false,
};

const roundToDigits = (value, significantDigits) => Number(value.toPrecision(significantDigits));
const hasValidLearningRate = ({ learningRate }) => learningRate > 0;
const isSample = ({ dataset, feature, points }) => !dataset.isEditable && feature.rowCount > points.length;
const getRunStatus = () => classifyRun(state.problem, state.history);

/** Return the current line, or the initial line if the run has diverged. */
const getUsableLine = () => (getRunStatus() === "diverged" ? state.initialLine : state.history.at(-1));

/** Read the gradient descent settings from the controls. A `batchSize` of 0 means all rows. */
function readSettings() {
  return {
    learningRate: byId("rate").valueAsNumber,
    schedule: byId("schedule").value,
    standardize: byId("standardize").checked,
    batchSize: Number(byId("batch").value),
  };
}

function renderPage() {
  const settings = readSettings();
  drawScatterPlot(state);
  drawCostChart(state, settings);
  drawLearningCurve(state);
  updateOutputs(state);
  updateStepCalculation(state, settings);
  updateControls(state, settings);
}

function pauseRun() {
  clearInterval(state.timer);
  state.timer = null;
}

function resetRun({ w, b }) {
  pauseRun();
  state.history = [{ w, b, cost: state.problem.computeCost({ w, b }) }];
  state.batchGenerator = null;
  renderPage();
}

function setInitialLine(line) {
  state.initialLine = line;
  resetRun(line);
}

function takeStep() {
  const { problem, history, points } = state;
  const settings = readSettings();
  if (settings.batchSize) state.batchGenerator ??= generateBatches(points, settings.batchSize);
  const stepInput = state.batchGenerator ? state.batchGenerator.next().value : { epoch: history.length - 1 };
  history.push(computeNextIterate(problem, history.at(-1), settings, stepInput));
}

/** If the run has ended, begin a new one: from the current line after the step limit, otherwise from the initial line. */
function restartEndedRun() {
  const runStatus = getRunStatus();
  if (hasEnded(runStatus)) resetRun(runStatus === "step-limit" ? state.history.at(-1) : state.initialLine);
}

/** Advance the animation by one frame: one step at first, so that each is visible, and more as the run gets longer. */
function advanceAnimation() {
  const stepCount = 1 + Math.floor(state.history.length / STEPS_PER_SPEEDUP);
  const canStep = hasValidLearningRate(readSettings());
  for (let index = 0; index < stepCount && state.timer; index++) {
    if (canStep) takeStep();
    if (!canStep || hasEnded(getRunStatus())) pauseRun();
  }
  renderPage();
}

/** Make the slider span five powers of ten, with the stability limit at 80%. Set a default rate unless the user set one. */
function updateLearningRateControls() {
  const { problem } = state;
  const { standardize } = readSettings();
  let limit = computeStabilityLimit(problem, standardize);
  // The absolute loss has no stability limit, and its gradient does not scale with y.
  if (problem.loss === "absolute") limit *= state.viewport.parameterRadius / 2;
  const slider = byId("rate-slider");
  slider.min = Math.log10(limit) - 4;
  slider.max = Math.log10(limit) + 1;
  if (!state.hasCustomLearningRate) {
    const fractionOfLimit = standardize && problem.loss !== "huber" ? 0.05 : 0.4;
    byId("rate").value = roundToDigits(limit * fractionOfLimit, 1);
  }
  slider.value = Math.log10(readSettings().learningRate);
  byId("limit").hidden = problem.loss === "absolute";
  setText("limit", `stable below ${format(limit, 3)}`);
}

function rebuildProblem() {
  const fullData = isSample(state) ? state.feature : null;
  state.problem = createProblem(state.points, state.dataset.hasBias, byId("loss").value, fullData);
  state.cachedContours = null;
}

/** Compute the range of y. It is extended to include zero if zero is close or the line must pass through the origin. */
function computeTargetRange(points, hasBias) {
  const marginBeyondZero = 0.04;
  let [min, max] = computePaddedRange(points.map(({ y }) => y));
  if (min > 0 && (min < max / 2 || !hasBias)) min = -marginBeyondZero * max;
  if (max < 0 && !hasBias) max = -marginBeyondZero * min;
  return [min, max];
}

/** Return w = b = 0 if that line is visible, and otherwise a horizontal line below the points. */
function chooseInitialLine([minY, maxY]) {
  if (minY <= 0 && 0 <= maxY) return { w: 0, b: 0 };
  const gridStep = roundStep((maxY - minY) / 40);
  return { w: 0, b: roundToDigits(Math.ceil(minY / gridStep + 0.5) * gridStep, 12) };
}

function setSliderRange(id, [min, max]) {
  const step = roundStep((max - min) / SLIDER_STEP_COUNT);
  Object.assign(byId(id), { min: Math.floor(min / step) * step, max, step });
}

/** Choose the initial line, and axis and slider ranges that contain it, the points and the optimum. */
function resetViewport() {
  const { points, problem } = state;
  const xRange = computePaddedRange(points.map(({ x }) => x));
  const yRange = computeTargetRange(points, problem.hasBias);
  state.initialLine = chooseInitialLine(yRange);
  const { toParameters } = getParameterization(problem, true);
  const optimalParameters = toParameters(problem.optimum);
  const distances = toParameters(state.initialLine).map((value, index) => Math.abs(value - optimalParameters[index]));
  state.viewport = { xRange, yRange, parameterRadius: 1.25 * Math.max(problem.yScale, ...distances) };
  const rawAxes = getCostAxes(state, false);
  setSliderRange("w-slider", rawAxes.xRange);
  setSliderRange("b-slider", rawAxes.yRange);
}

function loadSelectedFeature() {
  const { dataset } = state;
  const feature = dataset.features[byId("feature").selectedIndex];
  state.editsByFeature.set(state.feature, { points: state.points, undoStack: state.undoStack });
  const { points, undoStack } = state.editsByFeature.get(feature) ?? {
    points: feature.values.map((x, index) => ({ x, y: feature.targetValues[index] })),
    undoStack: [],
  };
  Object.assign(state, { feature, points, undoStack, selectedIndex: null, hasCustomLearningRate: false });
  rebuildProblem();
  resetViewport();
  setText("data-description", describeData(dataset, feature, points.length));
  setText("prediction-label", `Predict where ${feature.name} is`);
  const medianX = computeMedian(points.map(({ x }) => x));
  const predictionInput = byId("prediction-input");
  predictionInput.type = feature.isDate ? "date" : "number";
  predictionInput.value = feature.isDate ? formatDays(medianX) : roundToDigits(medianX, 4);
  updateLearningRateControls();
  resetRun(state.initialLine);
}

function loadSelectedDataset() {
  const dataset = datasets[byId("dataset").selectedIndex];
  state.dataset = dataset;
  byId("feature").replaceChildren(...dataset.features.map(({ name }) => new Option(name)));
  byId("feature-label").hidden = dataset.features.length < 2;
  byId("editing").hidden = !dataset.isEditable;
  byId("bias").hidden = !dataset.hasBias;
  loadSelectedFeature();
}
