// The "what if" panel: the prediction and 95% prediction interval for one row, as `Model.intervals` computes them.
// `reporting/what_if.py` encodes the model. In this file, a design row is a row of the design matrix, starting with 1.

/**
 * @typedef {Object} ExpressionNode A node of a formula expression.
 * @property {string} op "column", or a key of `OPERATIONS`.
 * @property {ExpressionNode[]} args
 * @property {string} name The name of a column, or the level that an "is" node compares with.
 * @property {Array} values The constant parameters of the operation.
 */

/**
 * @typedef {Object} Input A control. It has either `choices` and `initialIndex`, or the other optional properties.
 * @property {string} name
 * @property {Array<[string, *]>} [choices] The label and value of each choice.
 * @property {number} [initialIndex]
 * @property {number} [min] The training minimum.
 * @property {number} [max] The training maximum.
 * @property {number} [initialValue]
 * @property {boolean} [isDate]
 */

/**
 * @typedef {[number[], number, number]} FixedEffectLevel The selected level of a fixed effect: its effect on each
 * design column and, last, on the target; its leverage; its connected component code; and its leverage coordinates.
 * The codes of an estimable
 * combination of levels sum to zero.
 */

const MAIN_INPUT_COUNT = 8;
const SLIDER_STEP_COUNT = 200;
const MAX_SIGNIFICANT_DIGITS = 10;
const ISO_DATE_LENGTH = 10;
const ISO_DATETIME_LENGTH = 16;
const COMPONENT_CODE_TOLERANCE = 1e-7;

const model = JSON.parse(byId("model").textContent);

/** The upper triangle, row by row, of the matrix R for which a design row z has leverage ‖R (z − origin)‖². */
const leverageFactor = decodeFloat64Array(model.interval.leverageFactor ?? "");

function decodeFloat64Array(base64Text) {
  const bytes = Uint8Array.from(atob(base64Text), (character) => character.charCodeAt(0));
  return new Float64Array(bytes.buffer);
}

const computeSum = (values) => values.reduce((total, value) => total + value, 0);

/** Compute the dot product of `left` with the first `left.length` elements of `right`. */
const computeDotProduct = (left, right) => left.reduce((total, value, index) => total + value * right[index], 0);

const subtractVectors = (left, right) => left.map((value, index) => value - right[index]);
const clip = (value, min, max) => Math.min(Math.max(value, min), max);
const toDate = (days) => new Date(Math.floor(days) * DAY);
const identity = (value) => value;

/** Evaluate a piecewise cubic. Segment i has the coefficients `cubics[i]`, in ascending powers of x − `origins[i]`. */
function evaluateSpline(x, { values: [knots, origins, cubics] }) {
  const segmentIndex = knots.filter((knot) => knot <= x).length;
  const offset = x - origins[segmentIndex];
  return cubics[segmentIndex].reduceRight((total, coefficient) => total * offset + coefficient);
}

/** Evaluate a spline that is constant outside its boundary knots. */
function evaluateClippedSpline(x, node) {
  const [knots] = node.values;
  return evaluateSpline(clip(x, knots[0], knots.at(-1)), node);
}

/** Evaluate a Fourier term. `functionName` is "sin" or "cos". */
function evaluateFourierTerm(x, { values: [functionName, harmonic, period] }) {
  const angle = (2 * Math.PI * harmonic * (x % period)) / period;
  return Math[functionName](angle);
}

/** Clip `x` to a range, in which a null limit means unbounded, and subtract the center. */
function clipAndCenter(x, { values: [min, max, center] }) {
  return clip(x, min ?? x, max ?? x) - center;
}

