/** @file Playback of the proxy video, with the heatmap strip of each frame blended over its image (see frame_renderer.py). */
const player = (() => {
  const [width, height] = reviewData.imageSize;
  const PANEL_COUNT = 3, PANEL_WIDTH = width / PANEL_COUNT, PANEL_HEIGHT = height / PANEL_COUNT;
  // Source rectangles in a video frame, as [x, y, width, height].
  const IMAGE_RECT = [0, 0, width, height];
  const [COLOR_RECT, OPACITY_RECT, OUTLINE_RECT] = [0, 1, 2].map(index => [index * PANEL_WIDTH, height, PANEL_WIDTH, PANEL_HEIGHT]);

  const displayContext = Object.assign(getElement("frame-canvas"), { width, height }).getContext("2d");
  const transparencyContext = createElement("canvas", { width: PANEL_WIDTH, height: PANEL_HEIGHT }).getContext("2d");
  const frameBufferContext = createElement("canvas", { width, height: height + PANEL_HEIGHT }).getContext("2d");
  const video = createElement("video", { id: "proxy-video", muted: true, playsInline: true, preload: "auto", hidden: true });
  const stillImage = new Image(), positionListeners = [];
  let position = 0, stopTime = Infinity, isVideoMissing = false, stillEvent = null, animationFrameId = 0;

  /**
   * Draws a layer over the whole display canvas.
   * @param {string} compositeOperation
   * @param {number} alpha - From 0 to 1.
   * @param {CanvasImageSource} source
   * @param {number[]} [sourceRect] - The part of the source to draw. The default is all of it.
   */
  function drawLayer(compositeOperation, alpha, source, sourceRect = []) {
    Object.assign(displayContext, { globalCompositeOperation: compositeOperation, globalAlpha: alpha });
    displayContext.drawImage(source, ...sourceRect, ...IMAGE_RECT);
  }

  /**
   * Draws a frame's image and, depending on the controls, its heatmap or outline.
   * @param {CanvasImageSource} source - The video, or a still with the same layout.
   */
  function drawFrame(source) {
    // Copy the frame first: a playing video can advance between two draws, which would mix the layers of two frames.
    frameBufferContext.drawImage(source, 0, 0);
    const frame = frameBufferContext.canvas;
    drawLayer("source-over", 1, frame, IMAGE_RECT);
    if (!getElement("show-heatmap").checked) return;
    const opacity = Number(getElement("opacity").value);
    if (getElement("show-outline").checked) return drawLayer("lighter", Math.min(1, 2 * opacity), frame, OUTLINE_RECT);
    // Alpha blending without reading pixels: multiply by 1 - opacity, and then add the premultiplied color.
    Object.assign(transparencyContext, { globalCompositeOperation: "source-over", fillStyle: "#fff" });
    transparencyContext.fillRect(...IMAGE_RECT);
    transparencyContext.globalCompositeOperation = "difference";
    transparencyContext.drawImage(frame, ...OPACITY_RECT, 0, 0, PANEL_WIDTH, PANEL_HEIGHT);
    drawLayer("multiply", opacity, transparencyContext.canvas);
    drawLayer("lighter", opacity, frame, COLOR_RECT);
  }

  /**
   * Draws the current event's highest-scoring frame, as the fallback while the proxy video is unavailable.
   * @returns {string} The notice to show over the image, or "" if the video is still loading.
   */
  function drawStill() {
    const event = recording.findEvent(position);
    displayContext.clearRect(...IMAGE_RECT);
    if (event?.stillUrl && event !== stillEvent) {
      stillEvent = event;
      stillImage.src = event.stillUrl;
    }
    if (event?.stillUrl && stillImage.complete) drawFrame(stillImage);
    if (!isVideoMissing) return "";
    const description = event?.stillUrl
      ? `This is the event's frame at ${formatTime(event.peakTime)}.`
      : "There is no picture of this moment.";
    return `${description} To play the recording, put ${decodeURIComponent(reviewData.proxyUrl)} beside this page.`;
  }

  /** Draws the current position, and stores it in the canvas's `data-time` attribute once the image is final. */
  function renderViewer() {
    if (video.seeking) return;
    const hasFrame = !isVideoMissing && video.readyState >= video.HAVE_CURRENT_DATA;
    if (hasFrame) drawFrame(video);
    const noticeText = hasFrame ? "" : drawStill();
    Object.assign(getElement("notice"), { textContent: noticeText, hidden: !noticeText });
    if (hasFrame || isVideoMissing) getElement("frame-canvas").dataset.time = position;
  }

  /** Calls each position listener with the current position. */
  const notifyListeners = () => positionListeners.forEach(listener => listener(position));

  /**
   * Moves to the start of the frame that contains a time, or to the time itself within a gap.
   * @param {number} time - It is clamped to the recording.
   */
  function seekToTime(time) {
    const clampedTime = Math.max(0, Math.min(time, recording.duration - 1)), segment = recording.findSegment(clampedTime);
    position = segment.isGap ? clampedTime : segment.start;
    stopTime = Infinity;
    // The video seeks to the middle of the frame, because the frame's boundaries are rounded.
    const videoTime = segment.isGap ? clampedTime + 0.5 : (segment.start + segment.end) / 2;
    if (video.readyState) video.currentTime = videoTime / 1000;
    renderViewer();
    notifyListeners();
  }

  /**
   * Pauses playback, and seeks.
   * @param {number} time
   */
  function pauseAtTime(time) {
    video.pause();
    seekToTime(time);
  }

  /** Updates the position and the viewer on every animation frame, until playback pauses or reaches the stop time. */
  function trackPlayback() {
    cancelAnimationFrame(animationFrameId);
    if (video.paused) return;
    const videoTime = Math.floor(video.currentTime * 1000), endTime = Math.min(stopTime, recording.duration);
    if (videoTime >= endTime) return pauseAtTime(endTime - 1);
    position = videoTime;
    renderViewer();
    notifyListeners();
    animationFrameId = requestAnimationFrame(trackPlayback);
  }

  /**
   * Plays a range, and then pauses on its last frame.
   * @param {number} start
   * @param {number} [end] - Exclusive. The default is the end of the recording.
   */
  function playRange(start, end = Infinity) {
    seekToTime(start);
    stopTime = end;
    video.play().catch(() => {});  // the promise is rejected if the video is paused before playback starts
  }

  video.onloadeddata = () => seekToTime(position);
  video.onseeked = video.oncanplay = stillImage.onload = renderViewer;
  video.onplay = trackPlayback;
  video.onended = () => pauseAtTime(recording.duration);
  video.onerror = () => { isVideoMissing = true; pauseAtTime(position); };
  video.src = reviewData.proxyUrl;
  getElement("viewport").append(video);
  getElement("show-heatmap").onchange = getElement("show-outline").onchange = getElement("opacity").oninput = renderViewer;
  getElement("speed").onchange = () => { video.playbackRate = Number(getElement("speed").value); };

  return {
    seekToTime, pauseAtTime, playRange,
    /** Returns the current time in the recording. */
    getPosition: () => position,
    /** Returns whether the video is playing. */
    isPlaying: () => !video.paused,
    /** Returns false after the proxy video has failed to load. */
    isVideoAvailable: () => !isVideoMissing,
    /** Pauses or resumes playback. On the last frame, it restarts from the beginning. */
    togglePlayback() {
      if (video.paused) playRange(recording.findSegment(position).end < recording.duration ? position : 0);
      else pauseAtTime(position);
    },
    /**
     * Pauses on the previous or the next frame.
     * @param {-1|1} direction
     */
    stepFrame(direction) {
      // In a gap, frameIndex already is the previous frame.
      const { frameIndex, isGap } = recording.findSegment(position);
      pauseAtTime(recording.frameTimes[frameIndex + (isGap && direction < 0 ? 0 : direction)] ?? position);
    },
    /** Registers `listener`, which is called with the position after each seek and during playback. */
    addPositionListener(listener) { positionListeners.push(listener); },
  };
})();
