"""What a new model must show on recent frames before it replaces the one that runs."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from amr_trt.core.frame import Frame
from amr_trt.core.results import Detections, Result, Selection


class TriedModel(Protocol):
    """What the rules may know of a model."""

    @property
    def name(self) -> str: ...

    @property
    def sha256(self) -> str: ...

    @property
    def labels(self) -> tuple[str, ...]: ...


@dataclass(frozen=True, eq=False)
class TrialFrame:
    """A recent frame, with what the model of that time found: nothing, if it failed."""

    frame: Frame
    people: Collection[str]  # The labels that its camera's scene takes for people.
    labels: tuple[str, ...] = ()
    found: Detections = field(default_factory=Detections.without_boxes)


class TrialNotes(NamedTuple):
    """For the answer to an update that passed."""

    figure: str = ""  # Such as "detections: 3".
    remark: str = ""  # A whole sentence.


class TrialRules:
    """A task's part of the trial. A check refuses the update by raising `UserError`.

    Whatever the task, the model must also give a result for every frame, and in time.
    """

    def kept(self, found: Detections) -> Detections:
        """A copy of as much as `judge` needs. This runs on the path of a frame, but seldom."""
        return deepcopy(found)

    def is_vital(self, result: Result, selection: Selection, people: Collection[str]) -> bool:
        """Whether to keep this frame even when others follow. This runs for most frames."""
        return False

    def check_labels(
        self, old: TriedModel, new: TriedModel, selection: Selection, samples: Sequence[TrialFrame]
    ) -> None:
        """Before the new model's engine is built. `selection` is the old model's."""

    def judge(
        self,
        new: TriedModel,
        selection: Selection,
        samples: Sequence[TrialFrame],
        found: Sequence[Detections],
    ) -> TrialNotes:
        """`found` has what the new model gave for each sample, as `kept` left it."""
        return TrialNotes(remark="Its task has no rule to compare it with the old model.")
