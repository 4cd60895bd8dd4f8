"""Finds each recorded place in the present run, where modules may have been renamed, added or removed."""

from collections.abc import Callable

from lightning_det.diagnose.golden.baseline import Place, first_sketch, tags_of
from lightning_det.diagnose.golden.trial import Trial


def matched(places: list[Place], trial: Trial, phase: str, factor: float) -> dict[str, Place]:
    """The recorded place for each present name that has one, in the present order of execution.

    Values go before names, since a new layer in a `Sequential` takes over the name of the next. A place is close
    if it lies within `factor` times the far twin's distance.
    """
    tags = {name: text[: len(places[0].tags)] for name, text in tags_of(trial, phase).items()} if places else {}
    sizes = {name: first_sketch(trial, phase, name).size for name in tags}

    def is_equal(name: str, place: Place) -> bool:
        return sizes[name] == place.size and place.tags.startswith(tags[name])

    def is_close(name: str, place: Place) -> bool:
        if sizes[name] != place.size or not place.gauge or place.gauged_step >= len(trial.steps):
            return False
        sketch = trial.steps[place.gauged_step].at(phase, name)
        limit = min(factor * place.gauge.far, place.gauge.norm / 2)
        return sketch is not None and place.gauge.distance_to(sketch) <= limit

    found: dict[str, Place] = {}
    left = {place.name: place for place in places}

    def pair(fits: Callable[[str, Place], bool], *, by_name: bool) -> None:
        for name in [name for name in tags if name not in found]:
            candidates = ([left[name]] if name in left else []) if by_name else left.values()
            if place := next((place for place in candidates if fits(name, place)), None):
                found[name] = left.pop(place.name)

    for fits in (is_equal, is_close):
        pair(fits, by_name=True)
        pair(fits, by_name=False)
    pair(lambda name, place: True, by_name=True)
    new = [name for name in tags if name not in found]
    if [sizes[name] for name in new] == [place.size for place in left.values()]:  # renamed, and changed too
        found.update(zip(new, left.values(), strict=True))
    return {name: found[name] for name in tags if name in found}
