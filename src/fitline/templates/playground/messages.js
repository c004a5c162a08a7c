// The text that the page displays: equations, the run status and the calculation of a step.

function formatEquation({ w, b }, { hasBias, xCenter, xScale }) {
  // Where x is far from zero, w·x and b nearly cancel, so both need more than the usual 4 digits.
  const canceledDigits = Math.max(0, Math.round(Math.log10(Math.abs(xCenter) / xScale || 1)));
  const digits = Math.min(10, 4 + canceledDigits);
  const slopeText = `ŷ = ${format(w, digits)}·x`;
  if (!hasBias) return slopeText;
  return `${slopeText} ${b < 0 ? "−" : "+"} ${format(Math.abs(b), digits)}`;
}

function describeCost({ loss, huberThreshold }, isSampled) {
  const formulas = {
    squared: "(ŷ − y)² / 2",
    absolute: "|ŷ − y|",
    huber: `the Huber loss: (ŷ − y)² / 2 for errors up to ${format(huberThreshold, 3)}, and linear for larger errors`,
  };
  const scope = isSampled && loss !== "squared" ? ", over the plotted sample, and corrected to have the minimum of all rows" : "";
  return `The cost J is the mean of ${formulas[loss]}${scope}.`;
}

function describeReadyRun({ problem, settings, stabilityLimit }) {
  const message = "Ready. Each step subtracts the learning rate times the gradient from the parameters.";
  const isUnstable = problem.loss === "squared" && settings.schedule === "constant" && settings.learningRate >= stabilityLimit;
  if (!isUnstable) return message;
  return `${message} This learning rate is not below the stability limit of ${format(stabilityLimit, 3)}: run it to see the effect.`;
}

function recommendSpeedup({ history, settings, stabilityLimit }) {
  if (settings.standardize || history.at(-1).step.learningRate < stabilityLimit / 5) {
    return `Increase the learning rate${settings.schedule === "inverse" ? ", or use a constant schedule" : ""}.`;
  }
  return "The cost is ill-conditioned (far steeper in one direction than the other), so any stable learning rate is slow. Standardize x.";
}

function describeFluctuation({ settings }) {
  const effect = settings.schedule === "inverse" ? "The decaying learning rate is reducing this." : "A decaying learning rate reduces this.";
  return `Fluctuating: each mini-batch has a different gradient, so the cost rises and falls. ${effect}`;
}

function describeOvershooting({ problem, history, settings }) {
  const message = "Overshooting: a step passes the minimum, and the next step reverses direction.";
  if (settings.schedule === "inverse") return `${message} The decaying learning rate damps the oscillation.`;
  if (problem.loss === "absolute") {
    return `${message} The gradient of this loss does not shrink near the minimum, so use a decaying learning rate.`;
  }
  const hasCostDecreased = history.at(-1).cost < history.at(-2).cost * (1 - 1e-12);
  if (hasCostDecreased) return `${message} The cost still decreases at each step.`;
  return `${message} The cost does not decrease. Reduce the learning rate.`;
}

function recommendAfterStepLimit(run) {
  const { problem, history, settings, stabilityLimit } = run;
  if (settings.batchSize || problem.loss === "absolute") {
    return settings.schedule === "inverse" ? "Try another learning rate." : "Try a decaying schedule or another learning rate.";
  }
  if (history.at(-1).step.learningRate >= stabilityLimit) return "Reduce the learning rate.";
  return recommendSpeedup(run);
}

function describeDivergence({ history, stabilityLimit }) {
  const steps = history.flatMap(({ step }) => step ?? []);
  const { learningRate, batch } = steps.reduce((largest, step) => (step.learningRate > largest.learningRate ? step : largest));
  const cause =
    learningRate > stabilityLimit || !batch
      ? `The learning rate ${format(learningRate)} was above the stability limit of ${format(stabilityLimit, 3)}`
      : `A mini-batch of size ${batch.length} can have a higher curvature than the full data`;
  return `Diverged. ${cause}: each step overshot the minimum and increased the cost. Reduce the learning rate and run again.`;
}

