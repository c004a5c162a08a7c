// Gradient descent steps, and the classification of a run.

/**
 * @typedef {Object} Iterate A `Line` that gradient descent has visited.
 * @property {number} cost
 * @property {Object} [step] The operands of the update that produced it. The initial line has none.
 */

const MAX_STEPS = 20000;
const LEARNING_RATE_DECAY = 0.1;
const RECENT_STEP_COUNT = 20;
const DIVERGENCE_FACTOR = 1e6;
const FULL_BATCH_TOLERANCES = { squared: 1e-8, huber: 1e-7, absolute: 1e-4 };
const MINI_BATCH_TOLERANCE = 1e-4;
const SLOPE_TOLERANCE = 0.01;
const MIN_STANDARDIZED_SLOPE = 1e-3;
const MIN_RELATIVE_COST = 1e-6;
const SLOW_PROGRESS_PER_STEP = 0.01;
const MIN_STEPS_TO_MEASURE_PROGRESS = 5;

/**
 * Return the conversions for the two parameters that gradient descent updates: [w, b] or, if `standardize` is set,
 * [v, c], the slope per SD of x and the prediction at the mean of x. `convertGradient` takes a gradient in [v, c].
 */
function getParameterization({ xCenter, xScale }, standardize) {
  if (standardize) {
    return {
      toParameters: ({ w, b }) => [w * xScale, b + w * xCenter],
      toLine: ([v, c]) => ({ w: v / xScale, b: c - (v / xScale) * xCenter }),
      convertGradient: (gradient) => gradient,
    };
  }
  return {
    toParameters: ({ w, b }) => [w, b],
    toLine: ([w, b]) => ({ w, b }),
    convertGradient: ([slopeGradient, biasGradient]) => [slopeGradient * xScale + biasGradient * xCenter, biasGradient],
  };
}

/** Compute the learning rate above which descent diverges: 2 / (largest eigenvalue of the squared loss's Hessian). */
function computeStabilityLimit({ xCenter, xScale, hasBias }, standardize) {
  if (standardize) return 2;
  const biasCurvature = hasBias ? 1 : 0;
  const halfTrace = (biasCurvature + xCenter ** 2 + xScale ** 2) / 2;
  const determinant = hasBias ? xScale ** 2 : 0;
  return 2 / (halfTrace + Math.sqrt(Math.max(0, halfTrace ** 2 - determinant)));
}

/** Yield mini-batches indefinitely, reshuffling in each epoch. The seed is fixed, so runs are reproducible. */
function* generateBatches(points, batchSize) {
  // The MINSTD linear congruential generator.
  const multiplier = 48271;
  const modulus = 2147483647;
  let randomState = 12345;
  function drawUniform() {
    randomState = (randomState * multiplier) % modulus;
    return randomState / modulus;
  }
  for (let epoch = 0; ; epoch++) {
    const shuffled = points
      .map((point) => ({ point, sortKey: drawUniform() }))
      .sort((left, right) => left.sortKey - right.sortKey)
      .map(({ point }) => point);
    for (let start = 0; start < shuffled.length; start += batchSize) {
      yield { epoch, batch: shuffled.slice(start, start + batchSize) };
    }
  }
}

/** @returns {Iterate} The result of one step from `line`. An undefined `batch` means all rows. */
function computeNextIterate(problem, line, settings, { epoch, batch }) {
  const { toParameters, toLine, convertGradient } = getParameterization(problem, settings.standardize);
  let learningRate = settings.learningRate;
  if (settings.schedule === "inverse") learningRate /= 1 + LEARNING_RATE_DECAY * epoch;
  const oldParameters = toParameters(line);
  const gradient = convertGradient(problem.computeGradient(line, batch));
  const newParameters = oldParameters.map((value, index) => value - learningRate * gradient[index]);
  const nextLine = toLine(newParameters);
  const step = { settings, epoch, batch, learningRate, oldParameters, gradient, newParameters };
  return { ...nextLine, cost: problem.computeCost(nextLine), step };
}

/** Return whether the last step increased the cost or reversed the direction of the step before it. */
function hasOvershot(history) {
  const current = history.at(-1);
  const previous = history.at(-2);
  if (current.cost > previous.cost) return true;
  if (!previous.step) return false;
  const gradient = current.step.gradient;
  const previousGradient = previous.step.gradient;
  return previousGradient[0] * gradient[0] + previousGradient[1] * gradient[1] < 0;
}

/**
 * @param {Iterate[]} history Every iterate of the run, starting with the initial line.
 * @returns {"diverged"|"converged"|"step-limit"|"ready"|"fluctuating"|"overshooting"|"slow"|"descending"}
 */
function classifyRun(problem, history) {
  const { minCost, optimum, xScale, yScale, loss } = problem;
  const current = history.at(-1);
  const recent = history.slice(-(RECENT_STEP_COUNT + 1));
  const isMiniBatch = Boolean(current.step?.batch);
  const costScale = loss === "absolute" ? yScale : yScale ** 2;

  if (Number.isNaN(current.cost) || current.cost > DIVERGENCE_FACTOR * Math.max(history[0].cost, costScale)) return "diverged";

  const relativeTolerance = isMiniBatch ? MINI_BATCH_TOLERANCE : FULL_BATCH_TOLERANCES[loss];
  const tolerance = relativeTolerance * Math.max(minCost, MIN_RELATIVE_COST * costScale);
  const testedIterates = isMiniBatch ? recent : [current];
  // With a weak feature, a line can have nearly the minimum cost and a very different slope.
  const slopeTolerance = SLOPE_TOLERANCE * Math.max(Math.abs(optimum.w), (MIN_STANDARDIZED_SLOPE * yScale) / xScale);
  const hasOptimalSlope = Math.abs(current.w - optimum.w) <= slopeTolerance || current.cost <= minCost * (1 + 1e-12);
  if (hasOptimalSlope && testedIterates.every(({ cost }) => cost - minCost <= tolerance)) return "converged";
  if (history.length > MAX_STEPS) return "step-limit";
  if (!current.step) return "ready";

  const costIncreaseCount = recent.filter(({ cost }, index) => index > 0 && cost > recent[index - 1].cost).length;
  if (isMiniBatch && costIncreaseCount > 1) return "fluctuating";
  if (!isMiniBatch && hasOvershot(history)) return "overshooting";

  const remainingFraction = (current.cost - minCost) / (recent[0].cost - minCost);
  const progressPerStep = (1 - remainingFraction) / (recent.length - 1);
  const isSlow = history.length > MIN_STEPS_TO_MEASURE_PROGRESS && progressPerStep < SLOW_PROGRESS_PER_STEP;
  return isSlow ? "slow" : "descending";
}

const hasEnded = (runStatus) => ["diverged", "converged", "step-limit"].includes(runStatus);
