import json
import shlex
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from robustness_toys import SHIFTED, Gate, cue, gate
from toys import Recorder, serving

from attnpolicy import InputError
from attnpolicy.local import LocalPolicy
from attnpolicy.robustness.harness import run_suite
from attnpolicy.robustness.perturbations import compose, from_function, make
from attnpolicy.robustness.replay import replay
from attnpolicy.robustness.shrink import shrink


@given(st.floats(0.01, 0.5), st.integers(0, 99), st.integers(0, 99))
def test_shrinking_finds_the_one_part_the_strength_and_the_steps_that_matter(needed, a, b):
    def fails(candidate):
        noise = [layer for layer in candidate.layers() if layer.name == "gaussian_noise" and layer.strength >= needed]
        return any(first <= min(a, b) and max(a, b) <= last for first, last in (n.window or (0, 99) for n in noise))

    shrunk = shrink(compose(make("fog"), make("gaussian_noise", 0.5), make("delayed_frames")), fails, lambda _: (0, 99))
    assert shrunk.name == "gaussian_noise" and shrunk.window == (min(a, b), max(a, b))
    assert needed <= shrunk.strength <= needed + 0.5 / 128


@pytest.fixture(scope="module")
def case():
    both = compose(make("gaussian_noise", 0.02), SHIFTED)
    return run_suite(cue(), perturb=both, env=gate(), episodes=8).conditions[1].case


def test_a_failure_is_shrunk_to_the_weakest_and_shortest_that_loses_the_reward(case):
    shrunk = case.perturbation
    assert shrunk.name == "shifted" and 0.3 <= shrunk.strength < 0.31 and shrunk.window == (20, 20)
    assert (case.trace.clean, case.trace.perturbed) == (3, 2) and len(case.model_dump_json()) < 1000


def test_a_case_replays_exactly_and_passes_once_the_policy_is_mended(case):
    again = replay(case, cue(), own=[SHIFTED])
    assert again.fails and again.exact and again.same_policy and len(again.showing.clip) == 31

    class Mended(Recorder):
        def run(self, observations, attention=False, carried=None):
            outputs = super().run(observations, attention)
            shifted = len(self.batches) == 31 + 21  # after the clean game, the perturbed one's step 20
            return outputs._replace(values=outputs.values[:, [1, 2, 0]]) if shifted else outputs

    mended = replay(case, LocalPolicy("", Mended(version="2")), imports=["robustness_toys"])
    assert not (mended.fails or mended.exact or mended.same_policy)


def test_a_case_cannot_have_code_imported_or_a_server_called(case, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    [function], plain = case.functions, case.changed(functions=(), perturbation=None)
    with pytest.raises(InputError, match="pass --import planted"):
        replay(case.changed(functions=[function.changed(reference="planted:f")], imports=["planted"]), cue())
    with pytest.raises(InputError, match="pass --import planted"):
        replay(plain.changed(game=case.game.changed(env=gate().changed(id="planted:Gate-v0"))), cue())
    with serving({"m": (model := Recorder())}) as address:
        for name in ("planted:act", f"grpc://{address}/m"):
            with pytest.raises(InputError, match="Name the policy with --policy"):
                replay(plain.changed(policy=name))
    assert "planted" not in sys.modules and not model.batches


def test_a_local_function_replays_from_python_only():
    dark = from_function(lambda frame, rng: frame * 0)
    case = run_suite(cue(), perturb=dark, episodes=4).conditions[1].case
    assert replay(case, cue(), own=[dark]).exact
    with pytest.raises(InputError, match="not at the top level"):
        replay(case, cue())


def test_a_game_that_its_seed_does_not_fix_gets_a_reason_and_no_case():
    result = run_suite(cue(), perturb=SHIFTED, env=gate(seeded=False, length=9, paid=list(range(9)))).conditions[1]
    assert result.verdict == "fail" and result.case is None and "same game twice" in result.no_case


def test_a_function_that_raises_while_shrinking_does_not_cost_the_verdict():
    def picky(frame, rng, strength=1):
        return {1: frame * 0}[strength]

    result = run_suite(cue(), perturb=picky, episodes=4).conditions[1]
    assert result.verdict == "fail" and "picky raised KeyError" in result.no_case


def test_with_one_world_no_second_environment_is_ever_open(monkeypatch):
    alive, most, start = set(), [], Gate.__init__
    monkeypatch.setattr(Gate, "__init__", lambda env: (start(env), alive.add(env), most.append(len(alive)))[0])
    monkeypatch.setattr(Gate, "close", lambda env: alive.discard(env))
    assert run_suite(cue(), perturb=SHIFTED, env=gate(), episodes=8, worlds=1).conditions[1].case
    assert max(most) == 1 and not alive


def test_only_the_worst_failures_are_shrunk():
    _, dark, wrong = run_suite(cue(), perturb=["darkness=1", SHIFTED], episodes=6, cases=1).conditions
    assert wrong.case and not dark.case and "--cases" in dark.no_case


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "damaged"), ("[" * 100_000, "damaged"), ('{"version": 2}', "Upgrade"), (" " * 2**21, "larger than")],
    ids=["empty", "nested", "newer", "large"],
)
def test_a_bad_case_file_is_named(tmp_path, text, message):
    (tmp_path / "case.json").write_text(text)
    with pytest.raises(InputError, match=rf"case\.json.*{message}"):
        replay(tmp_path / "case.json")


def test_the_printed_command_replays_the_failure(cli, cue_file, tmp_path):
    out, own = tmp_path / "vidéo 图", ["--env", "robustness_toys:Gate-v0", "--perturb", "robustness_toys.py:shifted"]
    printed = cli("test", cue_file, *own, "--episodes", 8, "--out", out, status=1)
    [command] = [shlex.split(line)[2:] for line in printed.splitlines() if "Replay:" in line]
    assert command[1] == str(out / json.loads((out / "report.json").read_text())["conditions"][1]["case_file"])
    printed = cli(*command, "--video", tmp_path / "clip.gif", status=1)
    assert "reproduced exactly" in printed and "fails with a score under" in printed
    with Image.open(tmp_path / "clip.gif") as clip:
        assert clip.n_frames == 31 and clip.width > 2 * clip.height
