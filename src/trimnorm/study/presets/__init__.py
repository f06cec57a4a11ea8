"""The study files that come with the package."""

import tomllib
from pathlib import Path

from trimnorm.errors import UserError

_FOLDER = Path(__file__).parent


def preset_names() -> list[str]:
    """Return the presets' names: the quickstart first, then each beside its small form."""
    names = (path.stem for path in _FOLDER.glob("*.toml"))
    return sorted(names, key=lambda name: (name != "quickstart", name.removesuffix("-small"), name))


def preset_path(name: str) -> Path:
    """Return a preset's file."""
    if name not in preset_names():
        raise UserError(f"{name!r} is not a preset; choose from {', '.join(preset_names())}")
    return _FOLDER / f"{name}.toml"


def preset_text(name: str) -> str:
    """Return a preset as it is written."""
    return preset_path(name).read_text(encoding="utf-8")


def list_presets() -> str:
    """Return a line for each preset: its name, and the first sentence of its description."""
    width = max(map(len, preset_names()))
    return "\n".join(
        f"{name:{width}}  {tomllib.loads(preset_text(name))['description'].split('. ')[0]}"
        for name in preset_names()
    )
