"""Where compiled kernels and timings are kept."""

import os
import secrets
from pathlib import Path


def cache_folder() -> Path:
    if named := os.environ.get("CAFFELITE_CACHE_DIR"):
        return Path(os.path.expanduser(named))
    if base := os.environ.get("XDG_CACHE_HOME"):  # on every system
        return Path(os.path.expanduser(base), "caffelite")
    import platformdirs

    try:
        return platformdirs.user_cache_path("caffelite", appauthor=False)
    except RuntimeError:  # a user with no home. Shared folders will not do, because the files are programs
        return Path(os.devnull, "caffelite")


def store(path: Path, content: bytes) -> None:
    """Whole or not at all. Not by `tempfile`, which on Windows tries for ever in a folder that cannot be written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".partial-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            file.write(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
