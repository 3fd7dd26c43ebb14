/** @file Exporting, loading and printing marks, saving the page with them, and the status line. */

/**
 * Shows a message in the status line, until the marks or the patient code change.
 * @param {string} text
 * @param {{isError?: boolean}} [options]
 */
function showStatus(text, { isError = false } = {}) {
  Object.assign(getElement("status"), { textContent: text, className: isError ? "error" : "" });
}

(() => {
  const CSV_FILE_NAME = `${reviewData.videoName}.marks.csv`;
  const patientInput = getElement("patient"), fileInput = getElement("marks-file");

  /** Returns the CSV text of the current marks. */
  const buildCsvText = () => marksCsv.serializeMarks(markStore.getMarks(), markStore.patientCode.trim());
  /** Returns whether the current marks and patient code are those that were last exported. */
  const isExported = () => markStore.exportedCsv === buildCsvText();

  /** Updates the patient code, and shows in the status line whether the marks are exported or stored. */
  function renderSaveState() {
    if (patientInput.value !== markStore.patientCode) patientInput.value = markStore.patientCode;
    getElement("printed-patient").textContent = markStore.patientCode.trim() || "not given";
    const markCount = markStore.getMarks().length, countText = formatCount(markCount, "mark");
    if (!markCount) showStatus("No marks yet.");
    else if (isExported()) showStatus(`${countText} saved in ${CSV_FILE_NAME}.`);
    else if (markStore.isPersistent()) showStatus(`${countText} in this browser, not exported yet.`);
    else showStatus(`${countText}. This browser does not keep them: export them before you close the page.`, { isError: true });
  }

  /**
   * Makes the browser download text as a file.
   * @param {string} fileName
   * @param {string} content
   * @param {string} mimeType
   */
  function downloadFile(fileName, content, mimeType) {
    createElement("a", { href: URL.createObjectURL(new Blob([content], { type: mimeType })), download: fileName }).click();
  }

  /** Downloads the marks as a CSV file, provided that there are marks and a patient code. */
  function exportMarks() {
    if (!markStore.getMarks().length) return showStatus("There are no marks to export.", { isError: true });
    if (!markStore.patientCode.trim()) {
      patientInput.focus();
      return showStatus("Enter a patient code first: it keeps one patient's videos on one side of a split.", { isError: true });
    }
    downloadFile(CSV_FILE_NAME, buildCsvText(), "text/csv");
    markStore.exportedCsv = buildCsvText();
  }

  /** Adds the marks of the selected CSV file as one change, or shows why the file was rejected. */
  async function importMarks() {
    const [file] = fileInput.files;
    try {
      const { marks, patientCode, skippedCount } = marksCsv.parseMarks(await file.text(), markStore.patientCode.trim());
      markStore.recordChange(`loading ${file.name}`, marks);
      markStore.patientCode = patientCode;
      const skippedText = skippedCount ? `, and passed over ${skippedCount} of other videos` : "";
      showStatus(`Loaded ${formatCount(marks.length, "mark")}${skippedText}.`);
    } catch (error) {
      showStatus(`${file.name} was not loaded: ${error.message}.`, { isError: true });
    }
    fileInput.value = "";  // so that selecting the same file again fires another change event
  }

  /** Downloads a copy of the page with the marks embedded in its #saved element. */
  function savePageWithMarks() {
    const page = initialDocument.cloneNode(true), fileName = `${reviewData.videoName}.marked.html`;
    // Escaping the angle bracket prevents a patient code from closing the script element.
    page.querySelector("#saved").textContent = JSON.stringify(markStore.createSnapshot()).replaceAll("<", "\\u003c");
    downloadFile(fileName, `<!doctype html>\n${page.outerHTML}`, "text/html");
    showStatus(`The page is saved with ${formatCount(markStore.getMarks().length, "mark")}, as ${fileName}.`);
  }

  patientInput.oninput = () => { markStore.patientCode = patientInput.value; };
  getElement("export").onclick = exportMarks;
  getElement("load").onclick = () => fileInput.click();
  fileInput.onchange = importMarks;
  getElement("save-page").onclick = savePageWithMarks;
  getElement("print").onclick = () => print();
  addEventListener("beforeunload", unloadEvent => {
    if (!markStore.isPersistent() && markStore.getMarks().length && !isExported()) unloadEvent.preventDefault();
  });
  markStore.addChangeListener(renderSaveState);
  renderSaveState();
})();
