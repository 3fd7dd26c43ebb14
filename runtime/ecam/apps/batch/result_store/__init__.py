"""Storage of the frame and event tables that preserves their rows across reruns, user edits and crashes."""
