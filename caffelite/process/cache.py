"""Where compiled kernels and timings are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("CAFFELITE_CACHE_DIR") or Path(base, "caffelite")))
