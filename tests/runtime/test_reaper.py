"""What counts as a private Ray's own processes."""

import subprocess

import psutil

from volery.runtime.ray.reaper import new_descendants


def test_what_an_earlier_child_starts_meanwhile_is_not_taken():
    def shell():
        return subprocess.Popen(
            ["sh", "-c", "read go; (echo; read end); true"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    with shell() as tracker:
        earlier = set(psutil.Process().children())
        with shell() as ray:
            for each in tracker, ray:
                each.stdin.write(b"\n")
                each.stdin.flush()
                each.stdout.readline()
            process = psutil.Process(ray.pid)
            assert set(new_descendants(earlier)) == {process, *process.children()}