/** The formula operations. Each function takes the values of the node's arguments, followed by the node. */
const OPERATIONS = {
  number: ({ values }) => values[0],
  date: ({ values }) => values[0],
  "+": (left, right) => left + right,
  "-": (left, right) => left - right,
  "*": (left, right) => left * right,
  "/": (left, right) => left / right,
  "^": (left, right) => left ** right,
  negative: (x) => -x,
  "<": (left, right) => Number(left < right),
  "<=": (left, right) => Number(left <= right),
  ">": (left, right) => Number(left > right),
  ">=": (left, right) => Number(left >= right),
  "==": (left, right) => Number(left === right),
  "!=": (left, right) => Number(left !== right),
  log: Math.log,
  log1p: Math.log1p,
  log2: Math.log2,
  log10: Math.log10,
  sqrt: Math.sqrt,
  exp: Math.exp,
  abs: Math.abs,
  year: (days) => toDate(days).getUTCFullYear(),
  month: (days) => toDate(days).getUTCMonth() + 1,
  weekday: (days) => toDate(days).getUTCDay() || 7, // ISO 8601 numbers Sunday 7.
  spline: evaluateSpline,
  curve: evaluateClippedSpline,
  season: evaluateFourierTerm,
  held: clipAndCenter,
  centered: clipAndCenter,
  shifted: (x, { values }) => x - values[0],
  is: (level, { name }) => Number(level === name),
  missing: (level) => Number(level === "(missing)"),
  I: identity,
  offset: identity,
};

/** The inverse of each target transform. */
const INVERSE_TRANSFORMS = {
  column: identity,
  log: Math.exp,
  log1p: Math.expm1,
  sqrt: (value) => Math.max(value, 0) ** 2,
};

/**
 * @param {ExpressionNode} node
 * @param {Map<string, number|string>} row The value of each input, by column name.
 */
function evaluateNode(node, row) {
  if (node.op === "column") return row.get(node.name);
  const argumentValues = node.args.map((argument) => evaluateNode(argument, row));
  return OPERATIONS[node.op](...argumentValues, node);
}

/** Interpolate `values` linearly between `breakpoints`, and extrapolate linearly outside them. */
function interpolate(x, breakpoints, values) {
  const precedingIndex = breakpoints.findLastIndex((breakpoint) => breakpoint <= x);
  const index = clip(precedingIndex, 0, breakpoints.length - 2);
  const segmentWidth = breakpoints[index + 1] - breakpoints[index] || 1;
  const fraction = (x - breakpoints[index]) / segmentWidth;
  return values[index] + fraction * (values[index + 1] - values[index]);
}

/** Apply a linear map that has one output to a design row. */
function applyLinearMap({ origin, weights }, designRow) {
  return computeDotProduct(weights[0], subtractVectors(designRow, origin));
}

/** Sum the selected levels' effects on one design column or, if `columnIndex` is -1, on the target. */
function sumLevelEffects(fixedEffectLevels, columnIndex) {
  return computeSum(fixedEffectLevels.map(([effects]) => effects.at(columnIndex)));
}

/** Build the design row, with the fixed effects partialled out. Each column is a product of factors. */
function buildDesignRow(variableValues, levelIndices, fixedEffectLevels) {
  const evaluateFactor = ([variableIndex, levelIndex]) =>
    levelIndex === undefined ? variableValues[variableIndex] : Number(levelIndices[variableIndex] === levelIndex);
  const columnValues = model.columns.map((factors, columnIndex) => {
    const value = factors.reduce((product, factor) => product * evaluateFactor(factor), 1);
    return value - sumLevelEffects(fixedEffectLevels, columnIndex);
  });
  return [1, ...columnValues];
}

/** Compute the fitted value on the transformed scale. It is NaN if the row is non-estimable. */
function computeFittedValue(row, designRow, fixedEffectLevels) {
  const componentCodeSum = computeSum(fixedEffectLevels.map(([, , componentCode]) => componentCode));
  if (Math.abs(componentCodeSum) > COMPONENT_CODE_TOLERANCE) return NaN;

  let fitted = model.constant + applyLinearMap(model.linearPredictor, designRow);
  fitted += sumLevelEffects(fixedEffectLevels, -1);
  fitted += computeSum(model.offsets.map((node) => evaluateNode(node, row)));
  for (const rule of model.aliasRules) {
    const deviation = applyLinearMap(rule, designRow);
    if (Math.abs(deviation) > rule.tolerance) fitted += deviation * (rule.effect ?? NaN);
  }
  return Number.isFinite(fitted) ? fitted : NaN;
}

