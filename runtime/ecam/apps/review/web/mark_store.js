/**
 * @file The clinician's marks, which are labeled time ranges, and their persistence.
 *
 * The marks are computed by replaying a log of changes, in which a later edit replaces the overlapped part of an earlier
 * one. Each change has its own localStorage key, so that two tabs cannot overwrite each other's changes.
 *
 * These keys and their JSON values are a stored format. In localStorage, each key has the prefix "ecam REVIEW_ID ".
 *
 *   "change TIMESTAMP RANDOM"  {at: the timestamp, what: a description, strokes: the edits}
 *   "undone CHANGE_KEY"        true, if that change was undone
 *   "patient"                  the patient code
 *   "exported"                 the text of the last exported CSV file
 *
 * A page that was saved with marks has the changes and the patient code in its #saved element.
 */

/** @typedef {TimeRange & {label: string}} Mark */
/** @typedef {TimeRange & {label: ?string}} Edit - A mark to add, or a range to clear if the label is null. */

const markStore = (() => {
  const KEY_PREFIX = `ecam ${reviewData.id} `;
  const entries = new Map(Object.entries(JSON.parse(getElement("saved").textContent)));
  const changeListeners = [];
  let currentMarks = [], isStorageAvailable = true;

  /**
   * Returns the changes that have not been undone, oldest first.
   * @returns {Array<{key: string, timestamp: number, description: string, edits: Edit[]}>}
   */
  function getActiveChanges() {
    return [...entries]
      .filter(([key]) => key.startsWith("change ") && !entries.has(`undone ${key}`))
      .map(([key, value]) => ({ key, timestamp: value.at, description: value.what, edits: value.strokes }))
      .sort((a, b) => a.timestamp - b.timestamp || (a.key < b.key ? -1 : 1));
  }

  /**
   * Returns the marks with an edit's range removed from each, plus the edit itself if it has a label.
   * @param {Mark[]} marks
   * @param {Edit} edit
   * @returns {Mark[]}
   */
  function applyEdit(marks, edit) {
    const remainingMarks = marks.flatMap(mark => [
      { ...mark, end: Math.min(mark.end, edit.start) },
      { ...mark, start: Math.max(mark.start, edit.end) },
    ]).filter(mark => mark.start < mark.end);
    return edit.label ? [...remainingMarks, edit] : remainingMarks;
  }

  /**
   * Returns the marks that contain a frame, sorted by their start.
   * @param {Mark[]} marks
   * @returns {Mark[]}
   */
  const normalizeMarks = marks => marks.filter(recording.hasFramesInRange).sort((a, b) => a.start - b.start);

  /** Merges the entries in localStorage, recomputes the marks, and notifies the listeners. */
  function reloadMarks() {
    try {
      for (const key of isStorageAvailable ? Object.keys(localStorage) : []) {
        if (key.startsWith(KEY_PREFIX)) entries.set(key.slice(KEY_PREFIX.length), JSON.parse(localStorage.getItem(key)));
      }
    } catch { isStorageAvailable = false; }
    currentMarks = normalizeMarks(getActiveChanges().flatMap(change => change.edits).reduce(applyEdit, []));
    changeListeners.forEach(listener => listener());
  }

  /**
   * Stores an entry in memory and, if possible, in localStorage.
   * @param {string} key - Without the prefix.
   * @param {*} value - Serializable as JSON.
   */
  function storeEntry(key, value) {
    entries.set(key, value);
    try { localStorage.setItem(KEY_PREFIX + key, JSON.stringify(value)); } catch { isStorageAvailable = false; }
    reloadMarks();
  }

  /**
   * Appends a change to the log, unless it has no effect, so that a double click records a single change.
   * @param {string} description - Shown next to the undo button.
   * @param {Edit[]} labeledRanges - Properties other than those of an edit are ignored.
   * @returns {boolean} Whether the marks changed.
   */
  function recordChange(description, labeledRanges) {
    const edits = labeledRanges.map(({ start, end, label }) => ({ start, end, label }));
    const updatedMarks = normalizeMarks(edits.reduce(applyEdit, currentMarks));
    if (JSON.stringify(updatedMarks) === JSON.stringify(currentMarks)) return false;
    const timestamp = Math.max(Date.now(), (getActiveChanges().at(-1)?.timestamp ?? 0) + 1);
    storeEntry(`change ${timestamp} ${Math.random()}`, { at: timestamp, what: description, strokes: edits });
    return true;
  }

  /**
   * Returns whether a mark overlaps the frames of an event.
   * @param {Mark} mark
   * @param {RecordingEvent} event
   * @returns {boolean}
   */
  const overlapsEvent = (mark, event) => mark.start <= event.lastFrameTime && mark.end > event.start;

  reloadMarks();
  addEventListener("storage", reloadMarks);

  return {
    recordChange,
    /** Returns the marks, which are sorted and do not overlap. */
    getMarks: () => currentMarks,
    /**
     * Returns the marks that overlap an event, and the label of the one that covers all of it, if any.
     * @param {RecordingEvent} event
     * @returns {{marks: Mark[], label: (string|undefined)}}
     */
    getEventMarks(event) {
      const marks = currentMarks.filter(mark => overlapsEvent(mark, event));
      return { marks, label: marks.find(mark => mark.start <= event.start && mark.end > event.lastFrameTime)?.label };
    },
    /**
     * Compares a mark with the model's result, for the CSV column "mark".
     * @param {Mark} mark
     * @returns {"agree"|"disagree"|"missed"|"added"}
     */
    classifyMark(mark) {
      const overlappedEvent = recording.events.find(event => overlapsEvent(mark, event));
      if (overlappedEvent) return mark.label === overlappedEvent.label ? "agree" : "disagree";
      return isPositiveClass(mark.label) ? "missed" : "added";
    },
    /** Returns the latest change that has not been undone, or undefined. */
    getLastChange: () => getActiveChanges().at(-1),
    /** Excludes `change`, a result of `getLastChange`, from the log. */
    undoChange(change) { storeEntry(`undone ${change.key}`, true); },
    /** The patient code as typed, or "". */
    get patientCode() { return entries.get("patient") ?? ""; },
    set patientCode(code) { storeEntry("patient", code); },
    /** The text of the last exported CSV file, or undefined. */
    get exportedCsv() { return entries.get("exported"); },
    set exportedCsv(csvText) { storeEntry("exported", csvText); },
    /** Returns false after an access to localStorage has failed. The marks are then only in memory. */
    isPersistent: () => isStorageAvailable,
    /** Returns the entries to embed in the #saved element: the patient code and the active changes. */
    createSnapshot: () => Object.fromEntries([
      ["patient", entries.get("patient")],
      ...getActiveChanges().map(({ key }) => [key, entries.get(key)]),
    ]),
    /** Registers `listener`, which is called after any entry changes in this tab or another. */
    addChangeListener(listener) { changeListeners.push(listener); },
  };
})();
