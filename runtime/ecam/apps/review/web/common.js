/**
 * @file The page's embedded data, and helpers for elements and times.
 *
 * page.py concatenates all scripts into one, so top-level names are shared. Every time and duration in these scripts is
 * in whole milliseconds, unless its name says otherwise.
 */

/**
 * @typedef {object} TimeRange
 * @property {number} start - The start, inclusive.
 * @property {number} end - The end, exclusive.
 */

/**
 * Returns the element with the given ID.
 * @param {string} id
 * @returns {HTMLElement}
 */
const getElement = id => document.getElementById(id);

/** The data that `write_review` in page.py embeds. */
const reviewData = JSON.parse(getElement("review-data").textContent);

/** A copy of the document before any script modifies it, for "Save page with marks". */
const initialDocument = document.documentElement.cloneNode(true);

/**
 * Creates an HTML element.
 * @param {string} tagName
 * @param {object} properties - DOM properties to assign.
 * @param {...(Node|string)} children - Strings become text nodes, and are never parsed as HTML.
 * @returns {HTMLElement}
 */
function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/**
 * Returns whether a class is one of the model's positive classes.
 * @param {string} label
 * @returns {boolean}
 */
const isPositiveClass = label => reviewData.positiveClasses.includes(label);

/**
 * Formats a time as "1:23.4", or as "1:01:23.4" from one hour on.
 * @param {number} time
 * @param {number} [decimalCount] - The number of decimals, from 0 to 3. Further digits are truncated.
 * @returns {string}
 */
function formatTime(time, decimalCount = 1) {
  /** Formats a number with two digits. */
  const padNumber = value => String(value).padStart(2, "0");
  const seconds = Math.floor(time / 1000), minutes = Math.floor(seconds / 60) % 60, hours = Math.floor(seconds / 3600);
  const fraction = decimalCount ? `.${String(time % 1000).padStart(3, "0").slice(0, decimalCount)}` : "";
  return `${hours ? `${hours}:${padNumber(minutes)}` : minutes}:${padNumber(seconds % 60)}${fraction}`;
}

/**
 * Formats a range as "0:02.0 to 0:04.0".
 * @param {TimeRange} range
 * @returns {string}
 */
const formatRange = ({ start, end }) => `${formatTime(start)} to ${formatTime(end)}`;

/**
 * Formats a duration as "2.0 s", with two decimals below 0.1 s.
 * @param {number} duration
 * @returns {string}
 */
const formatDuration = duration => `${(duration / 1000).toFixed(duration < 100 ? 2 : 1)} s`;

/**
 * Formats a count with a noun, as "1 mark" or "2 marks".
 * @param {number} count
 * @param {string} noun - The singular.
 * @returns {string}
 */
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/**
 * Parses a time in seconds, as m:ss or as h:mm:ss, with a decimal point or a decimal comma.
 * @param {string} text
 * @returns {?number} The time, or null if the text is invalid.
 */
function parseTime(text) {
  const normalizedText = text.normalize("NFKC").trim().replace(",", ".").replace(/\s*s$/i, "");
  if (!/^(\d+:){0,2}\d+(\.\d*)?(e[+-]\d+)?$/i.test(normalizedText)) return null;
  return Math.round(1000 * normalizedText.split(":").reduce((total, component) => 60 * total + Number(component), 0));
}
