"""One model through labelled pictures, and its figures for whatever it gives."""

from dataclasses import dataclass
from typing import Any

from amr_trt.core.errors import UserError, suggest
from amr_trt.core.options import AUTO, Auto, options_of, setting
from amr_trt.core.progress import Progress
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.replay.accuracy import Curve, Dataset, MaskFolder, MaskScore, results

LEAST_SCORE = 0.01  # mAP is the area under a curve that runs on through the faint boxes.


@dataclass(frozen=True)
class EvalSettings:
    threshold: float | Auto = setting(  # noqa: RUF009
        AUTO,
        "The robot's `score`, at which precision and recall are given. With `auto`, it is "
        "`--score` if you raise that, and else the nodes' default.",
        between=(0, 1),
    )
    class_scores: tuple[str, ...] = setting(
        (), "The robot's own thresholds for some labels, each as LABEL=SCORE."
    )
    head: str = setting("", "The mask to score, if the model gives several. If empty, the first.")


EVAL_OPTIONS = options_of(EvalSettings)


def evaluate(
    pipeline: SerialPipeline,
    labels: Dataset | MaskFolder,
    settings: EvalSettings,
    progress: Progress,
) -> tuple[dict[str, Any], dict[str, Curve]]:
    """The figures in percent, and for a detector each class's curve."""
    model, (lane,) = pipeline.model, pipeline.lanes.values()
    outcomes = progress(pipeline.process(labels.frames()), len(labels.files), "")
    if model.task.mask_labels:
        head = _head(pipeline, labels, settings.head)
        score = MaskScore(names := model.task.mask_labels[head])
        for index, result in enumerate(results(outcomes)):
            (found,) = (mask.classes for mask in result.detections.masks if mask.name == head)
            score.add(labels.mask(index, names), found)
        return {"head": head, **score.figures()}, {}
    model.require_boxes()
    if isinstance(labels, MaskFolder):
        raise UserError(f"{model.name} gives boxes, and these are masks. Give COCO or YOLO labels.")
    ids, cut = labels.categories(model.labels), lane.selection.score
    usual: float | Auto = cut if cut > LEAST_SCORE else AUTO
    wanted = usual if settings.threshold == AUTO else settings.threshold
    selection = model.select(wanted, lane.selection.iou, (), settings.class_scores)
    if (lowest := selection.lowest_score) < cut:
        raise UserError(f"`--score` {cut:g} hides what a threshold of {lowest:g} keeps. Lower it.")
    own = {ids[model.labels[n]]: s for n, s in selection.class_scores if model.labels[n] in ids}
    outlined = model.task.has_instances and labels.outlines(model.labels)
    entries = labels.gather(outcomes, ids, outlined)
    boxes = [{k: v for k, v in entry.items() if k != "segmentation"} for entry in entries]
    figures, curves = labels.evaluate(boxes, None, lambda id_: own.get(id_, selection.score))
    figures["threshold"] = selection.score
    if outlined:  # Without boxes, pycocotools takes an object's size from its mask.
        masks = [{k: v for k, v in entry.items() if k != "bbox"} for entry in entries]
        figures["instances"], _ = labels.evaluate(
            masks, None, lambda id_: own.get(id_, selection.score), "segm"
        )
    return figures, curves


def _head(pipeline: SerialPipeline, labels: Dataset | MaskFolder, chosen: str) -> str:
    model, heads = pipeline.model, pipeline.model.task.mask_labels
    if chosen and chosen not in heads:
        raise UserError(f"{model.name} has no mask called `{chosen}`. {suggest(chosen, heads)}")
    for head in [chosen] if chosen else heads:
        if labels.outlines(heads[head]):
            return head
    names = ", ".join(heads[chosen or next(iter(heads))][1:4])
    raise UserError(
        f"{model.name} gives masks, and the labels outline none of its classes, such as {names}. "
        "Give polygons of those classes, or a folder of PNG masks."
    )
