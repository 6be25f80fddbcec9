"""Compose's metrics service has an image with only a few packages."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

COMPOSE = Path(__file__).parents[2] / "docker-compose.yml"
SCRIPT = """
import sys
before = set(sys.modules)
import volery.cli.main, volery.telemetry.collector, volery.telemetry.prometheus
files = (getattr(module, "__file__", None) or "" for name, module in sys.modules.items() if name not in before)
print(*{file.partition("site-packages/")[2].partition("/")[0].removesuffix(".py") for file in files})
"""
NEEDED_BY_PYDANTIC = {"annotated_types", "pydantic_core", "typing_extensions", "typing_inspection"}


@pytest.mark.slow
def test_volery_metrics_imports_only_what_its_image_installs():
    (installed,) = re.findall(r"REQUIREMENTS: ([\w -]+)", COMPOSE.read_text())
    imported = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout
    assert set(imported.split()) - NEEDED_BY_PYDANTIC - {"volery"} == set(installed.replace("-", "_").split())
