"""A first manifest for a model: what its file shows, and a question for all that it does not.

A wrong guess would give plausible results, so what is in doubt stays a comment, and the manifest
does not load until the user has answered.
"""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from amr_trt.core.errors import UserError
from amr_trt.model.clues import parsed
from amr_trt.model.families import FAMILIES, is_unlikely
from amr_trt.model.graph import listed
from amr_trt.model.labels import LABEL_SETS
from amr_trt.model.load import ENGINE_SUFFIXES
from amr_trt.model.manifest import VERSION
from amr_trt.model.reading import GraphFile, GraphSummary
from amr_trt.model.recognise import candidates, recognise
from amr_trt.model.task_families import DEPTH, TASK_FAMILIES
from amr_trt.onboarding.text import Commented
from amr_trt.tasks.segmentation.heads import MAX_CLASSES

_USUAL_SIZE = 640, 640


class DraftManifest(Commented):
    """It loads as it is if `complete`. `labels` are those of its boxes, and None if it has none."""

    def __init__(self, model: Path, source: str, sha256: str) -> None:
        super().__init__()
        self.complete = True
        self.labels: tuple[str, ...] | None = ()
        self.comment(f"How to run {model.name}. docs/models.md explains each key.")
        self.keys(version=VERSION, source=source, sha256=sha256)
        if model.suffix.lower() in (*ENGINE_SUFFIXES, ".safetensors"):
            self._need(f"Give `family`, one of: {', '.join(FAMILIES)}.", family="detr")
            self._need_size(_USUAL_SIZE)
            self._ask_labels(0)
            self._ask_preprocess("")
            return
        summary = self._summary(model)
        if summary.weights:
            self.keys(weights_sha256=dict(summary.weights))
        self._describe(model, summary)

    def _need(self, question: str, **examples: object) -> None:
        self.complete = False
        self.ask(question, **examples)

    def _need_size(self, size: tuple[int, int]) -> None:
        example = dict(zip(("width", "height"), size, strict=True))
        self._need("Give `input_size`, the size that the model was trained at.", input_size=example)

    def _summary(self, model: Path) -> GraphSummary:
        try:
            return GraphFile(model, None, None).summary()
        except UserError as error:
            if "`input_size`" not in str(error):
                raise
        summary = GraphFile(model, _USUAL_SIZE, None).summary()  # It takes any size.
        match parsed(summary.facts.metadata.get("imgsz", "")):
            case [int(height), int(width)] if min(height, width) > 0:
                self.keys(input_size={"width": width, "height": height})
                return GraphFile(model, (width, height), None).summary()
        self._need_size(_USUAL_SIZE)
        return summary

    def _describe(self, model: Path, summary: GraphSummary) -> None:
        facts, names = summary.facts, summary.clues.names
        heads, _ = candidates(facts, summary.clues, len(names) or summary.clues.ranked_classes)
        try:
            family, _ = recognise(facts, summary.clues, model, None)
            self.keys(family=family)
        except UserError as error:
            family, likely = "", [n for n in heads if not is_unlikely(heads[n], summary.clues)]
            if not self._ask_family(model, summary, likely, str(error)):
                self.labels = None
                self._ask_preprocess(family)
                return
        counts = {head.classes for name, head in heads.items() if family in ("", name)}
        count = counts.pop() if len(counts) == 1 else 0
        known = next((name for name, labels in LABEL_SETS.items() if len(labels) == count), "")
        if family == DEPTH:
            self.labels = None
            self.ask("Set `metric` if the model gives metres.", metric=True)
        elif names:
            self.labels = names
            self.comment("The model's own names.")
            self.keys(labels=names)
        elif known and family:
            self.labels = LABEL_SETS[known]
            self.ask(
                f"Check `labels`. The model does not name its {count} classes, so "
                "COCO's names are assumed."
            )
            self.keys(labels=known)
        else:
            self._ask_labels(count, known)
        self._ask_preprocess(family)

    def _ask_family(self, model: Path, summary: GraphSummary, fit: list[str], why: str) -> bool:
        """Gives whether it may be a detector."""
        facts, choices = summary.facts, {name: FAMILIES[name].expects for name in fit}
        for name, family in TASK_FAMILIES.items():
            with suppress(UserError):
                family(model).task(facts, ())
                choices[name] = family.expects
        masks = {n: s[1] for n, s in facts.outputs.items() if len(s) == 4 and s[1] <= MAX_CLASSES}
        choices |= {"segmentation": "a plane for each class"} if masks and not fit else {}
        if not choices:
            self._need(why, family="my_family.py:MyFamily")
            return True
        self._need(
            f"Give `family`. Its outputs, {listed(facts.outputs)}, fit {' or '.join(choices)}."
        )
        for name, expects in choices.items():
            self.comment(f"{name} has {expects}.")
            self.suggest(family=name)
        if "segmentation" in choices:
            heads = {name: _numbered(max(planes, 2)) for name, planes in masks.items()}
            self.ask("For `segmentation`, name each output's classes in `heads`.", heads=heads)
        if DEPTH in choices:
            self.ask(f"For `{DEPTH}`, set `metric` if the model gives metres.", metric=True)
        return bool(choices.keys() - {"segmentation", DEPTH})

    def _ask_labels(self, count: int, known: str = "") -> None:
        classes = f"its {count} classes" if count else "all its classes"
        question = f"Give `labels`: the names of {classes}, in order, or {' or '.join(LABEL_SETS)}."
        # With a count, it runs meanwhile, and its classes are numbered.
        (self.ask if count else self._need)(question, labels=known or _numbered(count or 2))

    def _ask_preprocess(self, family: str) -> None:
        question = "Check `preprocess` against the model's training, which its file does not show. "
        if not family:
            example = {"resize": "stretch", "channels": "rgb", "scale": 1 / 255}
            self.ask(
                f"{question}If you leave it out, its family's usual values are used.",
                preprocess=example,
            )
            return
        self.ask(f"{question}These values are usual for {family}.")
        self.comment("value = (pixel * scale - mean) / std")
        self.keys(preprocess=asdict((TASK_FAMILIES.get(family) or FAMILIES[family]).preprocess))


def _numbered(count: int) -> list[str]:
    return [f"class_{number}" for number in range(count)]
