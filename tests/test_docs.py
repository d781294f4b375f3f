"""Every `sh` and `python` block in the manual runs, and every link leads somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from tests.command import python, whynan

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(language, text, id=f"{page.name}-{number}")
    for page in PAGES
    for number, (language, text) in enumerate(re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.S | re.M))
]


@pytest.mark.parametrize(("language", "text"), BLOCKS)
def test_block(language, text, tmp_path):
    for name in ("tests", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    if language == "python":
        (tmp_path / "block.py").write_text(text)
        done = python("block.py", folder=tmp_path)
        assert done.status == 0, done.stderr
        return
    for line in text.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "whynan":
            status = re.search(r"# exits with (\d)", line)
            done = whynan(*arguments, folder=tmp_path)
            assert done.status == (int(status[1]) if status else 0), done.stderr
        elif program == "make":
            assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
        else:
            assert line.startswith("pip install ."), (
                "tests/test_packaging.py covers installing, and nothing covers this"
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", text):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for path in re.findall(r"`(?:python )?((?:examples|benchmarks|tests)/[\w/]+\.py)", text):
        assert (ROOT / path).exists(), path
