import os
import re
import struct
import tracemalloc
import zipfile
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from toys import flat, noise

from attnpolicy import InputError
from attnpolicy.recordings import open_recording, write_recording

FRAMES = np.stack([noise(seed, 16, 24) for seed in range(5)])
GREY = FRAMES[..., 0]


def read(path):
    return np.stack(list(open_recording(path).frames()))


def levels(path):
    return read(path)[:, 0, 0, 0].tolist()


def folder_of(folder, names):
    folder.mkdir(exist_ok=True)
    for level, name in enumerate(names):
        Image.fromarray(flat(level)).save(folder / name)
    return folder


def film(path, codec, frames, rate=12):
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), rate, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    writer.release()
    return path


def test_a_video_gives_its_frames_in_rgb_whatever_its_name(tmp_path):
    path = film(tmp_path / "a.mkv", "FFV1", FRAMES).rename(tmp_path / "-vidéo 图 %03d.MKV")
    recording = open_recording(path)
    assert (recording.rate, recording.length, recording.starts) == (12, 5, {0})
    abandoned = recording.frames()
    next(abandoned)
    assert (np.stack(list(recording.frames())) == FRAMES).all()
    abandoned.close()


def test_a_phones_rotation_is_applied(tmp_path):
    frame = flat(0, 32, 64)
    frame[:, :16] = 255
    data = bytearray(film(path := tmp_path / "phone.mp4", "mp4v", [frame] * 2).read_bytes())
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, 0, 2**16, 0, -(2**16), 0)  # a quarter turn clockwise
    path.write_bytes(data)
    assert np.abs(read(path)[0].astype(int) - np.rot90(frame, -1)).mean() < 5


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "mp4v"), ("a.avi", "MJPG"), ("a.mkv", "mp4v"), ("a.ts", "mp4v")])
def test_a_damaged_video_is_never_silently_cut(tmp_path, name, codec):
    path = film(tmp_path / name, codec, [noise(seed, 48, 64) for seed in range(30)])
    assert len(read(path)) == 30
    data = path.read_bytes()
    half = len(data) // 2
    for damaged in (data[: half + 1], data[:half] + bytes(8000) + data[half + 8000 :]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=f"{name} is damaged or cut short"):
            read(path)


def test_an_avi_cut_between_two_frames_is_noticed(tmp_path):
    data = film(path := tmp_path / "a.avi", "MJPG", FRAMES).read_bytes()
    path.write_bytes(data[: data.rindex(b"00dc", 0, data.index(b"idx1"))])
    with pytest.raises(InputError, match="frames are missing"):
        read(path)


def test_a_playlist_opens_no_other_file(tmp_path):
    film(tmp_path / "other.avi", "MJPG", FRAMES)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.avi\n")
    with pytest.raises(InputError, match=r"list\.mp4 is not a recording"):
        open_recording(tmp_path / "list.mp4")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.mp4", b"", "is empty"),
        ("a.mp4", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.txt", b"notes", "is not a recording"),
        ("a.png", b"notes", "is not a PNG"),
        ("a.npz", b"PK\3\4", "is damaged"),
        ("a.HEIC", b"....ftypheic", "Convert it"),
    ],
)
def test_other_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        open_recording(tmp_path / name)


