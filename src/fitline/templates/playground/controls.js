// Event handlers of the controls other than point editing, and page initialization.

const FRAME_INTERVAL_MILLISECONDS = 70;

function handleParameterInput(parameterName, { target }) {
  if (Number.isFinite(target.valueAsNumber)) setInitialLine({ ...getUsableLine(), [parameterName]: target.valueAsNumber });
}

function handleProblemChange() {
  rebuildProblem();
  updateLearningRateControls();
  resetRun(state.initialLine);
}

for (const name of ["w", "b"]) {
  for (const id of [name, `${name}-slider`]) byId(id).oninput = (event) => handleParameterInput(name, event);
}
for (const id of ["best", "residuals", "prediction-input", "schedule"]) byId(id).oninput = renderPage;
byId("rate-slider").oninput = ({ target }) => {
  byId("rate").value = roundToDigits(10 ** target.valueAsNumber, 2);
  state.hasCustomLearningRate = true;
  renderPage();
};
byId("rate").oninput = () => {
  state.hasCustomLearningRate = true;
  updateLearningRateControls();
  renderPage();
};
byId("standardize").oninput = handleProblemChange;
byId("loss").oninput = handleProblemChange;
byId("step").onclick = () => {
  pauseRun();
  restartEndedRun();
  takeStep();
  renderPage();
};
byId("run").onclick = () => {
  if (state.timer) {
    pauseRun();
  } else {
    restartEndedRun();
    state.timer = setInterval(advanceAnimation, FRAME_INTERVAL_MILLISECONDS);
  }
  renderPage();
};
byId("reset").onclick = () => resetRun(state.initialLine);
byId("batch").oninput = () => resetRun(state.initialLine);
byId("dataset").oninput = loadSelectedDataset;
byId("feature").oninput = loadSelectedFeature;

byId("contours").onclick = (event) => {
  const axes = getCostAxes(state, readSettings().standardize);
  const { x, y, isInside } = getPointerPosition(byId("contours"), event, axes);
  if (isInside) setInitialLine(axes.toLine([x, y]));
};
byId("contours").onkeydown = (event) => {
  const axes = getCostAxes(state, readSettings().standardize);
  const displacement = consumeArrowKey(event, axes);
  if (!displacement) return;
  const [x, y] = axes.toPosition(getUsableLine());
  setInitialLine(axes.toLine([clamp(x + displacement.dx, axes.xRange), clamp(y + displacement.dy, axes.yRange)]));
};

// The form has autocomplete off. Otherwise, back navigation would restore control values that do not match `state`.
byId("dataset").replaceChildren(...datasets.map(({ name }) => new Option(name)));
byId("dataset-label").hidden = datasets.length < 2;
loadSelectedDataset();
