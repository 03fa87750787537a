"""The wheel, built from the files that the Dockerfile copies."""

import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import banyan
from serving import ROOT


def test_wheel_has_every_file_of_the_packages_and_nothing_else(tmp_path):
    source, made = tmp_path / "source", shutil.ignore_patterns("*.egg-info", "__pycache__", ".*")
    source.mkdir()
    for line in (ROOT / "docker/Dockerfile").read_text().splitlines():
        for name in shlex.split(line)[1:-1] if line.startswith("COPY") else ():
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, source / name, ignore=made)
            else:
                shutil.copy(ROOT / name, source)
    tops = source / "python", source / "sgl-kernel"
    written = {str(path.relative_to(top)) for top in tops for path in top.rglob("*") if path.is_file()}
    assert {".cu", ".cuh", ".json", ".jinja", ".html", ".js"} <= {Path(name).suffix for name in written}

    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    release = f"banyan_serve-{banyan.__version__}"
    with zipfile.ZipFile(tmp_path / f"{release}-py3-none-any.whl") as wheel:
        assert {name for name in wheel.namelist() if not name.startswith(release)} == written
        assert b"Apache License" in wheel.read(f"{release}.dist-info/licenses/LICENSE")
        assert b"banyan = banyan.cli:main" in wheel.read(f"{release}.dist-info/entry_points.txt")