@pytest.mark.parametrize(
    "names",
    [
        ["frame1.png", "frame2.PNG", "Frame10.bmp", "frame011.tif"],
        ["ep1_9.png", "ep1_10.png", "ep2_0.png", "ep10_0.png"],
        ["1700000000.05.png", "1700000000.125.png", "1700000000.5.png", "1700000001.0.png"],
        ["1.2.png", "1.9.png", "1.10.png", "1.11.png"],
        ["1700000000123456788.png", "1700000000123456789.png", "1700000000123456790.png", "1700000000123456791.png"],
        ["img-8.png", "img-9.png", "img-10.png", "img-11.png"],
        ["1.png", "1.1.png", "1.15.png", "2.png"],
        ["a.png", "B.png", "c.png", "d.png"],
    ],
)
def test_a_folder_plays_in_natural_order_without_its_litter(tmp_path, names):
    folder = folder_of(tmp_path / "vidéo 图 [1]", names)
    for litter in (".DS_Store", f"._{names[0]}", "Thumbs.db", "notes.txt", "preview.gif"):
        (folder / litter).write_bytes(b"\0")
    (folder / "old.png").mkdir()
    assert levels(folder) == [0, 1, 2, 3] and open_recording(folder).length == 4


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["rgb_1.png", "rgb_2.png", "depth_1.png"], "same number"),
        (["rgb_1.png", "rgb_2.png", "rgb_01.jpg"], "same number"),
        (["rgb_1.png", "rgb_2.png", "plot.png"], "plot.png has no number"),
    ],
)
def test_a_folder_of_several_sequences_needs_a_pattern(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        open_recording(folder_of(tmp_path, names))
    assert levels(tmp_path / "rgb*.png") == [0, 1]


def test_a_bad_image_in_a_folder_is_named(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        open_recording(tmp_path)
    with pytest.raises(InputError, match="no file or folder"):
        open_recording(tmp_path / "missing")
    folder_of(tmp_path, ["1.png"])
    Image.fromarray(noise(0)).save(second := tmp_path / "2.jpg")
    with pytest.raises(InputError, match=r"2\.jpg has a frame of 48 by 36, but 1\.png begins with 30 by 20"):
        read(tmp_path)
    second.write_bytes(second.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"2\.jpg cannot be decoded"):
        read(tmp_path)


def test_one_picture_is_the_same_in_every_encoding(tmp_path):
    grey, deep = Image.new("L", (30, 20), 128), Image.fromarray(np.full((20, 30), 32896, np.uint16))
    pictures = [grey, grey.convert("RGBA"), grey.convert("LA"), grey.convert("P"), deep]
    for number, picture in enumerate(pictures):
        picture.save(tmp_path / f"{number}.png")
    deep.save(tmp_path / "5.tif")
    deep.save(tmp_path / "6.pgm")
    cv2.imwrite(str(tmp_path / "7.png"), np.full((20, 30, 3), 32896, np.uint16))
    grey.convert("CMYK").save(tmp_path / "8.jpg")
    grey.save(tmp_path / "9.jpg", "MPO", save_all=True, append_images=[grey.resize((3, 2))])
    assert (read(tmp_path) == np.stack([flat(128)] * 10)).all()


def test_exif_orientation_is_applied(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(FRAMES[0])).save(tmp_path / "a.png", exif=exif)
    assert (read(tmp_path / "a.png") == FRAMES[:1]).all()


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.tif", "a.webp"])
def test_an_animation_or_a_stack_gives_every_picture_or_an_error(tmp_path, name):
    first, *rest = map(Image.fromarray, GREY)
    first.save(path := tmp_path / name, save_all=True, append_images=rest, lossless=True)
    assert (read(path) == GREY[..., None]).all() and open_recording(path).length == 5
    data = path.read_bytes()
    for cut in range(1, len(data) - 40, 53):
        path.write_bytes(data[:cut])
        with pytest.raises(InputError, match=name):
            read(path)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (FRAMES, FRAMES),
        (FRAMES.transpose(0, 3, 1, 2), FRAMES),
        (FRAMES[:, None], FRAMES),
        (np.concatenate([FRAMES, np.full_like(FRAMES[..., :1], 255)], axis=3), FRAMES),
        (GREY, GREY[..., None]),
        (GREY[..., None], GREY[..., None]),
        (GREY[:, None], GREY[..., None]),
    ],
)
def test_arrays_are_read_in_each_clear_layout(tmp_path, stored, expected):
    np.savez(tmp_path / "a.npz", stored, np.arange(5))
    np.savez_compressed(tmp_path / "b.npz", next_obs=stored[::-1], obs=stored)
    np.save(tmp_path / "c.npy", stored)
    for path in tmp_path.iterdir():
        assert read(path).shape == FRAMES.shape and (read(path) == expected).all()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"left": FRAMES, "right": FRAMES}, "several arrays"),
        ({"rewards": np.zeros(5)}, "no array of frames"),
        ({"frames": FRAMES / 255}, "is float64"),
        ({"frames": FRAMES[0]}, "which axes"),
        ({"frames": FRAMES[:, :3]}, "which axes"),
        ({"frames": np.stack([GREY] * 4, axis=1)}, "which axes"),
        ({"frames": np.stack([GREY] * 4, axis=3)}, "may be a stack"),
        ({"frames": FRAMES.transpose(1, 2, 3, 0)}, "which axes"),
        ({"frames": np.asfortranarray(FRAMES)}, "Fortran"),
        ({"frames": FRAMES[:0]}, "must hold 1 to"),
        ({"frames": np.zeros((1, 5, 9000), np.uint8)}, "Scale them down"),
        ({"frames": FRAMES, "episode_starts": np.array([0, 3])}, "one number for each of the 5 frames"),
        ({"frames": FRAMES, "attnpolicy": np.array(b'{"version": 2}')}, "Upgrade"),
    ],
)
def test_unclear_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=rf"a\.npz.*{message}"):
        read(tmp_path / "a.npz")


