"""A model's class names: the user's, the exporter's, or COCO's in its two numberings."""

import logging
from pathlib import Path

from amr_trt.frames.errors import UserError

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
            ours, theirs = next(p for p in zip(given, embedded, strict=True) if p[0] != p[1])
            log.warning("%s: `labels` says `%s` where the model says `%s`.", path, ours, theirs)
        return given or embedded
    return given or _assumed(classes, path)


def _assumed(classes: int, path: Path) -> tuple[str, ...]:
    for name, labels in LABEL_SETS.items():
        if len(labels) == classes:
            log.info("%s names none of its %d classes, so assuming %s.", path.name, classes, name)
            return labels
    log.warning("%s names no classes, so they are numbered. Add `labels` in a manifest.", path.name)
    return tuple(str(number) for number in range(classes))
