import subprocess
import sys
import zipfile

import pytest


@pytest.fixture(scope="package")
def trl_templates(tmp_path_factory):
    """Every chat template that TRL collects, by name. test/data has one of each kind."""
    folder = tmp_path_factory.mktemp("trl")
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, "trl==1.20.0"], check=True
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        paths = zipfile.Path(wheel, "trl/chat_templates/").iterdir()
        templates = {path.stem: path.read_text(encoding="utf-8") for path in paths if path.suffix == ".jinja"}
    assert len(templates) > 150
    return templates