const STATUS_MESSAGE_BUILDERS = {
  ready: describeReadyRun,
  descending: () => "Descending: the cost is decreasing.",
  slow: (run) => `Slow convergence: each step removes less than 1% of the cost above the minimum. ${recommendSpeedup(run)}`,
  fluctuating: describeFluctuation,
  overshooting: describeOvershooting,
  converged: ({ history }) =>
    history.length > 1 ? "Converged: the cost is at its minimum, so this is the best-fit line." : "This is the best-fit line.",
  "step-limit": (run) =>
    `Step limit reached: no convergence in ${format(MAX_STEPS, 9)} steps. ${recommendAfterStepLimit(run)} Run continues from here.`,
  diverged: describeDivergence,
};

/** Return the run's status and message. They describe the settings of the last step, even if the controls have changed since. */
function describeRun(problem, history, currentSettings) {
  if (!hasValidLearningRate(currentSettings)) {
    const message = "The learning rate must be positive: at zero the line does not change, and below zero the cost increases.";
    return { runStatus: "invalid", message };
  }
  const runStatus = classifyRun(problem, history);
  const settings = history.at(-1).step?.settings ?? currentSettings;
  const stabilityLimit = computeStabilityLimit(problem, settings.standardize);
  return { runStatus, message: STATUS_MESSAGE_BUILDERS[runStatus]({ problem, history, settings, stabilityLimit }) };
}

const formatResult = (value) => format(value, 6);
const formatOperand = (value) => (value < 0 ? `(${formatResult(value)})` : formatResult(value));

function describeErrorTerm({ loss, huberThreshold }, batch, isSampled) {
  const definitions = {
    squared: "ŷ − y",
    absolute: "the sign of ŷ − y",
    huber: `ŷ − y clipped to ±${format(huberThreshold)}`,
  };
  let scope = batch ? `this mini-batch of ${batch.length}` : "the rows";
  if (isSampled && (batch || loss !== "squared")) scope += ", corrected for the rows outside the sample";
  return `e is ${definitions[loss]}, and means are over ${scope}`;
}

/** Return the calculation of the step that produced `iterate`, as lines that a learner can verify with a calculator. */
function formatStepCalculation(problem, iterate, isSampled) {
  const { settings, epoch, batch, learningRate, oldParameters, gradient, newParameters } = iterate.step;
  const centerText = formatOperand(problem.xCenter);
  const scaleText = formatOperand(problem.xScale);
  const rateText = formatOperand(learningRate);
  const textLines = [];

  function addUpdate(index, parameterName, gradientTerm) {
    const update = `${formatResult(oldParameters[index])} − ${rateText} × ${formatOperand(gradient[index])}`;
    textLines.push(`∂J/∂${parameterName} = mean of ${gradientTerm} = ${formatResult(gradient[index])}`);
    textLines.push(`${parameterName} ← ${update} = ${formatResult(newParameters[index])}`);
  }

  if (settings.standardize) {
    textLines.push(problem.hasBias ? `z = (x − ${centerText}) / ${scaleText}, and ŷ = v·z + c` : `z = x / ${scaleText}, and ŷ = v·z`);
  }
  if (settings.schedule === "inverse") {
    textLines.push(`learning rate = ${formatOperand(settings.learningRate)} / (1 + ${LEARNING_RATE_DECAY} × ${epoch}) = ${rateText}`);
  }
  textLines.push(describeErrorTerm(problem, batch, isSampled));
  if (settings.standardize) {
    addUpdate(0, "v", "e·z");
    if (problem.hasBias) addUpdate(1, "c", "e");
    textLines.push(`w = v / ${scaleText} = ${formatResult(iterate.w)}`);
    if (problem.hasBias) textLines.push(`b = c − w × ${centerText} = ${formatResult(iterate.b)}`);
  } else {
    addUpdate(0, "w", "e·x");
    if (problem.hasBias) addUpdate(1, "b", "e");
  }
  return textLines;
}

function describeData(dataset, feature, pointCount) {
  if (dataset.isEditable) return "The data is synthetic. Drag a point, or click the chart to add one.";
  const sampleNote = feature.rowCount > pointCount ? `, of which ${pointCount} are plotted` : "";
  const dateNote = feature.isDate ? " x is days since 1970-01-01." : "";
  const omittedText = dataset.omittedNames.slice(0, 8).join(", ") + (dataset.omittedNames.length > 8 ? ", …" : "");
  const omittedNote = omittedText && ` Not offered (text, constant, an identifier, or not among the best 30): ${omittedText}.`;
  return `${format(feature.rowCount, 12)} rows have both columns${sampleNote}.${dateNote}${omittedNote}`;
}
