"""What a pipeline is doing while it is being made, for another thread to report."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from amr_trt.core.health import State

_RECHECK_S = 0.1


@dataclass(frozen=True, eq=False)
class StartupStep:
    model: str
    state: State
    reason: str
    may_hang: bool = False  # It should end soon, unlike a download or a build.


class Startup:
    def __init__(self, is_hot: Callable[[], bool] = lambda: False) -> None:
        self.is_hot = is_hot
        self.step: StartupStep | None = None

    def on_gpu(self, model: str, reason: str) -> AbstractContextManager[None]:
        return self._during(StartupStep(model, State.STARTING, reason, may_hang=True))

    def on_cpu(self, model: str, reason: str) -> AbstractContextManager[None]:
        return self._during(StartupStep(model, State.STARTING, reason))

    @contextmanager
    def building(self, model: str, name: str) -> Iterator[Callable[[], bool]]:
        """A build loads the GPU fully for minutes, so it waits for a cool board."""
        waiting = f"{name} has no engine yet, and the board is too hot to build one."
        if self.is_hot():
            with self._during(StartupStep(model, State.BUILDING, waiting)):
                while self.is_hot():
                    time.sleep(_RECHECK_S)
        with self._during(
            StartupStep(model, State.BUILDING, f"Building {name}. This takes minutes.")
        ):
            yield self.is_hot

    @contextmanager
    def _during(self, step: StartupStep) -> Iterator[None]:
        outer, self.step = self.step, step
        try:
            yield
        finally:
            self.step = outer
