"""What users may set. It stands apart so that SciPy is loaded only where tracking is on."""

from dataclasses import dataclass

from amr_trt.core.options import Option


@dataclass(frozen=True)
class TrackConfig:
    track_keep_s: float = 2.0
    track_confirm: float = 0.9


TRACK_OPTIONS = {
    "track_keep_s": Option(
        float, TrackConfig.track_keep_s, "An unseen object keeps its ID so long.", between=(0.1, 60)
    ),
    "track_confirm": Option(
        float,
        TrackConfig.track_confirm,
        "An object gets an ID when its scores add up to this.",
        between=(0, 100),
    ),
}


@dataclass(frozen=True)
class ReuseConfig:
    infer_every: int = 0
    infer_on_change: float = 0.0
    max_reuse_ms: float = 500.0

    @property
    def enabled(self) -> bool:
        return self.infer_every > 1 or (self.infer_every == 0 and self.infer_on_change > 0)


REUSE_OPTIONS = {
    "infer_every": Option(
        int, 0, "Infer on every Nth frame, and predict between; 0 for off.", between=(0, 1000)
    ),
    "infer_on_change": Option(
        float, 0.0, "Infer when this share of the picture has changed; 0 for off.", between=(0, 1)
    ),
    "max_reuse_ms": Option(
        float,
        ReuseConfig.max_reuse_ms,
        "Never predict from an inference older than this.",
        between=(0, 2000),
    ),
}
