"""Importing ONNX files and PyTorch modules."""

import math
import runpy
from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from import_toys import CUE, network, random_weights, save, values_for
from toys import flat, noise, serving

import attnpolicy
from attnpolicy.errors import InputError
from attnpolicy.importing import import_file, import_torch
from attnpolicy.spec import METADATA_KEY


@pytest.fixture
def bring(tmp_path):
    def bring(model, **options):
        return import_file(save(tmp_path, model), tmp_path / "ours.onnx", **{"pixel_range": 1} | options)

    return bring


def echo(shape, kind="float"):
    """A network whose values are its input."""
    size = math.prod(side for side in shape if side != "n")
    return f"""({kind}[{", ".join(map(str, shape))}] x) => (float[?, {size}] y) <int64[2] rows = {{-1, {size}}}> {{
        wide = Cast <to = 1> (x)
        y = Reshape (wide, rows)
    }}"""


def test_the_command_asks_then_imports_and_plays_beside_random_play(cli, tmp_path):
    theirs, ours = save(tmp_path, CUE, "vidéo 图.onnx"), tmp_path / "new" / "ours.onnx"
    assert "--pixel-range 1 if" in cli("import", theirs, "-o", ours, status=2)
    assert not ours.exists()
    output = cli("import", theirs, "-o", ours, "--pixel-range", 1, "--env", "toys:Cue-v0", "--padding", "repeat")
    assert "Mean score +10.0; random play +" in output and "no better" not in output
    spec = attnpolicy.load(ours).spec
    assert (spec.env.id, spec.frames.padding, spec.frames.stack) == ("toys:Cue-v0", "repeat", 4)
    assert spec.provenance.command.startswith("attnpolicy import 'vidéo 图.onnx' --pixel-range 1 --padding repeat")
    assert str(tmp_path).encode() not in ours.read_bytes()


def test_a_policy_that_plays_no_better_than_chance_is_pointed_out(cli, tmp_path):
    wrong = save(
        tmp_path, CUE.replace("(newest, thirds)", "(dark, thirds)").replace("bands =", "dark = Neg (newest) bands =")
    )
    output = cli("import", wrong, "-o", tmp_path / "ours.onnx", "--pixel-range", 255, "--env", "toys:Cue-v0")
    assert "Mean score +0.0" in output and "no better than random play" in output


@settings(max_examples=30)
@given(
    axes=st.sampled_from(["nchw", "nhwc", "nshwc", "nschw", "nhwcs", "chw", "hwc", "shwc", "ncwh"]),
    colour=st.sampled_from(["grey", "rgb", "bgr"]),
    stack=st.integers(1, 3),
    kind=st.sampled_from([("uint8", 255), ("int32", 255), ("float", 1), ("float", 255), ("double", 1), ("float16", 1)]),
    batch=st.sampled_from([1, "n"]),
)
def test_every_layout_gets_the_pixels_where_it_expects_them(tmp_path_factory, axes, colour, stack, kind, batch):
    frames = np.stack([noise(seed, 5, 7) for seed in range(stack)])
    frames = frames[..., :1].repeat(3, axis=3) if colour == "grey" else frames
    wanted = {"grey": frames[..., :1], "rgb": frames, "bgr": frames[..., ::-1]}[colour].transpose(0, 3, 1, 2)
    wanted = wanted if "s" in axes else np.concatenate(wanted)
    wanted = np.einsum(f"{'schw'[-wanted.ndim :]}->{axes.removeprefix('n')}", wanted) * (kind[1] / 255)
    folder = tmp_path_factory.mktemp("layout")
    theirs = save(folder, echo([batch] * ("n" in axes) + list(wanted.shape), kind[0]))
    done = import_file(theirs, folder / "ours.onnx", layout=axes, colour=colour, pixel_range=kind[1])
    assert values_for(done.path, frames)[-1] == pytest.approx(wanted.ravel(), abs=1e-3)