/** Compute the leverage of a design row and its fixed-effect levels, or 0 if the interval does not use leverage. */
function computeLeverage(designRow, fixedEffectLevels) {
  if (leverageFactor.length === 0) return 0;
  const centeredRow = subtractVectors(designRow, model.interval.origin);
  let leverage = computeSum(fixedEffectLevels.map(([, levelLeverage]) => levelLeverage));
  const coordinates = fixedEffectLevels.map(([, , , levelCoordinates]) => levelCoordinates);
  for (const index of coordinates[0]?.keys() ?? []) {
    leverage += computeSum(coordinates.map((levelCoordinates) => levelCoordinates[index])) ** 2;
  }
  let rowStart = 0;
  for (let rowIndex = 0; rowStart < leverageFactor.length; rowIndex++) {
    leverage += computeDotProduct(centeredRow.slice(rowIndex), leverageFactor.subarray(rowStart)) ** 2;
    rowStart += designRow.length - rowIndex;
  }
  return leverage;
}

/** Compute the limits of the prediction interval on the transformed scale. */
function computeInterval(fitted, leverage) {
  const weight = model.asksForWeight ? byId("row-weight").valueAsNumber : model.meanWeight;
  const { breakpoints, lowerOffsets, upperOffsets, lowerBound } = model.interval;
  const scale = weight > 0 ? Math.sqrt(1 / weight + leverage) : NaN;
  let low = fitted + interpolate(fitted, breakpoints, lowerOffsets) * scale;
  const high = fitted + interpolate(fitted, breakpoints, upperOffsets) * scale;
  if (model.hasBinaryTarget) return { low: clip(low, 0, 1), high: clip(high, 0, 1) };
  if (lowerBound && fitted >= Math.max(lowerBound.value, lowerBound.minFitted) && fitted <= lowerBound.maxFitted) {
    low = Math.max(low, lowerBound.value);
  }
  return { low, high };
}

/**
 * Compute the prediction and its interval in the target's original units.
 * @param {Map<string, number|string>} row The value of each input, by column name.
 * @param {FixedEffectLevel[]} fixedEffectLevels
 * @returns {Object} `prediction`, and the interval limits `low` and `high`.
 */
function predict(row, fixedEffectLevels) {
  const variableValues = model.variables.map((node) => evaluateNode(node, row));
  const levelIndices = variableValues.map((value, index) => model.levels[index]?.indexOf(value));
  const hasUnseenLevel = levelIndices.includes(-1);
  const designRow = buildDesignRow(variableValues, levelIndices, fixedEffectLevels);
  const fitted = hasUnseenLevel ? NaN : computeFittedValue(row, designRow, fixedEffectLevels);
  const { low, high } = computeInterval(fitted, computeLeverage(designRow, fixedEffectLevels));
  const [before, baseName, after] = model.transform;
  const applyAffine = ([scale, shift], value) => scale * value + shift;
  const inverseTransform = (value) => applyAffine(after, INVERSE_TRANSFORMS[baseName](applyAffine(before, value)));
  return { prediction: inverseTransform(fitted), low: inverseTransform(low), high: inverseTransform(high) };
}

function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/** Add a drop-down list to `label`, and return a function that reads its value. */
function addChoiceControl(label, { choices, initialIndex }) {
  const options = choices.map(([text]) => new Option(text));
  const select = createElement("select", { autocomplete: "off" }, ...options);
  select.selectedIndex = initialIndex;
  label.append(select);
  return () => choices[select.selectedIndex][1];
}

