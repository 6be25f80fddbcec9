import resource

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


@pytest.mark.parametrize(
    ("membership", "limit", "usage", "stat"),
    [
        ("0::/", "memory.max", "memory.current", "anon 2000\nactive_file 300\ninactive_file 700"),
        (
            "4:memory:/",
            "memory/memory.limit_in_bytes",
            "memory/memory.usage_in_bytes",
            "inactive_file 1\ntotal_active_file 300\ntotal_inactive_file 700",
        ),
    ],
)
def test_what_a_container_uses_counts_but_not_its_cached_files(membership, limit, usage, stat, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    (tmp_path / "memory").mkdir()
    for name, text in {"membership": membership, limit: "5000", usage: "3000"}.items():
        (tmp_path / name).write_text(text + "\n")
    (tmp_path / limit).with_name("memory.stat").write_text(stat + "\n")
    assert machine.memory_bytes() == 5000 - (3000 - 1000)


def test_a_limit_on_the_address_space_counts_what_is_mapped(monkeypatch):
    limits = {resource.RLIMIT_AS: psutil.Process().memory_info().vms + 10**9}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY),) * 2)
    assert machine.address_space_bytes() == pytest.approx(10**9, rel=0.1)
    limits.clear()
    assert machine.address_space_bytes() is None
