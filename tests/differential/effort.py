"""How hard Hypothesis looks: at the same few programs each time, or at as many new ones as PROGRAMS says."""

import os

from hypothesis import HealthCheck, Phase, settings


def looking_at(usual_number, *, share=1.0):
    """`share` is this test's part of PROGRAMS."""
    asked = int(os.environ.get("PROGRAMS") or 0)
    return settings(
        max_examples=max(round(asked * share), 1) if asked else usual_number,
        derandomize=not asked,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink] if asked else [Phase.generate],  # shrinking takes minutes
        suppress_health_check=[HealthCheck.too_slow],
    )
