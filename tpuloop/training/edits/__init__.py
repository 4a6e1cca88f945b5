"""What hooks change that no `state_dict` holds: save it, or say that it cannot be saved.

A resume builds the job afresh and then loads it, so it forgets all that differs from the fresh job
and is in no `state_dict`. `Edits` notes how the job was built, and compares with that.
"""

from collections.abc import Callable
from typing import Any

from tpuloop.backends import Backend
from tpuloop.state import State
from tpuloop.training.edits.attributes import ModuleAttributes
from tpuloop.training.edits.frozen import FrozenWeights
from tpuloop.training.edits.structure import Structure
from tpuloop.training.edits.untracked import Untracked


class Edits:
    """Make it when building has ended, and before the restore. Every rank calls each method."""

    def __init__(
        self, state: State, engine: Any, backend: Backend, warn: Callable[[str], None]
    ) -> None:
        self._state, self._warn = state, warn
        self._structure = Structure(state)
        self._attributes = ModuleAttributes(state, backend)
        self._frozen = FrozenWeights(state, backend)
        self._untracked = Untracked(engine, state)

    def check_structure(self) -> None:
        """Refuse, or warn of, objects that a resume could not build. Cheap enough for each step."""
        self._report(self._structure.changes())

    def collect(self) -> None:
        """Bring what a checkpoint takes from State up to date."""
        self._state.refresh()
        self._report(self._structure.changes(thorough=True))
        self._report(self._untracked.changes())
        self._state.edits, lost, doubtful = self._attributes.changes()
        self._report(lost)
        self._state.inexact += [each for each in doubtful if each not in self._state.inexact]
        self._frozen.keep_changed()

    def _report(self, problems: dict[str, str]) -> None:
        for problem, advice in problems.items():
            if problem not in self._state.inexact:
                self._state.inexact.append(problem)
                self._warn(f"a resume will not be exact, because {problem}. {advice}")
