import colorsys
import random
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, stats
from toys import flat, noise

from attnpolicy import InputError
from attnpolicy.recordings import write_recording
from attnpolicy.robustness import strategies
from attnpolicy.robustness.perturbations import CATALOGUE, PerturbationSpec, compose, during, from_function, make

PAGE = Path(__file__).parents[1] / "docs" / "perturbations.md"
STILL = [name for name, kind in CATALOGUE.items() if not kind.remembers]
STEADY = [name for name in STILL if CATALOGUE[name].family in ("optics", "camera")]
EVERYTHING = strategies.perturbations(*CATALOGUE)


def scene(height=120, width=160):
    """Soft colours, and a plain patch for a background to replace."""
    frame = cv2.resize(noise(1, 12, 16), (width, height), interpolation=cv2.INTER_CUBIC)
    frame[: height // 3] = (20, 40, 90)
    return frame


def change(a, b):
    return cv2.norm(a, b) / a.size**0.5


def episode(perturbation, frames, seed=0):
    effect = perturbation.start(seed)
    return np.stack([effect.frame(frame, index) for index, frame in enumerate(frames)])


def shown(perturbation, steps, seed=0):
    """Which step's frame the policy sees at each step, from an environment that redraws one array."""
    effect, screen, seen = perturbation.start(seed), flat(0, 1, 1), []
    for index in range(steps):
        screen[0, 0] = (*divmod(index, 256), 1)
        high, low, lit = effect.frame(screen, index)[0, 0].tolist()
        seen.append(256 * high + low if lit else None)
    return seen


@pytest.mark.parametrize("name", CATALOGUE)
def test_any_size_and_strength_gives_a_frame_and_spares_the_input(name):
    kind = CATALOGUE[name]
    assert (episode(make(name, kind.neutral), [scene()] * 3) == scene()).all()
    for shape in ((1, 1), (1, 7), (9, 1), (2, 2), (37, 51), (3, 700)):
        frame = noise(0, *shape)[::-1, :, ::-1]  # as a flipped BGR render is
        frame.flags.writeable = False
        for strength in (*kind.bounds, kind.severities[0], make(name).weakened(1e-9).strength):
            frames = episode(make(name, strength), [frame] * 2)
            assert frames.shape[1:] == frame.shape and frames.dtype == np.uint8
            assert (frames == episode(make(name, strength), [frame.copy()] * 2)).all()


@pytest.mark.parametrize("name", STILL)
def test_each_severity_changes_more_than_the_last(name):
    frame = cv2.blur(scene(224, 224), (9, 9))  # a hard edge may fall on the edge of a block
    changes = [np.mean([change(frame, make(name, severity=s)(frame, seed)) for seed in range(24)]) for s in range(1, 6)]
    assert changes[0] > 0 and changes == sorted(set(changes))


@pytest.mark.parametrize("name", STILL)
def test_pixels_never_wrap_around(name):
    """Under the same draws, a brighter frame stays at least as bright."""
    for strength in (CATALOGUE[name].severities[2], *CATALOGUE[name].bounds):
        results = np.stack([make(name, strength)(flat(level), 3) for level in (0, 1, 64, 128, 200, 254, 255)]).astype(
            int
        )
        assert np.diff(results, axis=0).min() >= 0


@pytest.mark.parametrize("name", [name for name in STILL if name not in ("tint", "distractors", "jpeg")])
def test_a_slight_strength_is_a_slight_change(name):
    slight = make(name).weakened(0.002)
    assert change(scene(), slight(scene())) < (3 if name in ("impulse_noise", "occlusion", "snow") else 1)


@pytest.mark.parametrize("name", [*STEADY, "hue_rotation", "saturation", "contrast"])
def test_flat_grey_stays_as_it_is(name):
    for level in (0, 128, 255):
        assert np.abs(make(name, severity=1)(flat(level, 300, 401)).astype(int) - level).max() <= (name == "jpeg")


@pytest.mark.parametrize(
    ("name", "deviation"), [("gaussian_noise", 10.2), ("speckle_noise", 5.12), ("shot_noise", 7.2)]
)
def test_noise_is_in_the_right_range(name, deviation):
    grey = make(name, 0.04)(flat(128, 210, 160))
    assert grey.mean() == pytest.approx(128, abs=0.5) and grey.std() == pytest.approx(deviation, abs=0.1)
    assert make(name, 0.04)(flat(0, 210, 160)).max() < 60
    assert make(name, 0.04)(flat(255, 210, 160)).min() > 195


def test_shot_noise_counts_photons():
    counts = make("shot_noise", 0.2)(flat(51, 210, 160)).ravel() / 255 * 25
    shares = np.bincount(counts.round().astype(int), minlength=12)[:12] / len(counts)
    assert shares == pytest.approx(stats.poisson.pmf(range(12), 5), abs=0.006)
    assert make("shot_noise", 0.02)(flat(64, 210, 160)).std() == pytest.approx(0.02 * 255 / 2, rel=0.03)


def test_impulses_are_half_black_and_half_white():
    values, counts = np.unique(make("impulse_noise", 0.2)(flat(99, 210, 160)), return_counts=True)
    assert values.tolist() == [0, 99, 255] and counts / counts.sum() == pytest.approx([0.1, 0.8, 0.1], abs=0.005)


@pytest.mark.parametrize("name", [name for name in STILL if name.endswith("noise")])
def test_noise_is_independent_between_channels_frames_and_seeds(name):
    frames = [make(name, 0.1)(flat(128, 210, 160), seed, index) for seed, index in ((0, 0), (0, 1), (1, 0), (1, 1))]
    assert np.abs(np.corrcoef(np.dstack(frames).reshape(-1, 12).T) - np.eye(12)).max() < 0.03


@pytest.mark.parametrize("name", STILL)
def test_draws_depend_on_the_seed_and_the_step_alone(name):
    np.random.seed(0)
    before = random.getstate(), np.random.get_state()[1].tolist()
    frame, perturbation = scene(30, 40), make(name)
    in_order = episode(perturbation, [frame] * 6, seed=7)
    effect, rival = perturbation.start(7), make(name, severity=5).start(8)
    for index in (5, 2, 2, 0, 4):
        rival.frame(frame, index)
        assert (effect.frame(frame, index) == in_order[index]).all()
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


def test_draws_are_the_same_in_every_process_and_release():
    assert make("gaussian_noise", 0.1)(flat(128, 1, 2), 3, 4).ravel().tolist() == [148, 149, 129, 117, 146, 147]


@pytest.mark.parametrize("name", ["gaussian_noise", "speckle_noise", "shot_noise", "impulse_noise", "occlusion", "fog"])
def test_a_weaker_strength_scales_the_same_draws(name):
    weak, strong = (make(name, severity=s)(flat(128, 60, 80), 5).ravel() - 128.0 for s in (1, 2))
    assert np.corrcoef(weak, strong)[0, 1] > 0.65
    assert np.abs(np.corrcoef(weak, make(name, severity=2)(flat(128, 60, 80), 6).ravel())[0, 1]) < 0.6


@given(st.tuples(*[st.integers(0, 255)] * 3), st.floats(0, 1), st.floats(0, 1))
def test_a_tint_sets_hue_and_saturation_and_keeps_value(colour, hue, saturation):
    tinted = make("tint", 1, hue=hue, saturation=saturation)(flat(colour))
    assert tinted[0, 0] == pytest.approx(colorsys.hsv_to_rgb(hue, saturation, max(colour)), abs=0.51)


def test_half_of_the_frames_are_tinted_each_in_its_own_hue():
    colours = episode(make("tint", 0.5), [flat((200, 10, 10), 1, 1)] * 1000).reshape(-1, 3)
    assert (colours != (200, 10, 10)).any(axis=1).mean() == pytest.approx(0.5, abs=0.05)
    assert len(np.unique(colours, axis=0)) > 250


@pytest.mark.parametrize(
    ("name", "strength", "before", "after"),
    [
        ("hue_rotation", 120, (200, 0, 0), (0, 200, 0)),
        ("hue_rotation", -120, (200, 0, 0), (0, 0, 200)),
        ("saturation", 0, (255, 0, 0), (76, 76, 76)),
        ("brightness", 0.2, (0, 100, 250), (51, 151, 255)),
        ("brightness", -0.2, (0, 100, 250), (0, 49, 199)),
        ("darkness", 0.75, (0, 100, 240), (0, 25, 60)),
        ("gamma", 2, (0, 128, 255), (0, 64, 255)),
    ],
)
def test_colours_change_by_their_units(name, strength, before, after):
    assert (make(name, strength)(flat(before)) == after).all()


def test_light_changes_by_its_units():
    halves = np.hstack([flat(50), flat(150)])
    assert np.unique(make("contrast", 0.5)(halves)).tolist() == [75, 125]
    dimmed = make("vignette", 2)(flat(200, 201, 301))
    assert dimmed[100, 150, 0] == 200 and dimmed[0, 0, 0] == pytest.approx(50, abs=2)
    gains = episode(make("flicker", 0.2), [flat(100, 1, 1)] * 300)
    assert (gains.min(), gains.max()) == (80, 120)
    assert np.mean(-np.log(1 - make("fog", 0.5)(flat(0, 64, 64)) / 220)) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("pixels", [0.8, 1.9, 3, 4.1, 5, 9, 20])
def test_blurs_match_their_definitions(pixels):
    frame = np.kron(noise(2, 25, 31), np.ones((8, 8, 1), np.uint8))[:, :-1]
    exact = ndimage.gaussian_filter(frame.astype(float), (pixels, pixels, 0), mode="nearest")
    assert np.abs(make("gaussian_blur", pixels / 2)(frame) - exact).mean() < 1
    steps = np.arange(-25, 26)
    disc = (pixels + 0.5 - np.hypot(steps, steps[:, None])).clip(0, 1)
    exact = cv2.filter2D(frame.astype(float), -1, disc / disc.sum(), borderType=cv2.BORDER_REPLICATE)
    assert np.abs(make("defocus_blur", pixels / 2)(frame) - exact).mean() < 2.5


def test_motion_blur_draws_a_centred_line():
    dot = flat(0, 100, 100)
    dot[50, 50] = 240
    rows, columns = np.nonzero(make("motion_blur", 8, angle=0)(dot)[..., 0] == 30)
    assert set(rows) == {50} and columns.tolist() == list(range(46, 54))
    rows, columns = np.nonzero(make("motion_blur", 12, angle=45)(dot)[..., 0])
    assert len(rows) > 6 and np.ptp(rows + columns) == 0


@pytest.mark.parametrize("block", [2, 4, 5, 10])
def test_blocks_take_their_means(block):
    frame = noise(3, 100, 200)
    means = frame.reshape(100 // block, block, -1, block, 3).mean(axis=(1, 3))
    assert np.abs(make("pixelation", block)(frame) - means.repeat(block, 0).repeat(block, 1)).max() <= 1


def test_the_camera_moves_by_its_units():
    frame = noise(4, 50, 50)
    assert (make("shift", 10, angle=0)(frame)[:, 5:] == frame[:, :-5]).all()
    assert (make("shift", 10, angle=90, fill="black")(frame) == np.vstack([frame[5:], flat(0, 5, 50)])).all()
    assert (make("rotation", 90)(frame) == np.rot90(frame)).all()
    spot = flat(0, 101, 101)
    spot[48:53, 58:63] = 255
    assert ndimage.center_of_mass(make("zoom", 2)(spot))[:2] == pytest.approx((50, 70), abs=0.1)
    moves = np.array([ndimage.center_of_mass(f)[:2] for f in episode(make("shake", 5), [spot] * 300)]) - (50, 60)
    assert np.sqrt((moves**2).sum(axis=1).mean()) == pytest.approx(5, rel=0.1)


@pytest.mark.parametrize("name", [*(n for n in STEADY if n != "jpeg"), "occlusion", "distractors", "vignette", "fog"])
def test_sizes_scale_with_the_frame(name):
    perturbation, small = make(name, severity=5), scene(240, 320)
    large = cv2.resize(perturbation(scene(720, 960), 1, 9), (320, 240), interpolation=cv2.INTER_AREA)
    assert change(large, perturbation(small, 1, 9)) < 0.5 * change(large, small)


@pytest.mark.parametrize("name", ["distractors", "fog", "snow", "background"])
def test_scenery_moves_smoothly_and_differs_by_seed(name):
    now, soon, other = (make(name, severity=5)(flat(0, 120, 160), *at) for at in ((0, 10), (0, 12), (1, 10)))
    assert change(now, soon) > 0 and change(now, other) > 0
    assert name == "snow" or change(now, soon) < change(now, other)  # flakes fall further than their own length


def test_an_occlusion_covers_its_share_in_its_colour():
    covered = make("occlusion", 0.25, colour="#ff0080")(flat(9, 100, 200))
    assert (covered == (255, 0, 128)).all(axis=2).mean() == 0.25


def test_a_background_comes_from_the_users_images_or_film(tmp_path):
    frame = flat((0, 0, 100))
    frame[5:9, 5:9] = 255
    (photos := tmp_path / "photos").mkdir()
    Image.new("RGB", (90, 40), (200, 0, 0)).save(photos / "kitchen.png")
    Image.new("RGB", (10, 70), (0, 200, 0)).save(photos / "yard 2.png")
    results = [episode(make("background", 1, path=photos), [frame] * 2, seed) for seed in range(8)]
    assert {tuple(frames[:, 0, 0].ravel()) for frames in results} == {(200, 0, 0) * 2, (0, 200, 0) * 2}
    assert all((frames[:, 5:9, 5:9] == 255).all() for frames in results)
    assert make("background", 0.5, path=photos / "kitchen.png", key="white")(frame)[6, 6].tolist() == [228, 128, 128]
    with write_recording(tmp_path / "film.npz") as film:
        for level in range(3):
            film.add(flat(level))
    levels = episode(make("background", 1, path=tmp_path / "film.npz"), [frame] * 7)[:, 0, 0, 0].astype(int)
    assert (np.diff(levels) % 3 == 1).all()


def test_frames_and_actions_come_late():
    assert shown(make("delayed_frames", 2), 6) == [0, 0, 0, 1, 2, 3]
    assert shown(during(make("delayed_frames", 2), 3, 4), 6) == [0, 1, 2, 1, 2, 5]
    effect = make("delayed_actions", 2).start(0)
    assert [effect.action(10 + index, index) for index in range(5)] == [10, 10, 10, 11, 12]
    assert make("delayed_frames").start(0).action(4, 0) == 4


def test_frames_drop_and_freeze():
    seen = shown(make("dropped_frames", 0.3), 2000)
    assert all(now in (index, seen[index - 1]) for index, now in enumerate(seen))
    assert np.mean(np.array(seen) != range(2000)) == pytest.approx(0.3, abs=0.03)
    black = shown(make("dropped_frames", 0.3, fill="black"), 2000)
    assert [now is None for now in black[1:]] == [now != index for index, now in enumerate(seen)][1:]
    ages = np.arange(2000) - shown(make("frozen_frames", 5, every=50), 2000)
    assert (ages > 0).mean() == pytest.approx(0.1, abs=0.01) and (ages == 5).sum() == pytest.approx(40, abs=3)


@settings(max_examples=150)
@given(EVERYTHING, strategies.seeds(), st.integers(0, 7), st.integers(0, 7))
def test_a_window_shows_the_whole_episodes_frames_inside_and_clean_ones_outside(perturbation, seed, first, extra):
    frames = np.stack([noise(index, 8, 12) for index in range(8)])
    expected = frames.copy()
    expected[first : first + extra + 1] = episode(perturbation, frames, seed)[first : first + extra + 1]
    assert (episode(during(perturbation, first, first + extra), frames, seed) == expected).all()


@given(EVERYTHING, EVERYTHING, strategies.seeds())
def test_a_composition_is_its_parts_in_order(one, other, seed):
    frames = [noise(index, 8, 12) for index in range(4)]
    if one.name != other.name:
        assert (episode(compose(one, other), frames, seed) == episode(other, episode(one, frames, seed), seed)).all()
    assert (episode(compose(one, other).weakened(0), frames, seed) == frames).all()


def test_a_repeated_part_draws_afresh():
    twice = compose(*[make("gaussian_noise", 0.04)] * 2)(flat(128, 210, 160))
    assert twice.std() == pytest.approx(10.2 * 2**0.5, rel=0.02)


@given(strategies.windows(strategies.compositions(strategies.windows(EVERYTHING, 9)), 9), st.floats(0, 1))
def test_descriptions_round_trip(perturbation, share):
    perturbation = perturbation.weakened(share)
    rebuilt = PerturbationSpec.model_validate_json(perturbation.spec.model_dump_json()).build()
    assert rebuilt == perturbation and hash(rebuilt) == hash(perturbation)
    printed = eval(repr(perturbation), {"make": make, "compose": compose, "during": during})
    assert list(printed.layers()) == list(perturbation.layers())


def lift(frame, rng, strength=10):
    frame += np.uint8(strength + rng.integers(2))
    return frame


def test_a_plain_function_is_a_perturbation():
    own, frame = from_function(lift, limit=50), flat(5)
    assert {own(frame, 0, index)[0, 0, 0] for index in range(20)} == {15, 16} and (frame == 5).all()
    assert (own.with_strength(20)(frame, 1) == own(frame, 1) + 10).all()
    both = during(compose(own, make("tint", hue=0.25)), 1, 2)
    assert both.spec.build([own]) == both
    with pytest.raises(InputError, match="no perturbation 'lift'"):
        both.spec.build()
    twins = compose(from_function(lambda frame, rng: frame), from_function(lambda frame, rng: ~frame))
    with pytest.raises(InputError, match="Several functions"):
        twins.spec.build([twins])
    inverted = episode(from_function(lambda frame, rng: ~frame, 0.3), [frame] * 500)
    assert (inverted == 250).mean() == pytest.approx(0.3, abs=0.06)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: make("gausian_noise"), "Did you mean 'gaussian_noise'"),
        (lambda: make("gaussian_noise", 25), "from 0 to 1, not 25"),
        (lambda: make("gaussian_noise", float("nan")), "not nan"),
        (lambda: make("gaussian_noise", "0.1"), "not '0.1'"),
        (lambda: make("delayed_frames", 1.5), "whole number"),
        (lambda: make("fog", severity=0), "1, 2, 3, 4 or 5"),
        (lambda: make("fog", 0.1, severity=1), "not both"),
        (lambda: make("fog", depth=1), "no options"),
        (lambda: make("tint", hu=1), "Did you mean 'hue'"),
        (lambda: make("tint", hue=90), "less than or equal to 1"),
        (lambda: make("occlusion", colour="blak"), "blak"),
        (lambda: make("background", path="nowhere.mp4"), "no file or folder nowhere.mp4"),
        (lambda: during(make("fog"), 3, 2), "not 3 to 2"),
        (lambda: compose(), "Compose 1 to"),
        (lambda: compose(make("fog"), lift), "from_function"),
        (lambda: make("fog")(flat(1) / 255), "float64"),
        (lambda: make("fog")(flat(1).transpose(2, 0, 1)), "channels-first"),
        (lambda: from_function(lambda frame: frame), r"\(frame, rng\)"),
        (lambda: from_function(lambda frame, rng: None)(flat(1)), "returned NoneType"),
        (lambda: from_function(lambda frame, rng: frame * 0.5)(flat(1)), "float64 pixels"),
        (lambda: from_function(lambda frame, rng: frame[1:])(flat(1)), "turned the shape"),
        (lambda: from_function(lambda frame, rng: 1 / 0)(flat(1)), "raised ZeroDivisionError"),
        (lambda: strategies.perturbations("noise", up_to=0.1), "Name one"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_a_failing_property_shrinks_to_the_weakest_perturbation():
    @given(strategies.compositions(strategies.perturbations("brightness", "optics", severity=5)))
    def stays_dark(perturbation):
        assert perturbation(flat(0)).max() < 51

    with pytest.raises(AssertionError) as failure:
        stays_dark()
    assert "perturbation=make('brightness', 0.2)" in "".join(failure.value.__notes__)


def test_the_command_lists_and_draws(cli, tmp_path):
    listed = cli("perturbations")
    assert all(f"  {name} " in listed for name in CATALOGUE) and "transfer" in listed
    Image.fromarray(scene()).save(photo := tmp_path / "vidéo 图.png")
    cli("perturbations", "noise", "fog", "--frames", photo, "--sheet", tmp_path / "sheet.png")
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    assert (sheet[16:136, 3:163] == scene()).all() and len(sheet) // 139 == 5
    assert "Write it elsewhere" in cli("perturbations", "--frames", photo, "--sheet", photo, status=2)


def test_the_page_is_whole_and_its_code_runs():
    page, names = PAGE.read_text("utf-8"), {}
    for name, kind in CATALOGUE.items():
        [row] = re.findall(rf"^\| `{name}` \|.*", page, re.M)
        assert ", ".join(f"{strength:g}" for strength in kind.severities) in row
        assert "{:g} to {:g}".format(*kind.bounds) in row and all(f"`{option}`" in row for option in kind.defaults)
    for code in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(code, names)
    names["test_the_action_holds_under_small_noise"]()
