"""The base of the overrides that work with one `Fit`."""

from lightning_det.core.phases import Phase
from lightning_det.trainer.fit import Fit
from lightning_det.trainer.internals.patches import Mixin


class FitMixin(Mixin):
    _det: Fit

    def _det_enter(self, phase: Phase) -> None:
        self._det.phases.enter(phase)
        # A compiled step may call hooks, and would be compiled anew for each count.
        self._det.hooks.begin_rounds(counted=phase is not Phase.STEP)
