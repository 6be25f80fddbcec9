"""A run is not passed off as the result of code that has been edited since."""

import ast
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from inline import train_briefly

import volery
from volery.runs.fingerprint import needed_by
from volery.runs.policies import encode_policy, read_policy
from volery.tools.sweep.sweep import sweep

pytestmark = pytest.mark.slow

TASK = """
from simulators import Match

def make():
    from plant.rewards import PRIZE
    return Match(prize=PRIZE, fee=PRIZE)
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes a file of the project, as before a new command."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def edit(name, text):
        Path(name).write_text(text)
        for module in "edited_task", "plant", "plant.rewards":
            sys.modules.pop(module, None)

    Path("plant").mkdir()
    for name, text in {"edited_task.py": TASK, "plant/__init__.py": "", "plant/rewards.py": "PRIZE = 1"}.items():
        edit(name, text)
    return edit


def train():
    return train_briefly("run", "ppo", "edited_task:make", 64, resume_if_present=True, eval={"episodes": 1})


def test_the_same_command_is_refused_and_a_resume_goes_on_and_records_it(edit):
    assert train().eval_return == 1
    edit("edited_task.py", f'"""Words."""\n# More words.\n{TASK}\nif __name__ == "__main__":\n    print(make())\n')
    assert train().eval_return == 1
    edit("plant/rewards.py", "PRIZE = 2")
    with pytest.raises(volery.UserError, match=r"the code of plant.rewards has changed(?s:.*)volery resume run"):
        train()
    assert volery.resume("run").eval_return == 2
    with pytest.raises(volery.UserError, match="has changed"):
        train()  # every step was still taken under the old code
    assert volery.resume("run", steps=128).eval_return == train().eval_return == 2
    starts = [json.loads(line) for line in Path("run/starts.jsonl").read_text().splitlines()]
    assert [start["changed_code"] for start in starts] == [[], ["plant.rewards"], []]


def test_the_best_policy_does_not_keep_a_score_from_the_old_code(edit):
    edit("plant/rewards.py", "PRIZE = 100")
    train_briefly("run", "ppo", "edited_task:make", 128, eval={"every": 64, "episodes": 1})
    stale, weights = read_policy(best := Path("run/policy/best.safetensors"))
    zeros = {name: np.zeros_like(weights[name]) for name in weights}
    best.write_bytes(encode_policy(stale.model_copy(update={"mean_return": 100.0}), zeros))
    edit("edited_task.py", TASK.replace("prize=PRIZE, fee=PRIZE", "prize=1, fee=0"))
    volery.resume("run", steps=1024, eval={"episodes": 30})
    assert read_policy(best)[0].mean_return == 1
    assert [volery.load_policy("run", "best").act([float(answer)]) for answer in range(3)] == [0, 1, 2]


def test_a_module_that_is_imported_by_name_counts(edit):
    lazily = "    import importlib\n    PRIZE = importlib.import_module('plant.rewards').PRIZE"
    edit("edited_task.py", TASK.replace("    from plant.rewards import PRIZE", lazily))
    train()
    edit("plant/rewards.py", "PRIZE = 2")
    with pytest.raises(volery.UserError, match="has changed"):
        train()


def test_a_sweep_is_refused_too(edit):
    train_briefly("runs/seed=0", "ppo", "edited_task:make", 64, eval={"every": 0})
    shared = "\n".join(line for line in Path("runs/seed=0/config.toml").read_text().splitlines() if line != "seed = 0")
    Path("sweep.toml").write_text(f"{shared}\n[grid]\nseed = [0]\n")
    sweep(Path("sweep.toml"), "runs", 1)
    edit("plant/rewards.py", "PRIZE = 2")
    with pytest.raises(volery.UserError, match=r"in the run seed=0: the code of plant\.rewards has changed"):
        sweep(Path("sweep.toml"), "runs", 1)


@pytest.mark.parametrize(
    "script",
    [
        "PRIZE = {prize}\nclass Task:\n prize = PRIZE\nstatus = train(Task, steps={steps})",
        "R = dict()\nclass Task:\n r = R\nR.update(a={prize})\nvolery.train(Task, {steps})\nR.update(b={steps})",
        "if hard:\n P = {prize}\nclass Task:\n p = P\nsteps = {steps}\nfor seed in 0, 1:\n train(Task, steps)",
        "if __name__ == '__main__':\n class Task:\n  p = {prize}\n print(Task, {steps})\n train(Task, {steps})",
        "def main():\n Task.fee = 1\n train(Task, {steps})\nclass Task:\n p = {prize}\nmain()",
        "gym.register('Task-v0', 'lib:Env', max_episode_steps={prize})\ntrain('Task-v0', {steps})",
    ],
)
def test_of_a_script_only_what_the_environment_is_made_from_counts(script):
    def needed(**values):
        return [*map(ast.unparse, needed_by({"Task"}, ast.parse(script.format(**values)).body))]

    assert needed(prize=1, steps=100) == needed(prize=1, steps=200) != needed(prize=2, steps=100)
