"""Packages that a few slow tests need, and that the project's own environment goes without."""

import subprocess
import sys
import sysconfig


def environment_with(packages, folder):
    """Installs them in a virtual environment that borrows this one's torch, and returns its folder of programs."""
    if not (folder / "bin/pip").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    next(folder.glob("lib/*/site-packages")).joinpath("project.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", *packages], check=True)
    return folder / "bin"
