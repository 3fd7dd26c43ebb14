/** @file The result line of the current frame, and the playback controls below it. */
(() => {
  const timeInput = getElement("time"), playButton = getElement("play");

  /**
   * Returns the DOM properties of the result line.
   * @param {Segment} segment
   * @returns {{className: string, textContent: string}}
   */
  function describeSegment({ reason, label, score, frameIndex, isGap }) {
    const frameSuffix = isGap ? "" : ` (frame ${frameIndex})`;
    if (reason) return { className: "unassessed", textContent: `Not assessed: ${reason}${frameSuffix}` };
    return {
      className: isPositiveClass(label) ? "positive" : "",
      textContent: `Called ${label}, score ${score.toFixed(2)}${frameSuffix}`,
    };
  }

  /**
   * Updates the result line, the time input (unless it is being edited) and the play button.
   * @param {number} position
   */
  function renderControls(position) {
    Object.assign(getElement("frame-result"), describeSegment(recording.findSegment(position)));
    if (document.activeElement !== timeInput) Object.assign(timeInput, { value: formatTime(position, 3), ariaInvalid: false });
    Object.assign(playButton, { textContent: player.isPlaying() ? "Pause" : "Play", disabled: !player.isVideoAvailable() });
  }

  /** Seeks to the time in the input, or shows a validation message. */
  function seekToEnteredTime() {
    const time = parseTime(timeInput.value), isInvalid = time === null || time > recording.duration;
    timeInput.setCustomValidity(isInvalid ? `Type a time up to ${formatTime(recording.duration)}, such as 0:04.5.` : "");
    timeInput.ariaInvalid = isInvalid;
    if (!timeInput.reportValidity()) return;
    timeInput.blur();
    player.pauseAtTime(time);
  }

  player.addPositionListener(renderControls);
  playButton.onclick = player.togglePlayback;
  getElement("previous-frame").onclick = () => player.stepFrame(-1);
  getElement("next-frame").onclick = () => player.stepFrame(1);
  timeInput.onfocus = () => timeInput.select();
  timeInput.onchange = seekToEnteredTime;
})();
