"""The study files that come with the package."""

import tomllib
from pathlib import Path

from trimnorm.errors import UserError

_FOLDER = Path(__file__).parent


def preset_names() -> list[str]:
    """The quickstart first, then each preset beside its small form."""
    names = (path.stem for path in _FOLDER.glob("*.toml"))
    return sorted(names, key=lambda name: (name != "quickstart", name.removesuffix("-small"), name))


def preset_path(name: str) -> Path:
    if name not in preset_names():
        raise UserError(f"{name!r} is not a preset; choose from {', '.join(preset_names())}")
    return _FOLDER / f"{name}.toml"


def preset_text(name: str) -> str:
    return preset_path(name).read_text(encoding="utf-8")


def list_presets() -> str:
    """One line for each: its name, and the first sentence of its description."""
    width = max(map(len, preset_names()))
    return "\n".join(
        f"{name:{width}}  {tomllib.loads(preset_text(name))['description'].split('. ')[0]}"
        for name in preset_names()
    )
