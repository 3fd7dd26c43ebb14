/** @file The lists of events, marks and unassessed ranges. When the page is printed, they form the case report. */
(() => {
  const MIN_LISTED_DURATION_MS = 1000;
  const MARK_DESCRIPTIONS = {
    agree: "agrees with the model",
    disagree: "disagrees with the model",
    missed: "missed by the model",
    added: "no event there",
  };
  const eventItems = recording.events.map(createEventItem);
  let highlightedItem;

  /**
   * Pauses at a time, and scrolls to the viewer, which on a phone is far above the lists.
   * @param {number} time
   */
  function showFrame(time) {
    player.pauseAtTime(time);
    getElement("viewport").scrollIntoView({ block: "nearest" });
  }

  /** Creates a button, styled as a link with `text`, that shows the frame at `time`. */
  const createTimeLink = (text, time) => createElement("button", { className: "link", onclick: () => showFrame(time) }, text);

  /**
   * Replaces the items of a list.
   * @param {string} listId
   * @param {HTMLElement[]} items
   * @param {string} placeholderText - Shown if there are no items.
   */
  function setListItems(listId, items, placeholderText) {
    getElement(listId).replaceChildren(...(items.length ? items : [createElement("li", {}, placeholderText)]));
  }

  /**
   * Returns the text that says how the clinician marked an event.
   * @param {RecordingEvent} event
   * @returns {string}
   */
  function formatMarkStatus(event) {
    const { label, marks } = markStore.getEventMarks(event);
    if (label) return label === event.label ? `Agreed: ${label}` : `Disagreed: ${label}`;
    return marks.length ? `Partly marked ${[...new Set(marks.map(mark => mark.label))].join(" and ")}` : "Not marked";
  }

  /**
   * Creates an event's list item. `renderMarks` fills in its mark status.
   * @param {RecordingEvent} event
   * @returns {HTMLElement}
   */
  function createEventItem(event) {
    const isHighest = event === recording.highestScoringEvent && recording.events.length > 1;
    const details = `${formatDuration(event.end - event.start)}, ${event.label}, score ${event.score.toFixed(2)}`;
    const thumbnail = createElement("img", { src: event.thumbnailUrl, alt: `The frame at ${formatTime(event.peakTime)}` });
    const caption = createElement(
      "span", {},
      createElement("b", {}, `Event ${event.number}: ${formatRange(event)}`),
      createElement("span", {}, details + (isHighest ? ", the worst" : "")),
      createElement("b", { className: "mark-status" }),
    );
    return createElement("li", {}, createElement("button", { onclick: () => showFrame(event.peakTime) }, thumbnail, caption));
  }

  /**
   * Creates a mark's list item, with a button that removes the mark.
   * @param {Mark} mark
   * @returns {HTMLElement}
   */
  function createMarkItem(mark) {
    const removeButton = createElement("button", { className: "remove-mark" }, "Remove");
    removeButton.onclick = clickEvent => {
      // The second click of a double click would remove the next mark, which has moved under the pointer.
      if (clickEvent.detail < 2) markStore.recordChange(`removing ${formatRange(mark)}`, [{ ...mark, label: null }]);
    };
    const text = `${formatRange(mark)}: ${mark.label}, ${MARK_DESCRIPTIONS[markStore.classifyMark(mark)]}`;
    return createElement("li", {}, createTimeLink(text, mark.start), removeButton);
  }

  /** Updates the mark status of each event, and the list of marks. */
  function renderMarks() {
    recording.events.forEach((event, index) => {
      eventItems[index].querySelector(".mark-status").textContent = formatMarkStatus(event);
    });
    setListItems("mark-list", markStore.getMarks().map(createMarkItem), "None.");
  }

  /**
   * Creates an item for each unassessed range of at least one second, and one item that sums up the shorter ones.
   * @returns {HTMLElement[]}
   */
  function createUnassessedItems() {
    const longRanges = recording.unassessedRanges.filter(({ start, end }) => end - start >= MIN_LISTED_DURATION_MS);
    const shortRanges = recording.unassessedRanges.filter(({ start, end }) => end - start < MIN_LISTED_DURATION_MS);
    const items = longRanges.map(range => (
      createElement("li", {}, createTimeLink(`${formatRange(range)}: ${[...range.reasons].join(", ")}`, range.start))
    ));
    if (!shortRanges.length) return items;
    const totalText = formatDuration(shortRanges.reduce((total, { start, end }) => total + end - start, 0));
    return [...items, createElement("li", {}, `${formatCount(shortRanges.length, "moment")} under a second: ${totalText} in all.`)];
  }

  /** Shows the header's link to the highest-scoring event or, without events, to the highest-scoring frame. */
  function renderPeakLink() {
    const event = recording.highestScoringEvent, link = getElement("peak-link");
    const time = event?.peakTime ?? recording.findPeakTime(), { score, reason } = recording.findSegment(time);
    const prefix = event ? `Worst: event ${event.number}, score` : "Highest score:";
    if (!reason) {
      Object.assign(link, { hidden: false, textContent: `${prefix} ${(event?.score ?? score).toFixed(2)} at ${formatTime(time)}` });
    }
    link.onclick = () => player.pauseAtTime(time);
  }

  /**
   * Highlights the item of the event at a position, and scrolls the lists to it.
   * @param {number} position
   */
  function highlightCurrentEvent(position) {
    const item = eventItems[recording.findEvent(position)?.number - 1], lists = getElement("lists");
    if (item === highlightedItem) return;
    highlightedItem?.classList.remove("current");
    item?.classList.add("current");
    highlightedItem = item;
    // scrollIntoView would also scroll the page away from the viewer.
    if (item && (item.offsetTop < lists.scrollTop || item.offsetTop + item.offsetHeight > lists.scrollTop + lists.clientHeight)) {
      lists.scrollTop = item.offsetTop - lists.clientHeight / 3;
    }
  }

  player.addPositionListener(highlightCurrentEvent);
  setListItems("event-list", eventItems, "None in the time that was assessed.");
  setListItems("unassessed-list", createUnassessedItems(), "None.");
  renderPeakLink();
  renderMarks();
  markStore.addChangeListener(renderMarks);
})();
