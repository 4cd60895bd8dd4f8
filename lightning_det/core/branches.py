"""The names of the deliberate changes that have led to this run."""


class Branches:
    def __init__(self, asked_for: str | None) -> None:
        self._asked_for = asked_for
        self.names = [asked_for] if asked_for else []
        self.begun: str | None = None  # the name, if the checkpoint that this run resumes is from before it

    @property
    def current(self) -> str | None:
        return self.names[-1] if self.names else None

    def inherit(self, names: list[str]) -> None:
        self.begun = None if self._asked_for in names else self._asked_for
        self.names = [*names, self.begun] if self.begun else list(names)
