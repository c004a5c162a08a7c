// Adding, moving and removing the points of an example dataset.
// All handlers are on the SVG element: its children are replaced on every render, which would end a touch on one of them.

const MOUSE_HIT_RADIUS_PIXELS = 10;
const TOUCH_HIT_RADIUS_PIXELS = 22;
const DRAG_THRESHOLD_PIXELS = 4;
// Increments of the R2 low-discrepancy sequence, which keep the points that the button adds apart.
const NEW_POINT_X_INCREMENT = 0.7549;
const NEW_POINT_Y_INCREMENT = 0.5698;

const scatterPlot = byId("points");
// The last press on a point. It outlives the release, so that the following click event does not add a point.
let drag = null;

function setPoints(points, selectedIndex, { isNewEdit = true } = {}) {
  const line = getUsableLine();
  if (isNewEdit) state.undoStack.push(state.points);
  state.points = points;
  state.selectedIndex = selectedIndex;
  byId("best").checked = true;
  rebuildProblem();
  updateLearningRateControls();
  resetRun(line);
}

function movePoint(index, { x, y }, options) {
  const point = { x: clamp(x, state.viewport.xRange), y: clamp(y, state.viewport.yRange) };
  setPoints(state.points.with(index, point), index, options);
}

function addPoint({ x, y }) {
  setPoints([...state.points, { x, y }], state.points.length);
}

function removeSelectedPoint() {
  if (state.selectedIndex === null || state.points.length <= MIN_POINT_COUNT) return;
  setPoints(state.points.toSpliced(state.selectedIndex, 1), null);
}

function undoEdits(editCount) {
  if (state.undoStack.length === 0) return;
  const [restoredPoints] = state.undoStack.splice(-editCount);
  setPoints(restoredPoints, null, { isNewEdit: false });
}

/** Return the index of the nearest editable point within the hit radius of a primary-button press, or null. */
function findPressedPoint(event) {
  if (!state.dataset.isEditable || event.button !== 0) return null;
  const distances = [...scatterPlot.querySelectorAll(".point")].map((marker) => {
    const { x, y, width, height } = marker.getBoundingClientRect();
    return Math.hypot(x + width / 2 - event.clientX, y + height / 2 - event.clientY);
  });
  const minDistance = Math.min(...distances);
  const hitRadius = event.pointerType === "mouse" ? MOUSE_HIT_RADIUS_PIXELS : TOUCH_HIT_RADIUS_PIXELS;
  return minDistance <= hitRadius ? distances.indexOf(minDistance) : null;
}

function endDrag() {
  if (drag) drag.isPressed = false;
}

function preventScrollDuringDrag(event) {
  if (drag) event.preventDefault();
}

scatterPlot.onpointerdown = (event) => {
  const index = findPressedPoint(event);
  if (index === null) {
    drag = null;
    return;
  }
  drag = { index, startX: event.clientX, startY: event.clientY, hasMoved: false, isPressed: true };
  scatterPlot.setPointerCapture(event.pointerId);
  scatterPlot.focus({ preventScroll: true });
  state.selectedIndex = index;
  renderPage();
};
scatterPlot.addEventListener("touchstart", preventScrollDuringDrag, { passive: false });
scatterPlot.onpointermove = (event) => {
  if (!drag?.isPressed) return;
  const distance = Math.hypot(event.clientX - drag.startX, event.clientY - drag.startY);
  if (!drag.hasMoved && distance < DRAG_THRESHOLD_PIXELS) return;
  movePoint(drag.index, getPointerPosition(scatterPlot, event, state.viewport), { isNewEdit: !drag.hasMoved });
  drag.hasMoved = true;
};
scatterPlot.onpointerup = endDrag;
scatterPlot.onpointercancel = endDrag;
scatterPlot.onclick = (event) => {
  const position = getPointerPosition(scatterPlot, event, state.viewport);
  if (state.dataset.isEditable && !drag && position.isInside) addPoint(position);
};
scatterPlot.onkeydown = (event) => {
  if (!state.dataset.isEditable) return;
  const displacement = consumeArrowKey(event, state.viewport);
  const point = state.points[state.selectedIndex];
  if (displacement && point) {
    movePoint(state.selectedIndex, { x: point.x + displacement.dx, y: point.y + displacement.dy });
  } else if (displacement || event.key === "Enter") {
    state.selectedIndex = state.selectedIndex === null ? 0 : (state.selectedIndex + 1) % state.points.length;
    renderPage();
  }
};
document.onkeydown = (event) => {
  if (event.target.matches("input[type=number], input[type=date]")) return;
  if (event.key === "Delete" || event.key === "Backspace") removeSelectedPoint();
  if (event.key === "z" && (event.ctrlKey || event.metaKey)) undoEdits(1);
};

/** Choose a coordinate in the central 80% of `range`. */
function chooseNewCoordinate(range, increment) {
  const fraction = ((state.undoStack.length + 1) * increment) % 1;
  return range[0] + (0.1 + 0.8 * fraction) * getSpan(range);
}

byId("add").onclick = () => {
  const x = chooseNewCoordinate(state.viewport.xRange, NEW_POINT_X_INCREMENT);
  const y = chooseNewCoordinate(state.viewport.yRange, NEW_POINT_Y_INCREMENT);
  addPoint({ x, y });
  scatterPlot.focus({ preventScroll: true });
};
byId("remove").onclick = removeSelectedPoint;
byId("undo").onclick = () => undoEdits(1);
byId("restore").onclick = () => undoEdits(state.undoStack.length);
