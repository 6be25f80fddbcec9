"""How a sweep learns why one of its runs was refused."""

import pytest

from volery import RunFailed
from volery.tools.sweep.sweep import sweep


@pytest.mark.slow
def test_the_cause_is_the_run_s_own_error_whatever_else_it_contains(tmp_path, capsys):
    (file := tmp_path / "grid.toml").write_text(
        'algorithm = "dqn"\nenv = "CartPole-v1"\nruntime = "inline"\n[grid]\nseed = [0]'
    )
    (folder := tmp_path / "error: x" / "seed=0").mkdir(parents=True)
    (folder / "config.toml").touch()
    with pytest.raises(RunFailed, match="1 failed"):
        sweep(file, str(folder.parent), 1)
    assert f"failed seed=0: '{folder}' has a config.toml that the run would overwrite" in capsys.readouterr().err
