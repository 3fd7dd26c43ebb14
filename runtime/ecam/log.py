"""The `ecam` logger, shared by the runtime, training and export packages.

The library adds no handler, so by default Python writes warnings to standard error and drops the rest.

| level | use |
|---|---|
| `WARNING` | something that affects results, saved files or speed, such as a fallback after a failure |
| `INFO` | progress and summaries, which the `ecam` command shows by default |
| `DEBUG` | diagnostics, such as why a backend was skipped, which `--verbose` shows |
"""

import logging

logger = logging.getLogger("ecam")
