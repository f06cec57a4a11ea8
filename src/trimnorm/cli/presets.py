from typing import Annotated

import typer


def presets(
    name: Annotated[str | None, typer.Argument(help="The preset to print.")] = None,
) -> None:
    """List the ready-made studies, or print one to edit."""
    from trimnorm.study.presets import list_presets, preset_text

    # As bytes, since a study file is UTF-8 whatever the encoding of a redirect.
    typer.echo(list_presets() if name is None else preset_text(name).rstrip().encode())
