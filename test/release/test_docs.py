"""The manual against the tree and the command line."""

import re
import shlex
from pathlib import Path

import pytest

from banyan.settings import compatibility
from banyan.settings.command_line import Parser
from banyan.settings.flags import build_config
from serving import ROOT

PAGES = sorted(
    [
        ROOT / "README.md",
        *ROOT.glob("docs/*.md"),
        *ROOT.glob("test/*.md"),
        *ROOT.glob("benchmark/**/README.md"),
        ROOT / "CHANGELOG.md",
    ]
)
FENCED = re.compile(r"^```.*?^```$", re.DOTALL | re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text())


def links(page):
    """The file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    assert not [(path, at) for path, at in links(page) if not path.exists() or (at and at not in anchors(path))]


def test_the_readme_lists_every_page():
    assert {path for path, _ in links(ROOT / "README.md")} >= set(ROOT.glob("docs/*.md"))


def test_source_files_that_are_named_exist():
    folders = "python", "sgl-kernel", "test", "benchmark", "scripts", "docs"
    files = [path.relative_to(ROOT) for folder in folders for path in (ROOT / folder).rglob("*.*")]
    endings = {Path(*file.parts[start:]) for file in files for start in range(len(file.parts))}
    named = {(page.name, name) for page in PAGES for name in re.findall(r"[\w/-]+\.(?:py|cu|sh)\b", page.read_text())}
    readers_own = {"house_rules.py", "FILE.py"}
    assert len(named) > 20
    assert not [(page, name) for page, name in named if name not in readers_own and Path(name) not in endings]


def test_launch_commands_are_accepted(capsys):
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", "")
    commands = re.findall(r"^ *(?:banyan serve|python -m server) (.*)$", text, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        config = build_config(Parser().read(shlex.split(command, comments=True)))
        compatibility.check(config)
        compatibility.check_ranks(config)
    assert "warning" not in capsys.readouterr().err
