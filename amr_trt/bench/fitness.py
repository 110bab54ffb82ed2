"""Whether a supervisor should be content with the nodes. That asks less than `Health.seeing`."""

from amr_trt.core.health import CAMERA, Health, State

_BROKEN = (State.STALE, State.FAILED)


def is_well(health: Health) -> bool:
    """Starting, building and standby are no faults: a restart would only begin them again."""
    if any(part.required and part.state is State.FAILED for part in health.parts):
        return False
    if any(part.state is State.BUILDING for part in health.parts):
        return True  # Nothing takes frames yet, so the rest may well be stale.
    has_eyes = any(part.state not in _BROKEN for part in health.parts if part.kind == CAMERA)
    return has_eyes and not any(
        part.required and part.state is State.STALE for part in health.parts
    )