def test_nothing_is_unpickled(tmp_path):
    class Telltale:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "unpickled",)

    np.savez(tmp_path / "a.npz", frames=FRAMES, infos=np.array([Telltale()]), dones=[0, 1, 0, 0, 1])
    assert (read(tmp_path / "a.npz") == FRAMES).all() and open_recording(tmp_path / "a.npz").starts == {0, 2}
    np.savez(tmp_path / "b.npz", frames=np.full((1, 5, 5), Telltale()))
    with pytest.raises(InputError, match="is object"):
        read(tmp_path / "b.npz")
    assert not (tmp_path / "unpickled").exists()


@given(st.sampled_from([np.savez, np.savez_compressed]), st.integers(1, 999), st.integers(1, 255))
def test_a_changed_byte_gives_the_same_frames_or_an_error(tmp_path_factory, save, place, flip):
    save(file := BytesIO(), frames=FRAMES[:2, :5, :5])
    data = bytearray(file.getvalue())
    data[2 + place * (len(data) - 2) // 1000] ^= flip
    (path := tmp_path_factory.getbasetemp() / "changed.npz").write_bytes(data)
    try:
        assert (read(path) == FRAMES[:2, :5, :5]).all()
    except InputError as error:
        assert "changed.npz" in str(error)


def test_a_written_recording_is_lossless_and_plain_numpy(tmp_path):
    with write_recording(path := tmp_path / "new" / "a.npz", rate=15) as recorder:
        for index, frame in enumerate(FRAMES):
            recorder.add(frame[::-1], start=index == 3, action=index, reward=index / 2)
    recording = open_recording(path)
    assert (recording.rate, recording.length, recording.starts) == (15, 5, {0, 3})
    assert (read(path) == FRAMES[:, ::-1]).all() and recording.rewards.tolist() == [0, 0.5, 1, 1.5, 2]
    with np.load(path) as plain:
        assert (plain["frames"] == FRAMES[:, ::-1]).all() and plain["actions"].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(InputError, match="one size"), write_recording(path) as recorder:
        recorder.add(flat(0))
        recorder.add(FRAMES[0])
    assert list(path.parent.iterdir()) == [path] and len(read(path)) == 5


def test_writing_and_reading_take_constant_memory(tmp_path):
    frame = flat(7, 200, 200)
    tracemalloc.start()
    try:
        with write_recording(tmp_path / "long.npz") as recorder:
            for _ in range(400):
                recorder.add(frame)
        assert sum(1 for _ in open_recording(tmp_path / "long.npz").frames()) == 400
        assert tracemalloc.get_traced_memory()[1] < 30 * frame.size
    finally:
        tracemalloc.stop()
    with zipfile.ZipFile(tmp_path / "long.npz") as archive:
        assert archive.getinfo("frames.npy").file_size > 400 * frame.size


def test_the_pages_code_runs(tmp_path, monkeypatch):
    page, names = (Path(__file__).parents[1] / "docs" / "recording-files.md").read_text("utf-8"), {}
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    assert names["shapes"] == [(480, 640, 3)]
