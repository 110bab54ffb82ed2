"""A model's class names: the user's, the exporter's, or COCO's in its two numberings."""

import logging
import unicodedata
from pathlib import Path

from amr_trt.core.errors import UserError

log = logging.getLogger(__name__)

_BY_CATEGORY_ID = """N/A,person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,\
fire hydrant,N/A,stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,\
zebra,giraffe,N/A,backpack,umbrella,N/A,N/A,handbag,tie,suitcase,frisbee,skis,snowboard,\
sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,N/A,\
wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,\
donut,cake,chair,couch,potted plant,bed,N/A,dining table,N/A,N/A,toilet,N/A,tv,laptop,\
mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,N/A,book,clock,vase,\
scissors,teddy bear,hair drier,toothbrush"""

COCO91 = tuple(_BY_CATEGORY_ID.split(","))
COCO80 = tuple(name for name in COCO91 if name != "N/A")
LABEL_SETS = {"coco80": COCO80, "coco91": COCO91}


def choose_labels(
    given: tuple[str, ...], embedded: tuple[str, ...], classes: int, path: Path
) -> tuple[str, ...]:
    if not classes:
        raise UserError(
            f"{path}: the outputs do not show how many classes there are. "
            "Name them all with `labels` in a manifest."
        )
    if given and len(given) != classes:
        raise UserError(
            f"{path}: `labels` has {len(given)} names, but the model has {classes} classes. "
            "List one name for each."
        )
    if len(embedded) == classes:
        if given and given != embedded:
            check_order(given, embedded, f"{path}: `labels`")
            ours, theirs = next(p for p in zip(given, embedded, strict=True) if p[0] != p[1])
            log.warning("%s: `labels` says `%s` where the model says `%s`.", path, ours, theirs)
        return given or embedded
    return given or _assumed(classes, path)


def check_order(given: tuple[str, ...], own: tuple[str, ...], where: str) -> None:
    """A class may be renamed, or take the name of another that keeps it. No name may move."""
    if len(given) != len(own):
        return
    for spelling in (str, _plain):
        pairs = list(zip(map(spelling, given), map(spelling, own), strict=True))
        kept = {ours for ours, theirs in pairs if ours == theirs}
        places = {theirs: number for number, (_, theirs) in enumerate(pairs)}
        for number, (ours, _) in enumerate(pairs):
            if ours in places and ours not in kept:
                raise UserError(
                    f"{where} is in another order than the model's own names: class {number} is "
                    f"`{own[number]}` and would be called `{given[number]}`, which is class "
                    f"{places[ours]}. List the names in the model's order: {_start(own)}."
                )


def _plain(name: str) -> str:
    """`Traffic_Light` is `traffic light`."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(c for c in folded if unicodedata.category(c)[0] not in "PZ") or name


def _start(names: tuple[str, ...]) -> str:
    return ", ".join(names[:10]) + ", and so on" * (len(names) > 10)


def _assumed(classes: int, path: Path) -> tuple[str, ...]:
    for name, labels in LABEL_SETS.items():
        if len(labels) == classes:
            log.info("%s names none of its %d classes, so assuming %s.", path.name, classes, name)
            return labels
    log.warning("%s names no classes, so they are numbered. Add `labels` in a manifest.", path.name)
    return tuple(str(number) for number in range(classes))
