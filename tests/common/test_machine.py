import psutil
import pytest

from volery.common import machine


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": "5000000"}),
        ("0::/", {"memory.max": "5000000"}),
        ("4:memory:/docker/1\n3:cpu:/", {"memory/memory.limit_in_bytes": "5000000"}),
    ],
)
def test_a_container_s_memory_limit_counts(membership, files, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert 5_000_000 < machine.memory_bytes() <= psutil.virtual_memory().total
    for name, text in (files | {"membership": membership, "cpu.max": "50000 100000"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.memory_bytes() == 5_000_000
    assert machine.cores() == 1 or not membership.startswith("0::")
