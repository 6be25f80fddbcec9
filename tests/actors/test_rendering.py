"""OSMesa and Triton in one process. Triton comes only with CUDA builds of torch, so a small library stands for it."""

import ctypes.util
import os
import subprocess
import sys

import pytest
from processes import require_gl, require_program

TRITON = """
long LLVMContextCreate(void) { return 42; }
int calls_its_own_llvm(void) { return LLVMContextCreate() == 42; }
"""
LOAD_OSMESA = "ctypes.CDLL(ctypes.util.find_library('OSMesa'), ctypes.RTLD_GLOBAL)"  # as PyOpenGL does
IMPORT = "from volery.actors import rendering"


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([LOAD_OSMESA], "0"),
        (
            [IMPORT, "rendering.machine.headless_gl = lambda: 'osmesa'", "rendering.choose_mujoco_gl()", LOAD_OSMESA],
            "1",
        ),
        (["os.environ['MUJOCO_GL'] = 'osmesa'", LOAD_OSMESA, IMPORT], "1"),
    ],
    ids=["without Volery", "Volery's choice", "the user's choice, already loaded"],
)
def test_triton_keeps_its_own_llvm(steps, expected, tmp_path):
    require_program("cc")
    require_gl()
    if not ctypes.util.find_library("OSMesa"):
        pytest.skip("needs OSMesa")
    (library := tmp_path / "triton" / "_C" / "libtriton.so").parent.mkdir(parents=True)
    (tmp_path / "triton" / "__init__.py").touch()
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "-xc", "-"], input=TRITON, text=True, check=True)
    script = "\n".join(["import ctypes.util, os", *steps, f"print(ctypes.CDLL('{library}').calls_its_own_llvm())"])
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    environment["PYTHONPATH"] = str(tmp_path)  # and not the working directory, where a real Triton would come first
    found = subprocess.check_output([sys.executable, "-c", script], cwd="/", env=environment, text=True)
    assert found.strip() == expected
