"""A wheel, and an install from git, work from outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(source, tmp_path):
    def python(*arguments, **options):
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True, capture_output=True, **options)

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", "site", requirement)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path).encode() in python("-c", "import whynan; print(whynan.__file__)", env=environment).stdout
    python("-m", "whynan", "demo", "--html", "demo.html", env=environment)
    assert "blocks.2.down" in (tmp_path / "demo.html").read_text()
    assert (tmp_path / "site" / "whynan" / "py.typed").exists()
