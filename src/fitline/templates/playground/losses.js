// Loss functions, their gradients and their minimizers.

/**
 * @typedef {Object} Line The line ŷ = w·x + b.
 * @property {number} w Weight (slope).
 * @property {number} b Bias (intercept).
 *
 * @typedef {Object} Moments Taken about the means, or about zero if the model has no bias.
 * @property {number} xCenter Mean of x, or zero.
 * @property {number} xScale Root mean square of x about its center.
 * @property {number} yScale Root mean square of y about its center.
 * @property {Line} optimum The least-squares line.
 * @property {number} minCost Half the mean squared error of `optimum`.
 */

const HUBER_TUNING_CONSTANT = 1.345;
const NORMAL_MEDIAN_ABSOLUTE_DEVIATION = 0.6745;
const MIN_RELATIVE_HUBER_THRESHOLD = 1e-6;
const HUBER_ITERATIONS = 100;
const TERNARY_SEARCH_ITERATIONS = 60;
const RELATIVE_ROUNDING_ERROR = 1e-13;

const clamp = (value, [min, max]) => Math.max(min, Math.min(max, value));
const computeMean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const predict = ({ w, b }, x) => w * x + b;
const computeError = (line, { x, y }) => predict(line, x) - y;

function computeMedian(values) {
  const sorted = Float64Array.from(values).sort();
  const lowerIndex = Math.floor((sorted.length - 1) / 2);
  const upperIndex = Math.floor(sorted.length / 2);
  return (sorted[lowerIndex] + sorted[upperIndex]) / 2;
}

/** @returns {Moments} The weighted moments of `points`, with the weighted least-squares line. */
function computeMoments(points, hasBias, weights = points.map(() => 1)) {
  const computeWeightedMean = (getValue) =>
    computeMean(points.map((point, index) => weights[index] * getValue(point))) / computeMean(weights);
  const xCenter = hasBias ? computeWeightedMean(({ x }) => x) : 0;
  const yCenter = hasBias ? computeWeightedMean(({ y }) => y) : 0;
  const xVariance = computeWeightedMean(({ x }) => (x - xCenter) ** 2);
  const yVariance = computeWeightedMean(({ y }) => (y - yCenter) ** 2);
  const covariance = computeWeightedMean(({ x, y }) => (x - xCenter) * (y - yCenter));
  const w = xVariance ? covariance / xVariance : 0;
  return {
    xCenter,
    xScale: Math.sqrt(xVariance) || 1,
    yScale: Math.sqrt(yVariance) || 1,
    optimum: { w, b: yCenter - w * xCenter },
    minCost: Math.max(0, yVariance - w * covariance) / 2,
  };
}

/**
 * Minimize the mean absolute error by ternary search over the slope.
 * For a fixed slope the optimal bias is the median of y − w·x, and the resulting cost is convex in the slope.
 */
function fitLeastAbsoluteDeviations(points, hasBias, { optimum, xScale, yScale }) {
  const fitBias = (w) => ({ w, b: hasBias ? computeMedian(points.map(({ x, y }) => y - w * x)) : 0 });
  const computeCost = (line) => computeMean(points.map((point) => Math.abs(computeError(line, point))));
  const searchRadius = (100 * yScale) / xScale;
  let lower = optimum.w - searchRadius;
  let upper = optimum.w + searchRadius;
  for (let iteration = 0; iteration < TERNARY_SEARCH_ITERATIONS; iteration++) {
    const leftProbe = 0.55 * lower + 0.45 * upper;
    const rightProbe = 0.45 * lower + 0.55 * upper;
    if (computeCost(fitBias(leftProbe)) <= computeCost(fitBias(rightProbe))) upper = rightProbe;
    else lower = leftProbe;
  }
  return fitBias((lower + upper) / 2);
}

/** Minimize the Huber loss by iteratively reweighted least squares. As in fitline, the threshold is 1.345 robust SDs. */
function fitHuber(points, hasBias, { optimum, yScale }) {
  let line = optimum;
  let threshold;
  for (let iteration = 0; iteration < HUBER_ITERATIONS; iteration++) {
    const absoluteErrors = points.map((point) => Math.abs(computeError(line, point)));
    threshold = (HUBER_TUNING_CONSTANT * computeMedian(absoluteErrors)) / NORMAL_MEDIAN_ABSOLUTE_DEVIATION;
    threshold = Math.max(threshold, MIN_RELATIVE_HUBER_THRESHOLD * yScale);
    const weights = absoluteErrors.map((absoluteError) => Math.min(1, threshold / absoluteError));
    line = computeMoments(points, hasBias, weights).optimum;
  }
  return { line, threshold };
}

