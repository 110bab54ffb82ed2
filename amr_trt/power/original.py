"""The settings that the board had before we moved them, kept on disk in case we are killed."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from amr_trt.frames.errors import UserError
from amr_trt.frames.files import atomic_write, state_folder
from amr_trt.frames.options import Option, check_section
from amr_trt.frames.state import migrated

NO_MODE = -1
_KEYS = {
    "mode": Option(int, None),
    "gpu_hz": Option(int, None),
    "tried_modes": Option(int, None, many=True),
    "rung": Option(int, None, between=(0, 10_000)),
}


@dataclass(frozen=True)
class Original:
    mode: int
    gpu_hz: int
    tried_modes: tuple[int, ...] = ()  # In any other mode but `mode`, someone else has chosen.
    rung: int = 0


def record_path(root: Path) -> Path:
    name = f"{hashlib.sha256(bytes(root)).hexdigest()[:16]}.json"
    return migrated(state_folder() / "watchdog" / name)


def load(path: Path) -> Original | None:
    """Raises UserError for a file that is there and cannot be used."""
    try:
        stored = json.loads(path.read_bytes())
        return Original(**check_section({key: stored[key] for key in _KEYS}, _KEYS, str(path)))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError, UserError):
        raise UserError(f"{path} is damaged. Check the power mode with `nvpmodel -q`.") from None


def store(path: Path, original: Original | None) -> None:
    if original is None:
        path.unlink(missing_ok=True)
        return
    with atomic_write(path) as file:
        file.write(json.dumps({"format_version": 1, **asdict(original)}).encode())
