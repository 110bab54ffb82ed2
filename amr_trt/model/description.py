"""A model as data, which both back ends read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from amr_trt.core.errors import UserError, suggest
from amr_trt.core.options import AUTO, Auto
from amr_trt.core.results import Selection, parse_class_scores
from amr_trt.core.sensor import ModelInput
from amr_trt.core.task import Shapes, Task
from amr_trt.sensors.camera.input import PictureInput
from amr_trt.tasks.boxes.prompted import PROMPTED_SCORE, Perform, PromptedBoxes, in_place
from amr_trt.tasks.boxes.task import Boxes


def chosen_score(score: float | Auto, prompted: bool) -> float:
    return score if score != AUTO else PROMPTED_SCORE if prompted else Selection.score


@dataclass(frozen=True)
class EngineFacts:
    """What a graph or a built engine says of itself."""

    input_name: str
    input_shape: tuple[int, ...]
    outputs: Shapes
    metadata: Mapping[str, str]

    @property
    def input_size(self) -> tuple[int, int]:
        """The width and height of the picture that it takes."""
        return self.input_shape[-1], self.input_shape[-2]


@dataclass(frozen=True, eq=False)
class Model:
    """`file_sha256` is of the user's file, and `sha256` also covers any files that hold its
    weights. `graph_sha256` is of the static graph that runs.

    With an `engine_path`, the user's file is a built engine, and there is no graph to read.
    """

    name: str
    family: str
    sha256: str
    graph_sha256: str
    read_graph: Callable[[], bytes]
    input: ModelInput
    outputs: Shapes
    task: Task
    quantized: bool = False
    accuracy: Mapping[str, Any] = field(default_factory=dict)
    engine_path: Path | None = None
    downloads: Mapping[Path, Path] = field(default_factory=dict)  # By their place in a cache.
    manifest_sha256: str = ""
    size_bytes: int = 0  # Of the user's files.
    file_sha256: str = ""

    @property
    def labels(self) -> tuple[str, ...]:
        return self.task.labels

    @property
    def tensors(self) -> Shapes:
        return {self.input.name: self.input.shape, **self.outputs}

    @property
    def picture(self) -> PictureInput:
        """Its input, for work that only pictures allow."""
        if not isinstance(self.input, PictureInput):
            raise UserError(f"{self.name} takes no pictures, and this works on them. Give another.")
        return self.input

    def require_boxes(self) -> Boxes:
        """Its task, for work that only boxes allow."""
        if not isinstance(self.task, Boxes):
            gives = "masks" if self.task.mask_labels else "no boxes"
            raise UserError(f"{self.name} gives {gives}, and this works on boxes. Give a detector.")
        return self.task

    @property
    def takes_prompts(self) -> bool:
        return isinstance(self.task, PromptedBoxes)

    @property
    def prompts(self) -> tuple[str, ...]:
        return self.task.prompts if isinstance(self.task, PromptedBoxes) else ()

    def prompted(self, prompts: Sequence[str], perform: Perform = in_place) -> "Model":
        """The same graph, looking for these, or with none for its manifest's."""
        if isinstance(self.task, PromptedBoxes):
            return replace(self, task=self.task.asking(prompts, perform))
        if prompts and self.task.has_boxes:
            raise UserError(
                f"`prompts` is set, and {self.name} knows only the classes that it was trained on. "
                "Use the model `owlvit`. Among several models, set `NAME.prompts` for that one."
            )
        return self

    def select(
        self,
        score: float | Auto,
        iou: float,
        classes: Iterable[str] = (),
        class_scores: Iterable[str] = (),
    ) -> Selection:
        """A selection by class names, where none means all. Only boxes are selected by class."""
        queries = self.task.queries if isinstance(self.task, PromptedBoxes) else None
        if self.takes_prompts and not queries:
            raise UserError(
                f"{self.name} finds only what you name, and `prompts` is empty. "
                "Give some, such as `--prompts forklift person`."
            )
        wanted = {name for name in classes if name and self.task.has_boxes}
        scores = parse_class_scores(class_scores) if self.task.has_boxes else {}
        for key, names in (("classes", wanted), ("class_scores", set(scores))):
            for name in sorted(names.difference(self.labels)):
                raise UserError(
                    f"`{key}` names `{name}`, which {self.name} does not detect. "
                    + suggest(name, self.labels)
                )
        chosen = frozenset(i for i, label in enumerate(self.labels) if label in wanted)
        own = tuple((i, scores[label]) for i, label in enumerate(self.labels) if label in scores)
        return Selection(chosen_score(score, self.takes_prompts), iou, chosen or None, own, queries)


Choices = Mapping[str, tuple[Model, Selection]]  # What each of a robot's models is to be, by name.
