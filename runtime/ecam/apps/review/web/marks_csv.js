/** @file Serialization and parsing of marks as a CSV file, which `ecam train` accepts as a manifest. */
const marksCsv = (() => {
  const COLUMN_NAMES = ["path", "label", "patient", "start_s", "end_s", "mark"];
  const REQUIRED_COLUMN_KEYS = ["path", "label", "starts", "ends"];  // as normalized by getColumnKey

  /** Returns `text` in a form for comparison that ignores case, whitespace and Unicode compatibility forms. */
  const normalizeText = text => text.normalize("NFKC").toLowerCase().replace(/\s/g, "");

  /** Returns a header cell's text normalized and without punctuation: "Start_s" gives "starts". */
  const getColumnKey = columnName => normalizeText(columnName).replace(/[\W_]/g, "");

  /** Returns a patient code normalized and without the leading zeros that a spreadsheet removes from a number. */
  const normalizePatientCode = code => normalizeText(code).replace(/^0+(?=\d+$)/, "");

  /** Returns `text` as a quoted cell, with an apostrophe before anything that a spreadsheet would evaluate. */
  const quoteCell = text => (
    `"${text.replace(new RegExp(`^(?=${reviewData.formulaPattern})`), "'").replaceAll('"', '""')}"`
  );

  /** Formats `time` in seconds, with three decimals. */
  const formatSeconds = time => (time / 1000).toFixed(3);

  /**
   * Serializes marks as CSV text, with a byte order mark and CRLF line endings.
   * @param {Mark[]} marks
   * @param {string} patientCode
   * @returns {string}
   */
  function serializeMarks(marks, patientCode) {
    const rows = marks.map(mark => [
      reviewData.videoName, mark.label, patientCode,
      formatSeconds(mark.start), formatSeconds(mark.end), markStore.classifyMark(mark),
    ].map(quoteCell));
    return `\ufeff${[COLUMN_NAMES, ...rows].map(row => `${row.join(",")}\r\n`).join("")}`;
  }

  /**
   * Splits CSV text into rows of cells, which are unquoted, trimmed and unescaped.
   * @param {string} csvText
   * @param {string} delimiter
   * @returns {string[][]}
   */
  function parseRows(csvText, delimiter) {
    const cellPattern = new RegExp(` *(?:"((?:[^"]|"")*)" *|([^${delimiter}\\r\\n]*))(${delimiter}|\\r\\n?|\\n|$)`, "gy");
    const escapePattern = new RegExp(`^'(?=${reviewData.formulaPattern})`);
    const rows = [[]];
    for (const [, quotedText, unquotedText, terminator] of csvText.matchAll(cellPattern)) {
      rows.at(-1).push((quotedText?.replaceAll('""', '"') ?? unquotedText).trim().replace(escapePattern, ""));
      if (terminator !== delimiter) rows.push([]);
    }
    return rows;
  }

  /**
   * Parses the rows below the header, using the first delimiter that yields the required columns.
   * @param {string} csvText
   * @returns {object[]} For each row with a path or a label, its cells by column key, and its one-based `rowNumber`.
   * @throws {Error} If there is no header.
   */
  function parseRecords(csvText) {
    for (const delimiter of ",;\t") {
      const rows = parseRows(csvText, delimiter);
      const headerIndex = rows.findIndex(row => REQUIRED_COLUMN_KEYS.every(key => row.map(getColumnKey).includes(key)));
      if (headerIndex < 0) continue;
      const columnKeys = rows[headerIndex].map(getColumnKey);
      return rows.slice(headerIndex + 1).map((row, recordIndex) => ({
        ...Object.fromEntries(columnKeys.map((key, columnIndex) => [key, row[columnIndex] ?? ""])),
        rowNumber: headerIndex + recordIndex + 2,
      })).filter(record => record.path || record.label);
    }
    throw new Error("it has no header with path, label, start_s and end_s. Save it as CSV UTF-8");
  }

  /**
   * Converts a record to a mark, clipped to the end of the recording.
   * @param {object} record - An element of the result of `parseRecords`.
   * @returns {Mark}
   * @throws {Error} If the label is unknown, a time is invalid, or the range contains no frame.
   */
  function convertRecordToMark(record) {
    const { classes } = reviewData, rowName = `row ${record.rowNumber}`;
    const label = classes.find(className => normalizeText(className) === normalizeText(record.label));
    const start = parseTime(record.starts), end = parseTime(record.ends);
    if (!label) throw new Error(`${rowName} has the label "${record.label}", and this model knows ${classes.join(", ")}`);
    if (start === null || end === null) throw new Error(`${rowName} lacks a start or an end in seconds`);
    if (!recording.hasFramesInRange({ start, end })) throw new Error(`${rowName} holds no frame of this recording`);
    return { start, end: Math.min(end, recording.duration), label };
  }

  /**
   * Parses this video's marks from CSV text.
   * @param {string} csvText
   * @param {string} currentPatientCode - The code on the page, or "". The file's codes must match it.
   * @returns {{marks: Mark[], patientCode: string, skippedCount: number}} Rows of other videos are skipped.
   * @throws {Error} With a message for the clinician, if the file is invalid or is for another video or patient.
   */
  function parseMarks(csvText, currentPatientCode) {
    const { videoName } = reviewData, records = parseRecords(csvText);
    const videoRecords = records.filter(({ path }) => normalizeText(path.split(/[\\/]/).at(-1)) === normalizeText(videoName));
    if (!videoRecords.length) {
      throw new Error(records.length ? `its marks are for ${records[0].path}, not ${videoName}` : "it has no marks");
    }
    const patientCodes = [currentPatientCode, ...videoRecords.map(record => record.patient)].filter(Boolean);
    if (patientCodes.some(code => code.includes("\ufffd"))) throw new Error("it is not UTF-8. Save it as CSV UTF-8");
    const conflictingCode = patientCodes.find(code => normalizePatientCode(code) !== normalizePatientCode(patientCodes[0]));
    if (conflictingCode) throw new Error(`it is for patient ${conflictingCode}, not ${patientCodes[0]}`);
    return {
      marks: videoRecords.map(convertRecordToMark),
      patientCode: patientCodes[0] ?? "",
      skippedCount: records.length - videoRecords.length,
    };
  }

  return { serializeMarks, parseMarks };
})();
