"""Which files make up a bag."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from amr_trt.frames.errors import UserError
from amr_trt.frames.options import read_yaml
from amr_trt.sources.files import is_bag_file, natural_order

_SPLIT = re.compile(r"(.*_)(0|[1-9][0-9]{0,3})(\.[a-z3.]+)")

log = logging.getLogger(__name__)


@dataclass
class Metadata:
    """What the recorder says that it wrote: the files' names, and each topic's messages."""

    files: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


def files_of(path: Path, listed: list[str]) -> list[Path]:
    """In the order of recording, with those that are missing."""
    if not path.is_dir():
        return [path]
    found = [file for file in path.iterdir() if file.name[0] != "." and is_bag_file(file)]
    if listed:
        files = [_plainest(path / name) for name in listed]
        if any(file.exists() for file in files):  # Or else they were renamed.
            return files
    names = {file.name.removesuffix(".zstd").removesuffix(".active"): file for file in found}
    if len({re.sub(r"[0-9]", "", name) for name in names}) > 1:
        raise UserError(
            f"{path} holds several bags, such as {min(names)} and {max(names)}. Name one of them."
        )
    ordered = sorted(names, key=lambda name: natural_order(Path(name)))
    return _with_gaps([_plainest(names[name]) for name in ordered])


def read_metadata(folder: Path) -> Metadata:
    """The files hold all that we read, so damaged metadata is as good as none."""
    if not (file := folder / "metadata.yaml").is_file():
        return Metadata()
    try:
        about = read_yaml(file)["rosbag2_bagfile_information"]
        names = list(dict.fromkeys(Path(name).name for name in about["relative_file_paths"]))
        counts: Counter[str] = Counter()
        for topic in about.get("topics_with_message_count") or ():
            counts[topic["topic_metadata"]["name"]] += int(topic["message_count"])
        return Metadata(names, counts)
    except (ArithmeticError, LookupError, TypeError, UserError, ValueError) as error:
        cause = error if isinstance(error, UserError) else f"{file} is not as rosbag2 writes it."
        log.warning("%s The bag is read without it.", cause)
        return Metadata()


def _with_gaps(files: list[Path]) -> list[Path]:
    """Recorders number their splits. They may delete the oldest, but none in the middle."""
    whole = files[:1]
    for before, file in pairwise(files):
        first, second = _SPLIT.fullmatch(before.name), _SPLIT.fullmatch(file.name)
        if first and second and int(second[2]) > (number := int(first[2]) + 1):
            whole.append(before.with_name(f"{first[1]}{number}{first[3]}"))
        whole.append(file)
    return whole


def _plainest(file: Path) -> Path:
    """The recorder deletes the plain file only when the compressed one is whole."""
    plain = file.with_name(file.name.removesuffix(".zstd"))
    return plain if plain.exists() else file
