"""The review of a recording: an offline HTML page on which a clinician plays it back and marks time ranges."""