/** Add an input field and a synchronized slider to `label`, and return a function that reads their value. */
function addNumericControl(label, { name, min, max, initialValue, isDate }) {
  const hasIntegerRange = Number.isInteger(min) && Number.isInteger(max);
  const dateType = hasIntegerRange ? "date" : "datetime-local";
  const dateLength = hasIntegerRange ? ISO_DATE_LENGTH : ISO_DATETIME_LENGTH;
  const formatValue = (value) => (isDate ? formatDays(value, dateLength) : Number(value.toPrecision(MAX_SIGNIFICANT_DIGITS)));
  const minStep = hasIntegerRange && Number.isInteger(initialValue) ? 1 : 0;
  const step = Math.max(roundStep((max - min || 1) / SLIDER_STEP_COUNT), minStep);

  // A tenth of a slider step is precise enough, where the median has more digits than that.
  const decimalCount = clip(1 - Math.floor(Math.log10(step)), 0, 100);
  const roundedInitialValue = isDate ? initialValue : clip(Number(initialValue.toFixed(decimalCount)), min, max);
  const field = createElement("input", {
    type: isDate ? dateType : "number",
    step: "any",
    value: formatValue(roundedInitialValue),
    autocomplete: "off",
  });
  const slider = createElement("input", {
    type: "range",
    min: Math.ceil(min / step) * step,
    max,
    step,
    value: initialValue,
    autocomplete: "off",
    ariaLabel: name,
  });
  const readValue = () => (isDate ? field.valueAsNumber / DAY : field.valueAsNumber);
  slider.oninput = () => (field.value = formatValue(slider.valueAsNumber));
  field.oninput = () => (slider.value = readValue());
  label.append(field, slider);
  return readValue;
}

const isDropped = ({ name }) => model.droppedInputs.includes(name);

/**
 * Add the controls for an input to the page, and return a function that reads its value.
 * @param {Input} input
 * @param {number} index The position of the input among all controls.
 */
function addControl(input, index) {
  const label = createElement("label", {}, createElement("bdi", {}, input.name));
  if (!isDropped(input)) byId(index < MAIN_INPUT_COUNT ? "main-inputs" : "more-inputs").append(label);
  return input.choices ? addChoiceControl(label, input) : addNumericControl(label, input);
}

/** Display a prediction, with more digits if its interval is narrow relative to its magnitude. */
function renderPrediction({ prediction, low, high }) {
  Object.assign(byId("answer").dataset, { prediction, low, high });
  if (!Number.isFinite(prediction)) {
    byId("prediction").textContent = "undefined";
    byId("interval").textContent = "An input is empty or invalid, or this combination of levels is not in the training data.";
    return;
  }
  const extraDigits = Math.ceil(Math.log10(Math.abs(prediction) / (high - low) || 1));
  const digits = Math.min(MAX_SIGNIFICANT_DIGITS, 3 + Math.max(0, extraDigits));
  const intervalText = `${model.levelText} prediction interval (contains ${model.levelText} of such rows): ${format(low, digits)} to ${format(high, digits)}.`;
  byId("prediction").textContent = format(prediction, digits);
  byId("interval").textContent = high > low ? intervalText : "";
}

function renderExtrapolationWarning(row) {
  const isOutOfRange = ({ name, min, max }) => row.get(name) < min || row.get(name) > max;
  const names = model.inputs.filter(isOutOfRange).map(({ name }) => name);
  const warning = `Extrapolation (outside the training range, so less reliable): ${names.join(", ")}.`;
  byId("extrapolation-warning").textContent = names.length > 0 ? warning : "";
}

const valueReaders = [...model.fixedEffects, ...model.inputs].map(addControl);

function updatePanel() {
  const values = valueReaders.map((readValue) => readValue());
  const fixedEffectLevels = values.slice(0, model.fixedEffects.length);
  const inputValues = values.slice(model.fixedEffects.length);
  const row = new Map(model.inputs.map(({ name }, index) => [name, inputValues[index]]));
  renderPrediction(predict(row, fixedEffectLevels));
  renderExtrapolationWarning(row);
}

byId("more").hidden = !byId("more-inputs").hasChildNodes();
if (model.asksForWeight) {
  const value = Number(model.meanWeight.toPrecision(3));
  const field = createElement("input", { id: "row-weight", type: "number", step: "any", min: 0, value, autocomplete: "off" });
  byId("main-inputs").append(createElement("label", {}, "Weight of the new row (initially the mean)", field));
}
byId("what-if").oninput = updatePanel;
updatePanel();