@pytest.mark.parametrize(
    ("shape", "found"),
    [
        ((1, 4, 20, 30), ("grey", 4)),
        (("n", 20, 30, 4), ("grey", 4)),
        ((1, 3, 20, 30), ("rgb", 1)),
        ((1, 20, 30, 12), ("rgb", 4)),
        (("n", 20, 30), ("grey", 1)),
        ((20, 30, 3), ("rgb", 1)),
        ((1, 2, 20, 30, 3), ("rgb", 2)),
        ((1, 3, 1, 20, 30), ("grey", 3)),
    ],
)
def test_the_frames_are_read_off_the_shape(bring, shape, found):
    frames = bring(echo(shape, "uint8"), pixel_range=None).spec.frames
    assert (frames.colour, frames.stack, frames.height, frames.width) == (*found, 20, 30)


@pytest.mark.parametrize(("permutation", "layout"), [("0, 1, 2, 3", "nchw"), ("0, 3, 1, 2", "nhwc")])
def test_a_convolution_shows_the_layout_where_the_shape_cannot(bring, permutation, layout):
    first = "Identity" if layout == "nchw" else f"Transpose <perm = [{permutation}]>"
    text = f"(float[1, 4, 4, 4] x) => (float[1, 2, 1, 1] q) {{ t = {first} (x) q = Conv (t, w) }}"
    assert f"as {layout}" in bring(network(text, w=random_weights(2, 4, 4, 4))).reading


def test_a_first_frame_stacks_after_zeros_or_copies_and_is_normalised_as_asked(bring):
    theirs = echo((1, 4, 1, 1))
    zeros = bring(theirs, layout="nchw", pixel_range=255)
    assert values_for(zeros.path, [flat(7)]).tolist() == [[0, 0, 0, 7]]
    copies = bring(theirs, layout="nchw", pixel_range=255, padding="repeat", mean=100, std=5)
    assert values_for(copies.path, [flat(110)]).tolist() == [[2, 2, 2, 2]]
    colours = bring(echo((1, 6, 1, 1)), layout="nchw", padding="repeat", mean="1, 0.5, 0", std="1,1,2")
    assert values_for(colours.path, [flat(255)]).tolist() == [[0, 0.5, 0.5] * 2]


def ending(lines, outputs="float[1, 3] q", inputs=""):
    """`CUE`, whose values are now `m`, followed by more."""
    text = CUE.replace("(float[1, 3] q)", f"({outputs})").replace(" obs)", f" obs{inputs})")
    return text.replace("q = Reduce", "m = Reduce").removesuffix("}") + lines + "}"


