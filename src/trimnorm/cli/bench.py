"""`trimnorm bench`"""

from pathlib import Path
from typing import Annotated

import typer

_PARTS = (
    "What to measure; may be repeated. Memory: compress, compress-memory. Single layers: layers "
    "(the default; under a minute), fused, unfiltered, group, plain-torch, inputs, growth, "
    "compiled. Networks: models, evaluation, compiled-models. Tools: guard, inspector, runner, "
    "startup. Or speed, for the manual's page of that name; or all."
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
        typer.Option(min=1, max=1024, help="By default 8 to 32, by the part; on a GPU up to 256."),
    ] = None,
    page_faults: Annotated[
        bool,
        typer.Option(
            "--page-faults", help="Let the allocator hand memory back, as it does by default."
        ),
    ] = False,
) -> None:
    """Measure time and memory against stock PyTorch."""
    from trimnorm.bench import suite

    suite.run(part or [], device, rounds, batch, json, page_faults)
