import copy

import ale_py
import gymnasium
import numpy as np
import pytest
import toys
from gymnasium import spaces, wrappers
from gymnasium.utils.env_checker import check_env

from attnpolicy import InputError
from attnpolicy.robustness.perturbations import CATALOGUE, compose, make
from attnpolicy.robustness.wrapper import Perturbed

# The checker remarks on any wrapper at all.
pytestmark = pytest.mark.filterwarnings("error", "ignore:.*is different from the unwrapped version")


def cue(**options):
    return gymnasium.make("Cue-v0", **options)


def play(env, seed, actions=(0, 1, 2)):
    return np.stack([env.reset(seed=seed)[0].copy(), *(env.step(action)[0].copy() for action in actions)])


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize("name", CATALOGUE)
def test_gymnasiums_checker_passes(name, grey):
    check_env(Perturbed(cue(grey=grey), make(name, severity=5)))


def test_the_frames_are_those_of_the_perturbation_and_the_world_is_unchanged():
    perturbation = compose(make("gaussian_noise"), make("delayed_frames", 1))
    env, plain, effect = Perturbed(cue(), perturbation), cue(), perturbation.start(4)
    assert (play(env, 4) == [effect.frame(frame, index) for index, frame in enumerate(play(plain, 4))]).all()
    following = play(env, None)
    play(plain, None)
    assert env.np_random.random() == plain.np_random.random()
    assert (play(env, 4) != following).any() and (play(env, None) == following).all()


def test_it_can_be_remade_copied_and_vectorised():
    env = Perturbed(cue(), lambda frame, rng: frame + rng.integers(9, dtype=np.uint8))
    assert (play(gymnasium.make(env.spec), 1) == play(env, 1)).all()
    assert (play(copy.deepcopy(env), 1) == play(env, 1)).all()
    both = gymnasium.make_vec("Cue-v0", 2, "sync", wrappers=[lambda inner: Perturbed(inner, "fog")]).reset(seed=0)[0]
    assert (both[1] == Perturbed(cue(), "fog").reset(seed=1)[0]).all()


def test_the_caller_may_write_to_an_observation():
    env = Perturbed(cue(), make("dropped_frames", 1))
    env.reset(seed=0)[0][:] = 0
    assert env.step(0)[0].any()


def test_actions_of_any_space_are_delayed_without_images():
    late, plain = Perturbed(gymnasium.make("Pendulum-v1"), make("delayed_actions", 1)), gymnasium.make("Pendulum-v1")
    one, other = np.float32([1]), np.float32([-2])
    assert (play(late, 0, [one, other, one]) == play(plain, 0, [one, one, other])).all()


def test_one_entry_of_a_dict_is_perturbed():
    space = spaces.Dict(camera=cue().observation_space, joint=spaces.Discrete(9))
    robot = wrappers.TransformObservation(cue(), lambda image: {"camera": image, "joint": 3}, space)
    seen = Perturbed(robot, make("darkness", 1), key="camera").reset(seed=0)[0]
    assert seen["joint"] == 3 and not seen["camera"].any()
    with pytest.raises(InputError, match="camera, joint"):
        Perturbed(robot, "fog")


@pytest.mark.parametrize(("shape", "dtype"), [((4,), "uint8"), ((3, 8, 8), "uint8"), ((8, 8, 3), "float32")])
def test_other_observations_are_refused(shape, dtype):
    with pytest.raises(InputError, match="before its frames are scaled"):
        Perturbed(toys.Shaped(shape, dtype), "fog")


def test_a_wrapper_that_would_discard_the_frames_is_refused():
    gymnasium.register_envs(ale_py)
    pong, dark = gymnasium.make("ALE/Pong-v5", frameskip=1), make("darkness", 1)
    with pytest.raises(InputError, match="other way round"):
        wrappers.AtariPreprocessing(Perturbed(pong, dark)).reset()
    assert not Perturbed(wrappers.AtariPreprocessing(pong), dark).reset()[0].any()
