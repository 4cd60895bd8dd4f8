"""The Lightning releases whose private parts this package has been tested against."""

from typing import TYPE_CHECKING

from lightning_det.core.messages import Messages
from lightning_det.trainer.namespaces import in_namespace_of

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

TESTED = ("2.5", "2.6")


def warn_if_untested(trainer: "Trainer", messages: Messages) -> None:
    version = in_namespace_of(trainer, "__version__")
    if ".".join(version.split(".")[:2]) not in TESTED:
        messages.warn(
            f"Lightning {version} is untested; {' and '.join(TESTED)} are tested. Resuming relies on Lightning's "
            "loops, so try one resume before a long run, or install a tested version."
        )
