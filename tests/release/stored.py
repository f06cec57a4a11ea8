"""What each release stored, as `scripts/write_release_fixtures.py` wrote it.

These files stand for users' own. If a test here fails, mend the code; never write them again.
"""

import json
import shutil
from pathlib import Path

V1 = Path(__file__).parent / "v1"  # commit 0bb2c4b
V1_EXTENDED = Path(__file__).parent / "v1-extended"  # commit 3876164


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def unpack(name, folder, release=V1):
    shutil.unpack_archive(release / f"{name}.tar.xz", folder, filter="data")
    return folder


def stored_part(now, stored):
    """`now` without the keys that later releases have added, at any depth."""
    if isinstance(now, dict) and isinstance(stored, dict):
        return {key: stored_part(now[key], stored[key]) for key in stored if key in now}
    if isinstance(now, list) and isinstance(stored, list) and len(now) == len(stored):
        return list(map(stored_part, now, stored))
    return now
