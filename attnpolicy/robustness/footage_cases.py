"""A failure at one frame of a recording: reading up to it, shrinking it, and showing it."""

from collections import deque
from collections.abc import Sequence
from contextlib import closing
from functools import cache

from attnpolicy.errors import InputError
from attnpolicy.frames import Pixels
from attnpolicy.pictures import side_by_side, thumbnail
from attnpolicy.policy import Policy

from .behaviour import remembers
from .cases import MAX_LEAD_IN, NoCaseError, OnRecording, Showing, Trace, digest_of
from .perturbations import Perturbation
from .screening import Reel, Shot
from .shrink import shrink

LEAD_IN_BYTES = 2**26
CLIP_FRAMES = 12
CLIP_RATE = 4


class _Excerpt:
    """The last frames up to one moment, and what the policy remembers of the clean ones before them."""

    def __init__(self, policy: Policy, reel: Reel, frame: int, lead_in: int | None = None) -> None:
        self._policy, self._reel, self.shots = policy, reel, deque[Shot]()
        policy.pin()  # the state before the lead-in fits no other version
        self._before = policy.episode()
        with closing(reel.shots()) as shots:
            for shot in shots:
                self.lead_in = lead_in or min(MAX_LEAD_IN, policy.spec.frames.stack + LEAD_IN_BYTES // shot.frame.size)
                if shot.step == 0:
                    self.shots.clear()
                    self._before.close()
                    self._before = policy.episode()
                self.shots.append(shot)
                if len(self.shots) > self.lead_in:
                    old = self.shots.popleft()
                    if policy.spec.state_size:
                        self._before.act(old.frame, reward=old.reward)
                if shot.number >= frame:
                    break
        self._before.close()
        if not self.shots or self.shots[-1].number != frame:
            raise InputError(f"{reel.path} has no frame {frame:,}. Is it the recording that was tested?")

    def play(self, perturbation: Perturbation | None, last: int = MAX_LEAD_IN) -> list[tuple[Pixels, int, str]]:
        """The thumbnail, action and digest of each of the `last` frames."""
        effect, played = perturbation and perturbation.start(self.shots[0].seed), []
        with self._policy.episode() as episode:
            episode.observation, episode.state = self._before.observation, self._before.state
            for shot in list(self.shots)[-last:]:
                frame = effect.frame(shot.frame, shot.step) if effect else shot.frame
                action = episode.act(frame, reward=shot.reward).action
                action = effect.action(action, shot.step) if effect else action
                assert episode.observation is not None
                played.append((thumbnail(frame), action, digest_of([episode.observation.tobytes(), b"%d" % action])))
        return played

    def show(self, perturbation: Perturbation | None) -> Showing:
        clean, perturbed, names = self.play(None), self.play(perturbation), self._policy.spec.actions
        before, after = clean[-1][1], perturbed[-1][1]
        trace = Trace(clean=before, perturbed=after, digest=digest_of(digest.encode() for *_, digest in perturbed))
        cause = perturbation.description if perturbation else "No perturbation"
        summary = (
            f"{cause}: frame {self.shots[-1].number} gets the action {names[after]}, against {names[before]} clean."
        )
        clip = [
            side_by_side([(a[0], f"clean: {names[a[1]]}"), (b[0], f"perturbed: {names[b[1]]}")])
            for a, b in list(zip(clean, perturbed, strict=True))[-CLIP_FRAMES:]
        ]
        return Showing(trace, before != after, summary, clip + clip[-1:] * CLIP_RATE, CLIP_RATE)

    def shrunk(self, perturbation: Perturbation) -> Perturbation | None:
        lasting = remembers(self._policy) or any(layer.kind.remembers for layer in perturbation.layers())
        last = MAX_LEAD_IN if lasting else self._policy.spec.frames.stack
        action = cache(lambda candidate: self.play(candidate, last)[-1][1])
        if action(perturbation) == action(None):
            return None
        span = self.shots[0].step, self.shots[-1].step
        return shrink(perturbation, lambda candidate: action(candidate) != action(None), lambda _: span)


def shrink_moments(
    policy: Policy, reel: Reel, frames: Sequence[int], perturbation: Perturbation
) -> tuple[OnRecording, Perturbation, Showing]:
    """Shrink the first of these frames whose action can be changed by perturbing its lead-in alone."""
    for frame in frames:
        excerpt = _Excerpt(policy, reel, frame)
        if (shrunk := excerpt.shrunk(perturbation)) and (showing := excerpt.show(shrunk)).fails:
            return OnRecording(path=reel.path, every=reel.every, frame=frame, lead_in=excerpt.lead_in), shrunk, showing
        del excerpt  # before the next one is read
    raise NoCaseError("The worst moments do not recur when only the frames just before them are perturbed.")


def show_moment(policy: Policy, place: OnRecording, seed: int, perturbation: Perturbation | None) -> Showing:
    return _Excerpt(policy, Reel(place.path, seed, place.every), place.frame, place.lead_in).show(perturbation)
