"""Follow each guide from top to bottom, in an empty folder, as a user would.

A page's Python blocks run in one process. A block that starts with `# name.py` or `# name.toml` is
saved as that file, and the `trimnorm` lines of a shell block are run. A block that needs a
download or a cluster follows `<!-- not run: reason -->`.
"""

import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))


def as_program(page):
    # Each block goes through linecache, as a notebook's cell does, so that its source can be read.
    steps, tokens = [], MarkdownIt().parse(page.read_text(encoding="utf-8"))
    for before, block in pairwise(tokens):
        if block.type != "fence" or before.content.startswith("<!-- not run: "):
            continue
        if file := re.match(r"# ([\w./-]+\.(?:py|toml))\n", block.content):
            steps.append(f"_save({file[1]!r}, {block.content!r})")
        elif block.info == "python":
            steps.append(f"_cell('<{page.name}, line {block.map[0] + 1}>', {block.content!r})")
        elif block.info == "sh":
            lines = block.content.replace("\\\n", "").splitlines()
            steps += [f"_shell({line!r})" for line in lines if line.startswith("trimnorm")]
    return steps


PREAMBLE = """
import linecache as _linecache, pathlib as _pathlib, subprocess as _subprocess

def _save(name, text):
    _pathlib.Path(name).parent.mkdir(exist_ok=True)
    _pathlib.Path(name).write_text(text, encoding="utf-8")

def _cell(name, source):
    _linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), globals())

def _shell(line):
    _subprocess.run(line, shell=True, check=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_guide_runs(tmp_path, page):
    steps = as_program(page)
    assert steps, "a guide has at least one example that runs"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "-c", "\n".join([PREAMBLE, *steps])],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
