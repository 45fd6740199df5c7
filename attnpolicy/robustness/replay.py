"""Making a saved failure happen again."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import attnpolicy
from attnpolicy.errors import InputError
from attnpolicy.policy import Policy

from .cases import Case, Showing
from .footage_cases import show_moment
from .game_cases import show_game
from .harness import opened
from .own import import_all, require_imported
from .perturbations import Perturbation


class Replay(NamedTuple):
    case: Case
    showing: Showing
    same_policy: bool

    @property
    def fails(self) -> bool:
        return self.showing.fails

    @property
    def exact(self) -> bool:
        """Whether every input of the network and every action was as recorded."""
        return self.showing.trace == self.case.trace


def replay(
    case: Case | str | os.PathLike[str],
    policy: Policy | str | os.PathLike[str] | None = None,
    *,
    frames: str | os.PathLike[str] | None = None,
    imports: Iterable[str] = (),
    own: Iterable[Perturbation] = (),
) -> Replay:
    """Play a case again, with its own policy file or another policy. `own` gives functions that cannot be imported."""
    case = case if isinstance(case, Case) else Case.read(Path(case))
    imported, own = import_all(imports), list(own)
    given = {layer.name for perturbation in own for layer in perturbation.layers()}
    own += [function.build(imported) for function in case.functions if function.name not in given]
    perturbation = case.perturbation.build(own) if case.perturbation else None
    if case.game and ":" in case.game.env.id:
        require_imported(case.game.env.id, imported)
    if case.game and frames is not None:
        raise InputError("This case is a live game, so it takes no --frames.")
    with opened(policy or _its_file(case), case.game.env.id if case.game else None) as playing:
        if case.game:
            showing = show_game(playing, case.game, case.seed, perturbation)
        else:
            assert case.recording is not None
            place = case.recording.changed(path=os.fspath(frames or case.recording.path))
            showing = show_moment(playing, place, case.seed, perturbation)
        return Replay(case, showing, playing.version == case.policy_version)


def _its_file(case: Case) -> Policy:
    """A case is a stored file, so it may not have a server called or a module imported."""
    try:
        return attnpolicy.load(case.policy)
    except InputError:
        raise InputError(
            f"The case's policy, {case.policy}, is not a policy file here. Name the policy with --policy."
        ) from None
