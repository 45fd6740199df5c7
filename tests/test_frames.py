import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import flat, noise

from attnpolicy import InputError
from attnpolicy.area import resizer
from attnpolicy.frames import align, prepare, push, unpack
from attnpolicy.spec import FrameSpec

SPEC = FrameSpec(height=84, width=84)
sides = st.integers(1, 300)
specs = st.builds(
    FrameSpec,
    height=st.integers(1, 90),
    width=st.integers(1, 90),
    colour=st.sampled_from(["grey", "rgb"]),
    resize=st.sampled_from(["stretch", "pad", "crop"]),
)


def test_pure_red_is_grey_76_and_stays_first_in_colour():
    red = flat((255, 0, 0))
    assert (prepare(SPEC, red) == 76).all()
    assert prepare(SPEC.changed(colour="rgb"), red)[:, 0, 0].tolist() == [255, 0, 0]


def test_grey_comes_before_an_area_resize():
    frame = noise(0, 210, 160)
    expected = cv2.resize(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), (84, 84), interpolation=cv2.INTER_AREA)
    assert np.array_equal(prepare(SPEC, frame)[0], expected)


@pytest.mark.parametrize("colour", ["grey", "rgb"])
def test_views_give_the_same_bytes_as_copies(colour):
    spec, frame = SPEC.changed(colour=colour), noise(1, 100, 120)
    for view in (frame[..., ::-1], frame[::-1], frame[:, ::2], np.asfortranarray(frame)):
        assert np.array_equal(prepare(spec, view), prepare(spec, view.copy()))


@pytest.mark.parametrize(("padding", "expected"), [("zeros", [0, 0, 0, 7]), ("repeat", [7, 7, 7, 7])])
def test_the_first_frame_stacks_by_the_specs_rule(padding, expected):
    spec = SPEC.changed(padding=padding)
    first = push(spec, None, prepare(spec, flat(7)))
    assert push(spec, first, prepare(spec, flat(9)))[:, 0, 0].tolist() == [*expected[1:], 9]
    assert first[:, 0, 0].tolist() == expected


@pytest.mark.parametrize("resize", ["pad", "crop"])
def test_a_square_stays_square_unless_stretched(resize):
    frame = flat(0, 720, 1280)
    frame[180:540, 460:820] = 255
    rows, columns = np.nonzero(prepare(SPEC.changed(resize=resize), frame)[0] > 127)
    assert abs(np.ptp(rows) - np.ptp(columns)) <= 1
    assert np.ptp(rows) == pytest.approx(360 * 84 / (1280 if resize == "pad" else 720), abs=2)


@pytest.mark.parametrize("resize", ["stretch", "pad", "crop"])
def test_a_map_lands_on_the_patch_that_caused_it(resize):
    spec, frame = SPEC.changed(resize=resize), flat(0, 210, 160)
    frame[40:56, 120:136] = 255
    coarse = cv2.resize(prepare(spec, frame)[0].astype(np.float32) / 255, (21, 21), interpolation=cv2.INTER_AREA)
    row, column = np.unravel_index(align(spec, coarse, 210, 160).argmax(), (210, 160))
    assert 40 <= row < 56 and 120 <= column < 136


@given(specs, sides, sides)
def test_any_frame_fits_any_spec(spec, height, width):
    prepared = prepare(spec, flat(200, height, width))
    assert prepared.shape == spec.frame_shape
    assert prepared.max() == 200 and (spec.resize == "pad" or prepared.min() == 200)
    aligned = align(spec, np.ones((5, 3), np.float32), height, width)
    assert aligned.shape == (height, width) and aligned.dtype == np.float32
    assert 0.999 < aligned.max() <= 1 and (spec.resize == "crop" or aligned.min() > 0.999)


@pytest.mark.parametrize(
    ("frame", "fix"),
    [
        (np.zeros((3, 210, 160), np.uint8), "channels-first"),
        (np.zeros((210, 160), np.uint8), "grey"),
        (np.zeros((210, 160, 4), np.uint8), "RGBA"),
        (np.zeros((4, 210, 160, 3), np.uint8), "one frame"),
        (np.zeros((210, 160, 3), np.float32), "255"),
        (np.zeros((0, 160, 3), np.uint8), "Each side"),
        (np.zeros((1, 9000, 3), np.uint8), "8192"),
        ([[[0, 0, 0]]], "asarray"),
    ],
)
def test_other_layouts_are_refused_with_the_fix(frame, fix):
    with pytest.raises(InputError, match=fix):
        prepare(SPEC, frame)


@given(st.integers(1, 16), st.integers(1, 16), st.integers(50, 260), st.integers(50, 260), st.integers(0, 254))
def test_the_quick_resize_gives_opencvs_bytes(height, width, rows, columns, darkest):
    image = np.random.default_rng(rows).integers(darkest, 256, (5 * rows, 5 * columns), np.uint8)
    for shape, size in ((image.shape, (5 * width, 5 * height)), ((210, 160), (64, 64)), ((240, 250), (width, height))):
        part = image[: shape[0], : shape[1]]
        assert np.array_equal(resizer(shape, *size)(part), cv2.resize(part, size, interpolation=cv2.INTER_AREA))
        rgb = np.dstack([part, part[::-1], ~part])
        assert np.array_equal(resizer(rgb.shape, *size)(rgb), cv2.resize(rgb, size, interpolation=cv2.INTER_AREA))


@pytest.mark.parametrize("colour", ["grey", "rgb"])
@pytest.mark.parametrize("resize", ["stretch", "pad", "crop"])
def test_every_encoding_of_a_picture_is_prepared_alike(colour, resize):
    spec = FrameSpec(height=64, width=64, colour=colour, resize=resize)
    rgb = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)
    bgr, alpha, grey = rgb[..., ::-1], rgb[..., :1], rgb[..., 0]
    forms = {"bgr": bgr, "rgba": np.dstack([rgb, alpha]), "bgra": np.dstack([bgr, alpha])}
    for encoding, frame in (forms | {"png": cv2.imencode(".png", bgr)[1]}).items():
        assert np.array_equal(prepare(spec, *unpack(frame, encoding)), prepare(spec, rgb))
    for frame in (grey, alpha):
        assert np.array_equal(prepare(spec, frame, "grey"), prepare(spec, np.dstack([grey] * 3)))
