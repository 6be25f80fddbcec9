import signal

import pytest
from processes import volery, wait_until

from volery import UserError
from volery.config.grid import read_grid
from volery.runs.folder import RunFolder
from volery.runs.status import read_status
from volery.tools.sweep.sweep import submit_sweep, sweep

SHARED = """
algorithm = "ddpg"
env = "toy_envs:Counting-v0"
runtime = "inline"
steps = 60
eval.every = 0
[algo]
width = 16
batch_size = 8
warmup_steps = 20
"""


def write(tmp_path, text):
    (file := tmp_path / "small.toml").write_bytes(text.encode())
    return file


def test_names_are_safe_distinct_and_stay_when_a_list_grows(tmp_path):
    grid = "\ufeff[Grid]\r\nseed = [{}]\r\nenv = ['a/../b', 'a:..:b']\r\nalgo.Batch-Size = [1e2]\r\n"
    few, more = (read_grid(write(tmp_path, grid.format(seeds))) for seeds in ("0", "0, 1"))
    assert (len(few), len(more), few.items() <= more.items()) == (2, 4, True)
    assert all(name.startswith("algo.batch_size=100,env=a-..-b,seed=") and "/" not in name for name in more)
    assert [settings["seed"] for settings in more.values()] == [0, 1, 0, 1]


def test_single_arguments_of_the_environment_can_vary(tmp_path):
    runs = read_grid(write(tmp_path, "env_kwargs = {a = 1}\n[grid]\nenv_kwargs.G = [9.5, 10]"))
    assert runs == {f"env_kwargs.G={g}": {"env_kwargs": {"a": 1, "G": g}} for g in (9.5, 10)}


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("", r"needs one \[grid\]"),
        ("[grid]\nseed = 3", "seed in the grid .* must be a list"),
        ("[grid]\nseed = [1, 1.0]", "seed=1 more than once"),
        ("[grid]\nsteps = [100]", "steps both in the grid and outside"),
        ("[grid]\nalgo.n_step = [1, 0]", "in the run algo.n_step=0: algo.n_step is 0"),
        ("[grid]\nsead = [1]", "Did you mean seed"),
        ("[grid]\nenv_kwargs = [{}, {colour = 1}]", "cannot be made with"),
        (f"[grid]\nseed = {list(range(200))}\nalgo.n_step = {list(range(200))}", "40,000 combinations"),
    ],
)
def test_a_mistake_in_any_run_starts_none(grid, message, tmp_path):
    with pytest.raises(UserError, match=message):
        sweep(write(tmp_path, SHARED + grid), str(tmp_path / "runs"), 1)
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_sweep_is_interrupted_repeated_and_outlasts_a_failure(start, tmp_path):
    (delay := tmp_path / "delay").write_text("1")
    grid = f"[grid]\nenv_kwargs = [{{fault = 'nan', every = 1}}, {{}}, {{delay_file = '{delay}'}}]\n"
    file, root = write(tmp_path, "recovery.max_repeats = 1" + SHARED + grid), tmp_path / "runs" / "small"
    failing, quick, slow = (RunFolder(root / name) for name in read_grid(file))

    first = start(tmp_path / "sweep", "sweep", file, "--parallel", 2)
    wait_until(
        lambda: slow.holds_run and "finished env" in first.output and "failed env" in first.output, "two are over"
    )
    first.process.send_signal(signal.SIGTERM)
    first.finish(exit_status=1)
    assert "1 finished, 1 failed, 1 left" in first.output
    assert [read_status(run).state for run in (failing, quick, slow)] == ["failed", "finished", "stopped"]

    delay.unlink()
    file.write_text(file.read_text().replace("{fault = 'nan', every = 1}, ", ""))
    second = volery("sweep", file, cwd=tmp_path)
    assert (second.returncode, second.stdout.splitlines()[-1]) == (0, "2 finished, 0 failed, 0 left"), second.stderr
    assert [len(run.starts.read_bytes().splitlines()) for run in (quick, slow)] == [1, 2]
    assert read_status(slow).updates == 40

    file.write_text(file.read_text().replace("width = 16", "width = 32"))
    with pytest.raises(UserError, match=r"algo.width = 16, which cannot become 32"):
        sweep(file, str(root), 1)


@pytest.mark.parametrize(
    ("env", "setting", "message"),
    [
        ("CartPole-v1", "epochs", "nowhere is not the URL"),  # gail runs over ppo there, so the settings pass
        ("only_on_the_cluster:make", "discount", "nowhere is not the URL"),
        ("CartPole-v1", "epoch", "gail has no setting algo.epoch.*Did you mean algo.epochs"),
        ("Pendulum-v1", "epochs", "gail has no setting algo.epochs"),
        ("only_on_the_cluster:make", "epochs", "no setting algo.epochs. Its settings follow --algo.learner"),
    ],
)
def test_settings_for_a_cluster_are_judged_by_the_spaces_if_need_be(env, setting, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = write(tmp_path, f"algorithm = 'gail'\nenv = '{env}'\ndemos = 'some.npz'\n[grid]\nalgo.{setting} = [1]")
    with pytest.raises(UserError, match=message):
        submit_sweep("nowhere", file, None, 1)


@pytest.mark.parametrize(
    "key", ['"env_kwargs.Car.max-Speed"', "env_kwargs.Car.max-Speed", '"Env-Kwargs.Car.max-Speed"']
)
def test_an_argument_s_name_stays_as_typed_however_the_key_is_quoted(key, tmp_path):
    runs = read_grid(write(tmp_path, f"env_kwargs.Car.seats = 4\n[grid]\n{key} = [1, 2]"))
    assert [run["env_kwargs"] for run in runs.values()] == [{"Car": {"seats": 4, "max-Speed": n}} for n in (1, 2)]