@pytest.mark.parametrize(
    ("lines", "batched"),
    [
        ("q = Softmax (m)", True),
        ("all = ReduceMean (m) q = Sub (m, all)", False),  # a dueling head that averages over the batch
        ("s = Softmax <axis = 0> (m) q = Add (m, s)", False),
        (
            "top = ReduceMax <keepdims = 0> (obs) z = Sub (top, top) q = Add (m, z)",
            False,
        ),
        (
            "z = Constant <value_ints = [0]> () f = Squeeze (m, z) q = Unsqueeze (f, z)",
            False,
        ),
        (
            """s = ReduceSum <keepdims = 0> (m) one = Constant <value_float = 1.0> () c = Greater (s, one)
            q = If (c) <then_branch = a () => (float[1, 3] x) { x = Neg (m) },
                        else_branch = b () => (float[1, 3] y) { y = Identity (m) }>""",
            False,
        ),
    ],
)
def test_a_row_gets_the_same_values_in_any_batch(bring, lines, batched):
    done = bring(ending(lines))
    assert done.batched == batched
    onnx.checker.check_model(done.path, full_check=True)
    stacks = np.stack([noise(seed, 12, 12)[..., [0, 1, 2, 0]].T // (seed % 5 + 1) for seed in range(70)])
    original = onnx.reference.ReferenceEvaluator(network(ending(lines)))
    wanted = np.concatenate([original.run(None, {"obs": stack[None] / np.float32(255)})[0] for stack in stacks])
    for rows in (1, 3, 8, 70):
        assert attnpolicy.load(done.path).model.run(stacks[:rows]).values == pytest.approx(wanted[:rows], abs=1e-5)


def test_one_of_several_outputs_is_asked_for_and_a_sampled_one_is_left_out(bring):
    theirs = ending("logits = Identity (m) action = Multinomial (m)", "int32[1, 1] action, float[1, 3] logits")
    with pytest.raises(InputError, match=r"several outputs: action, logits.*values='NAME'"):
        bring(theirs)
    with pytest.raises(InputError, match="Did you mean 'logits'"):
        bring(theirs, values="logit")
    assert b"Multinomial" not in bring(theirs, values="logits").path.read_bytes()


def test_an_action_output_gives_the_values_behind_it(bring):
    done = bring(ending("best = ArgMax <axis = 1> (m) action = Cast <to = 6> (best)", "int32[1, 1] action"))
    assert values_for(done.path, [flat(51)])[0] == pytest.approx([0.2] * 3)


def counter(names="h_out c_out", extra=""):
    """h counts the steps and c adds up the rewards. The values are h, c and 0."""
    h, c = names.split()
    return f"""(float[1, 4, 12, 12] observation, float[1, 1, 1] h_in, float[1, 1, 1] c_in, float[1] reward{extra})
        => (float[1, 1, 1] {c}, float[1, 1, 3] values, float[1, 1, 1] {h}) <float one = {{1}}> {{
            {h} = Add (h_in, one)
            {c} = Add (c_in, reward)
            zero = Sub (h_in, h_in)
            values = Concat <axis = 2> ({h}, {c}, zero)
        }}"""


def test_recurrent_state_is_kept_apart_for_each_episode_here_and_on_a_server(bring):
    local = attnpolicy.load(bring(counter()).path)
    with serving({"counter": local.model}) as address, attnpolicy.connect(address) as served:
        for policy in (local, served):
            first, second = policy.episode(), policy.episode()
            first.act(flat(0), reward=5.0)
            both = policy.act([first, second], [flat(0)] * 2, reward=[1.0, 2.0])
            assert [decision.values.tolist() for decision in both] == [[2, 6, 0], [1, 2, 0]]


def test_states_and_other_inputs_that_names_do_not_explain_are_asked_for(bring):
    theirs = counter("a b", ", float[1] done")
    with pytest.raises(InputError, match="state='h_in=OUTPUT'"):
        bring(theirs)
    with pytest.raises(InputError, match="constant='done=0'"):
        bring(theirs, state={"h_in": "a", "c_in": "b"})
    done = bring(theirs, state="h_in=a,c_in=b", constant={"done": 0})
    assert values_for(done.path, [flat(0)] * 3)[:, 0].tolist() == [1, 2, 3]


def test_old_opsets_and_local_functions_are_brought_up_to_date(bring):
    old = network(
        "(float[1, 1, 2, 2] x, float[4] w) => (float[1, 4] q) { f = Flatten (x) q = Add (f, w) }", 7, w=np.ones(4, "f")
    )
    old.ir_version = 3
    old.opset_import.pop()
    assert values_for(bring(old).path, [flat(255)]).tolist() == [[2] * 4]
    twice = '<domain: "mine", opset_import: ["": 18]> Twice (a) => (b) { b = Add (a, a) }'
    done = bring(network(ending("q = mine.Twice (m)"), functions=twice))
    assert values_for(done.path, [flat(255)]).tolist() == [[2] * 3]


def test_actions_are_named_by_the_game_or_by_the_user(bring):
    def theirs(count):
        return echo((1, 1, 1, count))

    pong = {"env": "PongNoFrameskip-v4", "layout": "nchw"}
    spec = bring(theirs(18), **pong, frame_skip=3).spec
    assert (spec.actions[2], spec.env.atari.full_action_space, spec.env.atari.frame_skip) == ("UP", True, 3)
    with pytest.raises(InputError, match="has 2 actions, and PongNoFrameskip-v4 has 6"):
        bring(theirs(2), **pong)
    assert bring(theirs(2), **pong, actions="LEFT, RIGHT").spec.actions == ("LEFT", "RIGHT")


@pytest.mark.parametrize(
    ("theirs", "options", "message"),
    [
        (echo((1, 100)), {}, "is not an image"),
        (echo((1, 9, 9, 9)), {}, "layout='nchw'"),
        (echo((8, 4, 12, 12)), {}, "batch fixed at 8"),
        (echo((1, 1, 2000, 2)), {}, "out of range"),
        (echo((1, 4, 12, 12), "uint8"), {}, "takes whole pixels"),
        (CUE.replace("4, 12, 12]", "4, h, w]"), {}, "input_shape='1,4,84,84'"),
        (CUE.replace("4, 12, 12]", "4, h, w]"), {"input_shape": (4, 9, 9)}, "does not run on obs"),
        (CUE, {"input_shape": "1,4,9,9"}, "cannot have the shape"),
        (CUE, {"pixel_range": 100}, "pixel_range=100 cannot be used"),
        (CUE, {"pixel_rang": 1}, "Did you mean 'pixel_range'"),
        (CUE, {"colour": "rgb"}, "not a stack of rgb frames"),
        (CUE, {"actions": "a,a,b"}, "one name of its own"),
        (CUE, {"env": "Cue-v0", "frame_skip": 2}, "not an Atari game"),
        (ending("q = Identity (bands)", "float[1, 12, 3, 4] q"), {}, "not a Q-value or logit for each"),
        (ending("z = Sub (m, m) q = Div (z, z)"), {}, "NaN"),
        (ending("r = RandomNormalLike (m) q = Add (m, r)"), {}, "is random: it has the operator RandomNormalLike"),
        (ending("on = Constant <value = bool {1}> () q = Dropout (m, , on)"), {}, "operator Dropout"),
        (ending("q = mine.Secret (m)"), {}, "custom operator mine.Secret"),
        (ending("q = Identity (m)", inputs=", float[1, 4, 9, 9] wrist"), {}, "several inputs: obs, wrist"),
    ],
)
def test_what_cannot_be_imported_is_explained_and_nothing_is_lost(bring, tmp_path, theirs, options, message):
    (tmp_path / "ours.onnx").write_text("earlier")
    with pytest.raises(InputError, match=message):
        bring(theirs, **options)
    assert (tmp_path / "ours.onnx").read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2


def test_other_files_are_named_and_the_original_is_never_overwritten(tmp_path, cue_file):
    whole = save(tmp_path, CUE).read_bytes()
    for data in (b"", b"version https://git-lfs.github.com/spec/v1\n", whole[: len(whole) // 2]):
        (tmp_path / "bad.onnx").write_bytes(data)
        with pytest.raises(InputError, match=r"bad\.onnx is neither"):
            import_file(tmp_path / "bad.onnx", tmp_path / "ours.onnx")
    with pytest.raises(InputError, match="policy file already"):
        import_file(cue_file, tmp_path / "ours.onnx")
    with pytest.raises(InputError, match="being imported"):
        import_file(tmp_path / "theirs.onnx", tmp_path / "theirs.onnx", pixel_range=1)
    assert (tmp_path / "theirs.onnx").read_bytes() == whole


def with_weights_at(location, inside_a_node=False):
    lines = "w = Constant <value = float[3] {0, 0, 0}> () q = Add (m, w)" if inside_a_node else "q = Add (m, w)"
    model = network(ending(lines), **({} if inside_a_node else {"w": np.zeros(3, np.float32)}))
    tensor = model.graph.node[-2].attribute[0].t if inside_a_node else model.graph.initializer[-1]
    tensor.CopyFrom(onnx.TensorProto(name="w", dims=[3], data_type=1, data_location=onnx.TensorProto.EXTERNAL))
    tensor.external_data.add(key="location", value=str(location))
    return model


@pytest.mark.parametrize("inside_a_node", [False, True])
def test_weights_come_only_from_the_models_own_folder_and_are_taken_in(tmp_path, inside_a_node):
    folder, ours = tmp_path / "model", tmp_path / "ours.onnx"
    folder.mkdir()
    for place in (tmp_path, folder):
        np.array([1, 2, 3], "<f4").tofile(place / "weights")
    (folder / "link").symlink_to(tmp_path / "weights")
    (folder / "door").symlink_to(tmp_path)
    for location in ("../weights", tmp_path / "weights", "link", "door/weights", "missing"):
        with pytest.raises(InputError, match="no such file" if location == "missing" else "outside the model's folder"):
            import_file(save(folder, with_weights_at(location, inside_a_node)), ours, pixel_range=1)
    theirs = save(folder, with_weights_at("weights", inside_a_node))
    with pytest.raises(InputError, match="being imported"):
        import_file(theirs, folder / "weights", pixel_range=1)
    import_file(theirs, ours, pixel_range=1)
    (folder / "weights").unlink()
    assert values_for(ours, [flat(0)]).tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("inside_a_node", [False, True])
def test_a_policy_file_that_points_at_other_files_is_not_loaded(bring, tmp_path, monkeypatch, inside_a_node):
    monkeypatch.chdir(tmp_path)
    np.array([1, 2, 3], "<f4").tofile("weights")
    policy = onnx.load(bring(with_weights_at("weights", inside_a_node)).path)
    assert METADATA_KEY in {entry.key for entry in policy.metadata_props}
    onnx.external_data_helper.convert_model_to_external_data(
        policy, location="data", size_threshold=0, convert_attribute=True
    )
    onnx.save(policy, tmp_path / "split.onnx")
    with pytest.raises(InputError, match=r"split\.onnx"):
        attnpolicy.load(tmp_path / "split.onnx")


def test_a_noisy_recurrent_module_is_imported_without_its_noise_and_left_training(tmp_path):
    import torch

    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.GRUCell(3 * 5 * 7, 4)

        def forward(self, pixels, state):
            state = self.cell(pixels.flatten(1) / 255, state)
            return state[:, :3] + (torch.randn(3) if self.training else 0), state

    module, frames = Noisy(), [noise(seed, 5, 7) for seed in range(20)]
    with pytest.raises(InputError, match="pixel_range=255"):
        import_torch(module, tmp_path / "ours.onnx", input_shape=(3, 5, 7), state_size=4)
    with pytest.raises(InputError, match="Noisy does not run on"):
        import_torch(module, tmp_path / "ours.onnx", input_shape=(3, 5, 8), state_size=4, pixel_range=255)
    done = import_torch(module, tmp_path / "ours.onnx", input_shape=(3, 5, 7), state_size=4, pixel_range=255)
    assert module.training and done.batched and Path(__file__).name.encode() not in done.path.read_bytes()
    state = torch.zeros(1, 4)
    for frame, got in zip(frames, values_for(done.path, frames), strict=True):
        wanted, state = module.eval()(torch.tensor(frame).permute(2, 0, 1)[None].float(), state)
        assert got == pytest.approx(wanted[0].detach().numpy(), abs=1e-5)


def test_the_cleanrl_example_gives_its_agents_logits(tmp_path):
    import torch

    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "import_cleanrl.py"))
    agent = example["Agent"](6)
    torch.save(agent.state_dict(), tmp_path / "agent.pt")
    example["main"](tmp_path / "agent.pt", tmp_path / "ours.onnx")
    wanted = agent.actor(agent.network(torch.full((1, 4, 84, 84), 0.4))).detach().numpy()
    assert values_for(tmp_path / "ours.onnx", [flat(102)]) == pytest.approx(wanted, abs=1e-5)
