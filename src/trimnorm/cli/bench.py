"""`trimnorm bench`"""

from pathlib import Path
from typing import Annotated

import typer

_PARTS = (
    "What to time; may be repeated. layers (the default; a few minutes), fused, group, "
    "compiled, inputs, growth, models, evaluation, guard, compiled-models, "
    "startup, runner, inspector, or all."
)


def bench(
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda", help="By default cuda, if there is a GPU.")
    ] = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the results here.")
    ] = None,
    part: Annotated[list[str] | None, typer.Option(metavar="NAME", help=_PARTS)] = None,
    rounds: Annotated[int, typer.Option(min=2, max=1000, help="Interleaved rounds.")] = 9,
    batch: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="For the networks: by default 32, and 256 on a GPU."),
    ] = None,
    page_faults: Annotated[
        bool,
        typer.Option(
            "--page-faults", help="Let the allocator hand memory back, as it does by default."
        ),
    ] = False,
) -> None:
    """Time the layers against stock batch norm."""
    from trimnorm.bench import suite

    suite.run(part or [], device, rounds, batch, json, page_faults)
