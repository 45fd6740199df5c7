"""Hypothesis strategies over perturbations. They shrink towards no change, and print as the code that makes them."""

from hypothesis import strategies as st

from attnpolicy.errors import InputError

from .perturbations import CATALOGUE, Perturbation, compose, during, make
from .perturbations.catalogue import select

STEPS = 100  # between no change and the strongest asked for


def perturbations(
    *which: str | Perturbation, up_to: float | None = None, severity: int | None = None, **options: object
) -> st.SearchStrategy[Perturbation]:
    """Draw one of `which`, from no change up to the strength `up_to` or up to a severity, by default 5.

    `which` holds names, families and perturbations, such as a user's own, whose strength is then the strongest.
    The default is every kind that shows in a single frame.
    """
    named = [name for name in which if not isinstance(name, Perturbation)]
    kinds = select(named) if which else [kind for kind in CATALOGUE.values() if not kind.remembers]
    if (up_to is not None and len(kinds) != 1) or (not kinds and (severity is not None or options)):
        raise InputError("Name one perturbation for up_to, which is in its unit. Several can share a severity.")
    severity = 5 if up_to is None and severity is None else severity
    strongest = [make(kind.name, up_to, severity=severity, **options) for kind in kinds]
    strongest += [given for given in which if isinstance(given, Perturbation)]
    shares = st.integers(0, STEPS).map(lambda step: step / STEPS)
    return st.tuples(st.sampled_from(strongest), shares).map(lambda pair: pair[0].weakened(pair[1]))


def compositions(parts: st.SearchStrategy[Perturbation], max_size: int = 3) -> st.SearchStrategy[Perturbation]:
    """Draw up to `max_size` of `parts`, one after another."""
    return st.lists(parts, min_size=1, max_size=max_size).map(lambda drawn: compose(*drawn))


def windows(inside: st.SearchStrategy[Perturbation], steps: int) -> st.SearchStrategy[Perturbation]:
    """Draw a perturbation that acts in some stretch of the first `steps`."""
    step = st.integers(0, steps - 1)
    return st.tuples(inside, step, step).map(lambda drawn: during(drawn[0], *sorted(drawn[1:])))


def seeds() -> st.SearchStrategy[int]:
    """Draw a seed for `Perturbation.start`."""
    return st.integers(0, 2**31 - 1)
