"""What users may set. It stands apart so that SciPy is loaded only where tracking is on."""

from dataclasses import dataclass

from amr_trt.core.options import options_of, setting


@dataclass(frozen=True)
class TrackConfig:
    track_keep_s: float = setting(2.0, "How long an unseen object keeps its ID.", between=(0.1, 60))
    track_confirm: float = setting(
        0.9,
        "An object gets an ID once its scores add up to this; with 0, every box has one.",
        between=(0, 100),
    )


@dataclass(frozen=True)
class ReuseConfig:
    infer_every: int = setting(
        0, "Infer on every Nth frame, and predict between; 0 for off.", between=(0, 1000)
    )
    infer_on_change: float = setting(
        0.0, "Infer when this share of the picture has changed; 0 for off.", between=(0, 1)
    )
    max_reuse_ms: float = setting(
        500.0, "Never predict from an inference older than this.", between=(0, 2000)
    )

    @property
    def enabled(self) -> bool:
        return self.infer_every > 1 or (self.infer_every == 0 and self.infer_on_change > 0)


TRACK_OPTIONS = options_of(TrackConfig)
REUSE_OPTIONS = options_of(ReuseConfig)
