"""The keys of generators that users hold themselves."""

from collections import Counter

from lightning_det.objects.generators import Generators, digest
from lightning_det.objects.keys import derive


class GeneratorKeys:
    """A generator's key is the digest of its initial state, so that equal generators stay equal.

    The keys go into the checkpoint, since an unseeded generator starts from another state in each process.
    """

    def __init__(self) -> None:
        self.keys: dict[str, int] = {}
        self.moved: set[str] = set()  # by the user's own code
        self._digests: dict[str, int] = {}

    def enrol(self, generators: Generators) -> None:
        """Gives each a key. One that was built anew under a known name, as by a reload, keeps the name's key."""
        key_of_state: dict[int, int] = {}
        uses: Counter[int] = Counter()
        for name, generator in generators.items():
            state = self._digests[name] = digest(generator)
            if uses[id(generator)]:
                # One object that two loaders share gives them different draws, unlike two equal objects.
                self.keys[name] = derive(key_of_state[state], uses[id(generator)])
            else:
                known = self.keys.get(name, state)
                self.keys[name] = key_of_state.setdefault(state, state if known in key_of_state.values() else known)
            uses[id(generator)] += 1

    def follow(self, generators: Generators) -> dict[str, int]:
        """The keys of enrolled generators. Keyed use leaves them unchanged, so a change is the user's new seed."""
        for name in generators.keys() & self.keys.keys():
            state = digest(generators[name])
            if self._digests.setdefault(name, state) != state:
                self.keys[name] = self._digests[name] = state
                self.moved.add(name)
        return {name: self.keys[name] for name in generators if name in self.keys}

    def load(self, keys: dict[str, int]) -> None:
        self.keys = dict(keys)
        self._digests = {}