function fitRobustLines(points, hasBias, moments) {
  const { line, threshold } = fitHuber(points, hasBias, moments);
  return { absolute: fitLeastAbsoluteDeviations(points, hasBias, moments), huber: line, huberThreshold: threshold };
}

/** Return the value and the derivative of the named loss, as functions of the error ŷ − y. */
function createLossFunction(loss, huberThreshold) {
  if (loss === "squared") return { value: (error) => (error * error) / 2, derivative: (error) => error };
  if (loss === "absolute") return { value: Math.abs, derivative: Math.sign };
  return {
    value(error) {
      if (Math.abs(error) < huberThreshold) return (error * error) / 2;
      return huberThreshold * (Math.abs(error) - huberThreshold / 2);
    },
    derivative: (error) => clamp(error, [-huberThreshold, huberThreshold]),
  };
}

/**
 * Create the problem of minimizing the mean loss over `points`.
 * Its gradients are with respect to the standardized parameters v = w·xScale and c = b + w·xCenter.
 *
 * @param {"squared"|"absolute"|"huber"} loss
 * @param {?Object} fullData If `points` is a sample: the `moments` and the `robustLines` of all rows.
 */
function createProblem(points, hasBias, loss, fullData) {
  const moments = fullData?.moments ?? computeMoments(points, hasBias);
  const { xCenter, xScale, yScale } = moments;
  const { absolute, huber, huberThreshold } = fullData?.robustLines ?? fitRobustLines(points, hasBias, moments);
  const optimalLines = { squared: moments.optimum, absolute, huber };
  const optimum = optimalLines[loss];
  const lossFunction = createLossFunction(loss, Math.max(huberThreshold, MIN_RELATIVE_HUBER_THRESHOLD * yScale));
  const isSquared = loss === "squared";

  function computeSampleGradient(line, sample) {
    const computeDerivative = (point) => lossFunction.derivative(computeError(line, point));
    const slopeGradient = computeMean(sample.map((point) => (computeDerivative(point) * (point.x - xCenter)) / xScale));
    const biasGradient = hasBias ? computeMean(sample.map(computeDerivative)) : 0;
    return [slopeGradient, biasGradient];
  }

  // In standardized parameters the squared loss has the identity as its Hessian, so this is also its gradient.
  function computeOffsetFromOptimum(line) {
    const slopeOffset = line.w - optimum.w;
    return [slopeOffset * xScale, line.b - optimum.b + slopeOffset * xCenter];
  }

  function computeCost(line) {
    if (isSquared) return moments.minCost + Math.hypot(...computeOffsetFromOptimum(line)) ** 2 / 2;
    const [slopeOffset, biasOffset] = computeOffsetFromOptimum(line);
    const correction = samplingCorrection[0] * slopeOffset + samplingCorrection[1] * biasOffset;
    return computeMean(points.map((point) => lossFunction.value(computeError(line, point)))) - correction;
  }

  // Subtracting the sample's gradient at the optimum of all rows moves the sample's minimum to that optimum.
  const samplingCorrection = fullData ? computeSampleGradient(optimum, points) : [0, 0];
  const roundingTolerance = RELATIVE_ROUNDING_ERROR * Math.abs(lossFunction.derivative(yScale));

  /** Compute the gradient over `batch`, or over all rows if `batch` is undefined. */
  function computeGradient(line, batch) {
    if (isSquared && !batch) return computeOffsetFromOptimum(line);
    return computeSampleGradient(line, batch ?? points)
      .map((component, index) => component - samplingCorrection[index])
      .map((component) => (Math.abs(component) < roundingTolerance ? 0 : component));
  }

  return {
    xCenter,
    xScale,
    yScale,
    hasBias,
    loss,
    huberThreshold,
    optimalLines,
    optimum,
    minCost: computeCost(optimum),
    computeCost,
    computeGradient,
  };
}
