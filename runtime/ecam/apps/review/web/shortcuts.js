/** @file Keyboard shortcuts. Each one clicks a control. */
(() => {
  const CONTROL_ID_BY_KEY = {
    " ": "play",
    ",": "previous-frame",
    ".": "next-frame",
    arrowleft: "previous-event",
    arrowright: "next-event",
    h: "show-heatmap",
    o: "show-outline",
    a: "agree",
    d: "disagree",
    s: "set-range-start",
    e: "set-range-end",
    m: "mark-range",
    z: "undo",
  };
  const REPEATABLE_CONTROL_IDS = ["previous-frame", "next-frame", "previous-event", "next-event"];

  /**
   * Returns whether the focused element handles a key itself.
   * @param {Element} focusedElement
   * @param {string} key - In lower case.
   * @returns {boolean}
   */
  function isKeyHandledNatively(focusedElement, key) {
    return focusedElement.matches("input:not([type])")
      || (key.startsWith("arrow") && focusedElement.matches("select, [type=range]"))
      || (key === " " && focusedElement.matches("button, select, [type=checkbox]"));
  }

  /**
   * Clicks the control that is bound to a key. Only navigation repeats while a key is held.
   * @param {KeyboardEvent} keyEvent
   */
  function handleKeyDown(keyEvent) {
    const key = keyEvent.key.toLowerCase(), controlId = CONTROL_ID_BY_KEY[key];
    if (keyEvent.repeat && key === "enter") keyEvent.preventDefault();
    const isBrowserShortcut = keyEvent.altKey || ((keyEvent.ctrlKey || keyEvent.metaKey) && controlId !== "undo");
    if (!controlId || isKeyHandledNatively(keyEvent.target, key) || isBrowserShortcut) return;
    keyEvent.preventDefault();
    if (!keyEvent.repeat || REPEATABLE_CONTROL_IDS.includes(controlId)) getElement(controlId).click();
  }

  addEventListener("keydown", handleKeyDown);
  // A mouse click does not leave the focus on a button, so that the space bar toggles playback instead of clicking it.
  addEventListener("click", clickEvent => {
    if (clickEvent.detail) clickEvent.target.closest("button, [type=checkbox]")?.blur();
  });
})();
