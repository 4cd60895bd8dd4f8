"""The way forward, added to the error with which PyTorch refuses a nondeterministic operator."""

_REFUSAL = "does not have a deterministic implementation"
_PREFIX = "\n\nlightning_det: "
_OTHER_WAYS = (
    "run that operator on CPU tensors, write it with operators listed in docs/kernels.md, or pass warn_only=True to "
    "Deterministic() or deterministic_mode(), which lets it run but gives up exact repeats."
)


def add_way_forward(error: BaseException, kernels: bool) -> None:
    """Extend the message in place, so that the error keeps its type and traceback. Other errors are left alone."""
    message = str(error) if isinstance(error, RuntimeError) else ""
    if _REFUSAL not in message or _PREFIX in message:
        return
    if kernels:
        advice = f"there is no deterministic kernel for this call. To go on, {_OTHER_WAYS}"
    else:
        advice = f"its kernels are off, and kernels=True covers most such operators. Otherwise {_OTHER_WAYS}"
    error.args = (message + _PREFIX + advice,)
