"""A run is not passed off as the result of code that has been edited since."""

import json
import sys
from pathlib import Path

import pytest
from inline import train_briefly

import volery
from volery.runs.code import _digest, _used_in_main
from volery.tools.sweep import sweep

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
    assert volery.resume("run").eval_return == train().eval_return == 2
    starts = [json.loads(line) for line in Path("run/starts.jsonl").read_text().splitlines()]
    assert [start["changed_code"] for start in starts] == [[], ["plant.rewards"]]


def test_a_sweep_is_refused_too(edit):
    train_briefly("runs/seed=0", "ppo", "edited_task:make", 64, eval={"every": 0})
    shared = "\n".join(line for line in Path("runs/seed=0/config.toml").read_text().splitlines() if line != "seed = 0")
    Path("sweep.toml").write_text(f"{shared}\n[grid]\nseed = [0]\n")
    sweep(Path("sweep.toml"), "runs", 1)
    edit("plant/rewards.py", "PRIZE = 2")
    with pytest.raises(volery.UserError, match=r"in the run seed=0: the code of plant\.rewards has changed"):
        sweep(Path("sweep.toml"), "runs", 1)


def test_of_a_script_only_what_the_environment_is_made_from_counts(monkeypatch):
    def digest(prize, steps):
        script = f"PRIZE = {prize}\nclass Task:\n    prize = PRIZE\nstatus = train(Task, steps={steps})\n"
        monkeypatch.setattr("inspect.getsource", lambda _: script)
        return _digest(_used_in_main({"Task"}))

    assert digest(1, 100) == digest(1, 200) != digest(2, 100)
