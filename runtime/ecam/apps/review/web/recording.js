/** @file Read-only queries on the model's results: frames, gaps and events. */

/**
 * A frame or a gap. Together, the segments cover the whole recording.
 * @typedef {object} Segment
 * @property {number} start
 * @property {number} end
 * @property {number} frameIndex - For a gap, the index of the preceding frame, or -1.
 * @property {boolean} [isGap]
 * @property {?string} reason - Why the segment was not assessed, or null if it was.
 * @property {?string} [label] - The predicted class.
 * @property {number} [score] - From 0 to 1.
 */

/**
 * @typedef {object} RecordingEvent
 * @property {number} number - The position among the events, from 1.
 * @property {number} start
 * @property {number} end
 * @property {number} lastFrameTime - The start of the event's last frame.
 * @property {number} peakTime - The start of the event's highest-scoring frame.
 * @property {number} score - The score of that frame.
 * @property {string} label - The predicted class of that frame.
 * @property {string} thumbnailUrl
 * @property {?string} stillUrl - That frame at full size, or null if it exceeded the page's size limit.
 */

const recording = (() => {
  /**
   * Decodes a base64 string to a typed array.
   * @param {Function} ArrayType - A typed array constructor.
   * @param {string} base64Text
   */
  function decodeArray(ArrayType, base64Text) {
    const characters = atob(base64Text), bytes = new Uint8Array(characters.length);
    for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
    return new ArrayType(bytes.buffer);
  }

  const { outcomes, gaps, duration } = reviewData.frames;
  const frameTimes = decodeArray(Float64Array, reviewData.frames.times);
  const scores = decodeArray(Uint16Array, reviewData.frames.scores);  // scaled by 1000
  const smoothedScores = decodeArray(Uint8Array, reviewData.frames.smoothedScores);  // scaled by 255
  const outcomeIndices = decodeArray(Uint8Array, reviewData.frames.outcomeIndices);
  const gapsByEnd = new Map(gaps.map(gap => [gap.end, gap]));

  /**
   * Returns the index of the last frame that starts at or before a time, or -1 if there is none.
   * @param {number} time
   * @returns {number}
   */
  function findFrameIndex(time) {
    let low = -1, high = frameTimes.length;
    while (high - low > 1) {
      const middle = (low + high) >> 1;
      if (frameTimes[middle] <= time) low = middle; else high = middle;
    }
    return low;
  }

  /**
   * Returns the time at which the next frame or gap starts.
   * @param {number} frameIndex
   * @returns {number}
   */
  function getFrameEnd(frameIndex) {
    const nextFrameTime = frameTimes[frameIndex + 1] ?? duration;
    return gapsByEnd.get(nextFrameTime)?.start ?? nextFrameTime;
  }

  /**
   * Returns the frame or gap that contains a time.
   * @param {number} time
   * @returns {Segment}
   */
  function findSegment(time) {
    const frameIndex = findFrameIndex(time);
    if (frameIndex < 0 || time >= getFrameEnd(frameIndex)) {
      return { ...gapsByEnd.get(frameTimes[frameIndex + 1] ?? duration), frameIndex, isGap: true };
    }
    const start = frameTimes[frameIndex], end = getFrameEnd(frameIndex);
    return { ...outcomes[outcomeIndices[frameIndex]], start, end, frameIndex, score: scores[frameIndex] / 1000 };
  }

  /**
   * Returns the ranges that were not assessed, in order. Adjacent segments are merged, and their reasons collected.
   * @returns {Array<TimeRange & {reasons: Set<string>}>}
   */
  function computeUnassessedRanges() {
    const segments = [...gaps];
    outcomeIndices.forEach((outcomeIndex, frameIndex) => {
      const { reason } = outcomes[outcomeIndex];
      if (reason) segments.push({ start: frameTimes[frameIndex], end: getFrameEnd(frameIndex), reason });
    });
    const ranges = [];
    for (const { start, end, reason } of segments.sort((a, b) => a.start - b.start)) {
      if (ranges.at(-1)?.end !== start) ranges.push({ start, reasons: new Set() });
      ranges.at(-1).end = end;
      ranges.at(-1).reasons.add(reason);
    }
    return ranges;
  }

  /** @type {RecordingEvent[]} */
  const events = reviewData.events.map((event, index) => (
    { ...event, number: index + 1, end: getFrameEnd(findFrameIndex(event.lastFrameTime)) }
  ));

  return {
    duration, frameTimes, events, findFrameIndex, findSegment,
    unassessedRanges: computeUnassessedRanges(),
    /** Undefined if there is no event. */
    highestScoringEvent: events.reduce((highest, event) => (event.score > highest.score ? event : highest), events[0]),
    /** Returns the time of the highest-scoring frame. */
    findPeakTime: () => frameTimes[scores.indexOf(scores.reduce((maxScore, score) => Math.max(maxScore, score)))],
    /** Returns the smoothed score of the frame at `frameIndex`, from 0 to 1, or null if it was rejected. */
    getSmoothedScore: frameIndex => (
      outcomes[outcomeIndices[frameIndex]].reason ? null : smoothedScores[frameIndex] / 255
    ),
    /** Returns the event that contains `time`, or undefined. */
    findEvent: time => events.find(event => event.start <= time && time < event.end),
    /** Returns whether at least one frame starts within a range. */
    hasFramesInRange: ({ start, end }) => findFrameIndex(end - 1) > findFrameIndex(start - 1),
  };
})();
