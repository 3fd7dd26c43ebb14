/** @file The controls that agree or disagree with the current event, mark any time range, and undo a change. */
(() => {
  const { events } = recording;
  const startInput = getElement("range-start"), endInput = getElement("range-end");
  const rangeLabelSelect = getElement("range-label"), correctedLabelSelect = getElement("corrected-label");
  let renderedStateKey;

  /** Returns the event at the player's position, or undefined. */
  const getCurrentEvent = () => recording.findEvent(player.getPosition());
  /** Returns the last event that ends at or before the player's position, or undefined. */
  const getPreviousEvent = () => events.findLast(event => event.end <= player.getPosition());
  /** Returns the first event that starts after the player's position, or undefined. */
  const getNextEvent = () => events.find(event => event.start > player.getPosition());
  /** Marks `range` with the class `label`. */
  const addMark = (range, label) => markStore.recordChange(`${formatRange(range)} as ${label}`, [{ ...range, label }]);
  /** Returns whether all of `event` is marked with a class other than the predicted one. */
  const hasDisagreement = event => ![undefined, event.label].includes(markStore.getEventMarks(event).label);
  /** Returns the classes other than the predicted class of `event`, which may be undefined. */
  const getOtherClasses = event => reviewData.classes.filter(className => className !== event?.label);
  /** Creates an option for each of `classNames`, with `selectedClass` selected. */
  const createClassOptions = (classNames, selectedClass) => (
    classNames.map(className => new Option(className, className, false, className === selectedClass))
  );

  /** Updates the panel of the current event. */
  function renderEventPanel() {
    const event = getCurrentEvent(), markedLabel = event && markStore.getEventMarks(event).label;
    getElement("event-heading").textContent = event ? `Event ${event.number} of ${events.length}` : "No event at this moment";
    getElement("event-description").textContent = event
      ? `${formatRange(event)}, called ${event.label}`
      : "If the model is wrong, mark it below.";
    getElement("agree").ariaPressed = Boolean(event && markedLabel === event.label);
    getElement("disagree").ariaPressed = Boolean(event && hasDisagreement(event));
    getElement("agree").disabled = getElement("disagree").disabled = !event;
    getElement("play-event").disabled = !event || !player.isVideoAvailable();
    getElement("previous-event").disabled = !getPreviousEvent();
    getElement("next-event").disabled = !getNextEvent();
    getElement("correction").hidden = !event || !hasDisagreement(event) || reviewData.classes.length < 3;
    correctedLabelSelect.replaceChildren(...createClassOptions(getOtherClasses(event), markedLabel));
  }

  /** Updates the undo button, and the description of the change that it would undo. */
  function renderUndoControls() {
    getElement("undo").disabled = !markStore.getLastChange();
    getElement("undo-description").textContent = markStore.getLastChange()?.description ?? "";
  }

  /** Marks the current event with another class, preferably a negative one, unless it already has such a mark. */
  function disagreeWithEvent() {
    const event = getCurrentEvent(), otherClasses = getOtherClasses(event);
    if (hasDisagreement(event)) return;
    // A model may have no negative class.
    addMark(event, otherClasses.find(className => !isPositiveClass(className)) ?? otherClasses[0]);
  }

  /**
   * Formats a boundary of the current frame for a range input. In a gap, it formats the position itself.
   * @param {"start"|"end"} boundary
   * @returns {string}
   */
  function formatFrameBoundary(boundary) {
    const position = player.getPosition(), segment = recording.findSegment(position);
    return formatTime(segment.isGap ? position : segment[boundary], 3);
  }

  /** Marks the range in the inputs with the selected class, or shows why the range is invalid. */
  function markEnteredRange() {
    const start = parseTime(startInput.value), end = parseTime(endInput.value);
    if (start === null || end === null) {
      return showStatus("Give the stretch a start and an end, such as 0:04.5.", { isError: true });
    }
    if (end <= start) return showStatus("The stretch must end after it starts.", { isError: true });
    const range = { start, end: Math.min(end, recording.duration) };
    if (!recording.hasFramesInRange(range)) return showStatus("The recording has no frame in that stretch.", { isError: true });
    addMark(range, rangeLabelSelect.value);
  }

  /**
   * Undoes the last change. A double click undoes only one.
   * @param {MouseEvent} clickEvent
   */
  function undoLastChange(clickEvent) {
    if (clickEvent.detail > 1) return;
    const change = markStore.getLastChange();
    markStore.undoChange(change);
    showStatus(`Undone: ${change.description}.`);
  }

  getElement("agree").onclick = () => addMark(getCurrentEvent(), getCurrentEvent().label);
  getElement("disagree").onclick = disagreeWithEvent;
  correctedLabelSelect.onchange = () => addMark(getCurrentEvent(), correctedLabelSelect.value);
  getElement("previous-event").onclick = () => player.pauseAtTime(getPreviousEvent().peakTime);
  getElement("next-event").onclick = () => player.pauseAtTime(getNextEvent().peakTime);
  getElement("play-event").onclick = () => player.playRange(getCurrentEvent().start, getCurrentEvent().end);
  getElement("set-range-start").onclick = () => { startInput.value = formatFrameBoundary("start"); };
  getElement("set-range-end").onclick = () => { endInput.value = formatFrameBoundary("end"); };
  rangeLabelSelect.append(...createClassOptions(reviewData.classes, reviewData.positiveClasses[0]));
  getElement("mark-range").onclick = markEnteredRange;
  getElement("undo").onclick = undoLastChange;

  // The position changes on every animation frame, so the panel is only rendered when its content can differ.
  player.addPositionListener(() => {
    const stateKey = [getCurrentEvent()?.number, getPreviousEvent()?.number, player.isVideoAvailable()].join();
    if (stateKey !== renderedStateKey) renderEventPanel();
    renderedStateKey = stateKey;
  });
  markStore.addChangeListener(renderEventPanel);
  markStore.addChangeListener(renderUndoControls);
  renderUndoControls();
})();
