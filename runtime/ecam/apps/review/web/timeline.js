/**
 * @file The timeline: a chart of the smoothed score, with events above it and marks below it.
 *
 * It shows the whole recording or, when zoomed in, a range around the playhead.
 */
(() => {
  // Vertical positions and sizes, in CSS pixels.
  const PLOT_TOP = 20, PLOT_BOTTOM = 60, MARKS_TOP = 62, AXIS_TOP = 68, CHART_HEIGHT = 84;
  const PRINT_WIDTH_PX = 680, MIN_TICK_SPACING_PX = 70, MIN_MARK_WIDTH_PX = 4;
  const TICK_INTERVALS_MS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600].map(seconds => 1000 * seconds);
  const HOUR_MS = 3.6e6, MIN_VISIBLE_DURATION_MS = 2000, ZOOM_FACTOR = 4;

  const timeline = getElement("timeline"), chart = getElement("chart"), eventBands = getElement("event-bands");
  let visibleStart = 0, visibleDuration = recording.duration, chartWidth = 1, isPrinting = false;

  /** Converts `time` to a horizontal position in pixels. */
  const convertTimeToX = time => chartWidth * (time - visibleStart) / visibleDuration;
  /** Converts `score`, from 0 to 1, to a vertical position in pixels. */
  const convertScoreToY = score => PLOT_BOTTOM - 1 - (PLOT_BOTTOM - PLOT_TOP - 2) * score;
  /** Returns whether a time range overlaps the visible range. */
  const isVisible = ({ start, end }) => start < visibleStart + visibleDuration && end > visibleStart;
  /** Formats `x`, in pixels, as a CSS percentage of the chart's width. */
  const formatPercentage = x => `${100 * x / chartWidth}%`;

  /**
   * Creates an SVG element.
   * @param {string} tagName
   * @param {string} className
   * @param {object} attributes
   * @param {string} [text]
   * @returns {SVGElement}
   */
  function createSvgElement(tagName, className, attributes, text = "") {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tagName);
    for (const [name, value] of Object.entries({ class: className, ...attributes })) element.setAttribute(name, value);
    element.textContent = text;
    return element;
  }

  /**
   * Creates one path with a rectangle for each visible range.
   * @param {string} className
   * @param {TimeRange[]} ranges
   * @param {number} top - In pixels.
   * @param {number} height - In pixels.
   * @param {number} minWidth - In pixels.
   * @returns {SVGElement}
   */
  function createRangePath(className, ranges, top, height, minWidth) {
    const rectangles = ranges.filter(isVisible).map(({ start, end }) => {
      const left = convertTimeToX(start), width = Math.max(minWidth, convertTimeToX(end) - left);
      return `M${left} ${top}v${height}h${width}v${-height}z`;
    });
    return createSvgElement("path", className, { d: rectangles.join("") });
  }

  /**
   * Creates the line through the maximum smoothed score of each pixel column.
   *
   * The line is interrupted at each unassessed range that is at least one pixel wide.
   * @returns {SVGElement}
   */
  function createScorePath() {
    const lineBreaks = recording.unassessedRanges.filter(({ start, end }) => convertTimeToX(end) - convertTimeToX(start) >= 1);
    const firstFrameIndex = Math.max(0, recording.findFrameIndex(visibleStart));
    const lastFrameIndex = recording.findFrameIndex(visibleStart + visibleDuration);
    const points = [];
    let breakIndex = 0;
    for (let frameIndex = firstFrameIndex; frameIndex <= lastFrameIndex; frameIndex++) {
      const score = recording.getSmoothedScore(frameIndex);
      if (score === null) continue;
      const time = recording.frameTimes[frameIndex], x = Math.round(convertTimeToX(time));
      const previousBreakIndex = breakIndex, previousPoint = points.at(-1);
      while (lineBreaks[breakIndex]?.start < time) breakIndex++;
      const isConnected = previousPoint && breakIndex === previousBreakIndex;
      if (isConnected && previousPoint.x === x) previousPoint.score = Math.max(previousPoint.score, score);
      else points.push({ x, score, isConnected });
    }
    // "h0" with a round line cap makes an isolated point visible.
    const commands = points.map(({ x, score, isConnected }) => `${isConnected ? "L" : "M"}${x} ${convertScoreToY(score).toFixed(1)}h0`);
    return createSvgElement("path", "score-line", { d: commands.join("") });
  }

  /**
   * Creates the ticks and labels of the time axis.
   * @returns {SVGElement[]}
   */
  function createAxisTicks() {
    const minInterval = visibleDuration * MIN_TICK_SPACING_PX / chartWidth;
    const interval = TICK_INTERVALS_MS.find(candidate => candidate >= minInterval) ?? Math.ceil(minInterval / HOUR_MS) * HOUR_MS;
    const elements = [];
    for (let time = Math.ceil(visibleStart / interval) * interval; time <= visibleStart + visibleDuration; time += interval) {
      const x = convertTimeToX(time), anchor = x < 25 ? "start" : x > chartWidth - 25 ? "end" : "middle";
      const label = formatTime(time, interval < 1000 ? 1 : 0);
      elements.push(createSvgElement("path", "tick", { d: `M${x} ${AXIS_TOP}v4` }));
      elements.push(createSvgElement("text", "", { x, y: CHART_HEIGHT - 2, "text-anchor": anchor }, label));
    }
    return elements;
  }

  /**
   * Creates the button that spans an event, and seeks to its highest-scoring frame.
   * @param {RecordingEvent} event
   * @returns {HTMLElement}
   */
  function createEventBand(event) {
    const left = Math.max(0, convertTimeToX(event.start)), right = Math.min(chartWidth, convertTimeToX(event.end));
    const title = `Event ${event.number}, ${formatRange(event)}`;
    const button = createElement("button", { className: "event", title, ariaLabel: title, value: event.number, tabIndex: -1 });
    Object.assign(button.style, { left: formatPercentage((left + right) / 2), width: formatPercentage(right - left) });
    button.onclick = () => player.pauseAtTime(event.peakTime);
    return button;
  }

  /** Redraws the chart, the event bands, the zoom buttons and the playhead. */
  function renderTimeline() {
    chartWidth = isPrinting ? PRINT_WIDTH_PX : timeline.clientWidth || chartWidth;
    const positiveMarks = markStore.getMarks().filter(mark => isPositiveClass(mark.label));
    const negativeMarks = markStore.getMarks().filter(mark => !isPositiveClass(mark.label));
    chart.setAttribute("viewBox", `0 0 ${chartWidth} ${CHART_HEIGHT}`);
    chart.replaceChildren(
      createSvgElement("rect", "chart-background", { width: chartWidth, height: AXIS_TOP }),
      createRangePath("gap", recording.unassessedRanges, PLOT_TOP, PLOT_BOTTOM - PLOT_TOP, 0),
      createSvgElement("path", "threshold", { d: `M0 ${convertScoreToY(reviewData.threshold)}h${chartWidth}` }),
      createScorePath(),
      createRangePath("mark", negativeMarks, MARKS_TOP, AXIS_TOP - MARKS_TOP, MIN_MARK_WIDTH_PX),
      createRangePath("mark positive", positiveMarks, MARKS_TOP, AXIS_TOP - MARKS_TOP, MIN_MARK_WIDTH_PX),
      ...createAxisTicks(),
    );
    eventBands.replaceChildren(...recording.events.filter(isVisible).map(createEventBand));
    getElement("zoom-in").disabled = visibleDuration / ZOOM_FACTOR < MIN_VISIBLE_DURATION_MS;
    getElement("zoom-out").disabled = visibleDuration === recording.duration;
    updatePlayhead();
  }

  /** Moves the playhead to the player's position, and highlights the band of the event there. */
  function updatePlayhead() {
    const position = player.getPosition();
    getElement("playhead").style.left = formatPercentage(convertTimeToX(position));
    eventBands.querySelector(".current")?.classList.remove("current");
    eventBands.querySelector(`[value="${recording.findEvent(position)?.number}"]`)?.classList.add("current");
  }

  /**
   * Sets the zoom level, centers the visible range on the playhead as far as possible, and redraws.
   * @param {number} duration - It is limited to that of the recording.
   */
  function setVisibleDuration(duration) {
    visibleDuration = Math.min(recording.duration, duration);
    visibleStart = Math.max(0, Math.min(recording.duration - visibleDuration, player.getPosition() - visibleDuration / 2));
    renderTimeline();
  }

  /**
   * Seeks to the time under the pointer.
   * @param {PointerEvent} pointerEvent
   */
  function seekToPointer(pointerEvent) {
    const x = Math.max(0, Math.min(chartWidth, pointerEvent.clientX - timeline.getBoundingClientRect().left));
    player.seekToTime(Math.round(visibleStart + visibleDuration * x / chartWidth));
  }

  chart.onpointerdown = pointerEvent => { chart.setPointerCapture(pointerEvent.pointerId); seekToPointer(pointerEvent); };
  chart.onpointermove = pointerEvent => { if (chart.hasPointerCapture(pointerEvent.pointerId)) seekToPointer(pointerEvent); };
  getElement("zoom-in").onclick = () => setVisibleDuration(visibleDuration / ZOOM_FACTOR);
  getElement("zoom-out").onclick = () => setVisibleDuration(visibleDuration * ZOOM_FACTOR);
  player.addPositionListener(position => {
    if (position < visibleStart || position > visibleStart + visibleDuration) setVisibleDuration(visibleDuration);
    else updatePlayhead();
  });
  markStore.addChangeListener(renderTimeline);
  new ResizeObserver(renderTimeline).observe(timeline);
  addEventListener("beforeprint", () => { isPrinting = true; setVisibleDuration(recording.duration); });
  addEventListener("afterprint", () => { isPrinting = false; renderTimeline(); });
})();
