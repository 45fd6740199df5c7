"""The interface, on a local policy and a served one alike, and the loading of policy files."""

import numpy as np
import pytest
from toys import CUE_SPEC, flat, noise, serving, write_cue_policy

import attnpolicy
from attnpolicy import InputError
from attnpolicy.model import OnnxModel


@pytest.fixture(params=["local", "served"])
def policy(request, cue_file):
    if request.param == "local":
        yield attnpolicy.load(cue_file)
    else:
        with serving({"cue": OnnxModel(cue_file)}) as address, attnpolicy.connect(address) as remote:
            yield remote


def lit(column):
    frame = flat(0, 210, 160)
    frame[30:70, 53 * column + 10 : 53 * column + 45] = 255
    return frame


def test_a_decision_has_the_action_the_values_and_an_aligned_map(policy):
    with policy.episode() as episode:
        assert episode.act(lit(0)).saliency is None
        decision = episode.act(lit(2), saliency="attention", reward=1)
    assert type(decision.action) is int and decision.action == 2
    assert decision.values.dtype == np.float32 and decision.values.shape == (3,)
    assert decision.saliency.dtype == np.float32 and decision.saliency.shape == (210, 160)
    assert decision.saliency.min() == 0 and decision.saliency.max() <= 1
    assert lit(2)[np.unravel_index(decision.saliency.argmax(), (210, 160))].all()


def test_many_episodes_in_one_call(policy):
    episodes = [policy.episode() for _ in range(150)]
    frames = np.array([lit(number % 3) for number in range(150)])
    decisions = policy.act(episodes, frames, saliency=[None, "attention"] * 75, reward=np.zeros(150))
    assert [decision.action for decision in decisions] == [0, 1, 2] * 50
    assert [decision.saliency is None for decision in decisions] == [True, False] * 75
    assert policy.act([], []) == []


def test_a_refused_call_changes_no_episode(policy):
    first, second, closed = policy.episode(), policy.episode(), policy.episode()
    closed.close()
    first.act(flat(1))
    for episodes, frames, options, message in [
        ([first, second], [flat(2), noise(0) / 255], {}, "uint8"),
        ([first, first], [flat(2), flat(2)], {}, "twice"),
        ([first, second], [flat(2)], {}, "2 episodes, 1 frames"),
        ([first, closed], [flat(2), flat(2)], {}, "closed"),
        ([first], [flat(2)], {"saliency": "atention"}, "Did you mean 'attention'"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.act(episodes, frames, **options)
    first.act(flat(3))
    assert first.observation[:, 0, 0].tolist() == [1, 1, 1, 3]


def test_a_policy_without_attention_says_so(tmp_path):
    policy = attnpolicy.load(write_cue_policy(tmp_path / "plain.onnx", CUE_SPEC.changed(attention=False)))
    with pytest.raises(InputError, match="no attention front-end"):
        policy.episode().act(flat(0), saliency="attention")


def test_a_file_loads_from_a_folder_with_any_name(tmp_path):
    (tmp_path / "vidéo 图").mkdir()
    policy = attnpolicy.load(str(write_cue_policy(tmp_path / "vidéo 图" / "é 图.onnx")))
    assert (policy.name, policy.spec) == ("é 图", CUE_SPEC)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (None, "no attnpolicy spec"),
        ("{", "damaged"),
        ("[" * 100_000, "damaged"),
        ('{"version": 1}', "frames: Field required"),
        ('{"version": 2, "novelty": 1}', "format version 2.*Upgrade"),
        (CUE_SPEC.changed(actions=("a", "b")), "shapes"),
        (CUE_SPEC.changed(frames=CUE_SPEC.frames.changed(height=20)), "does not run"),
    ],
    ids=range(7),
)
def test_a_wrong_spec_is_refused(tmp_path, spec, message):
    with pytest.raises(InputError, match=message):
        attnpolicy.load(write_cue_policy(tmp_path / "bad.onnx", spec))


def test_other_things_than_policies_are_refused(tmp_path, cue_file):
    cue_file.write_bytes(cue_file.read_bytes()[:200])
    for source, message in [
        (cue_file, "is the file complete"),
        (tmp_path, "is a folder"),
        (tmp_path / "absent.onnx", "no file"),
        ("pnog", "Did you mean 'pong'"),
    ]:
        with pytest.raises(InputError, match=message):
            attnpolicy.load(source)
