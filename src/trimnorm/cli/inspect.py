"""`trimnorm inspect`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def inspect(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A torchvision or timm name, a trial's folder, or module:function.",
        ),
    ],
    data: Annotated[Path, Option(help="A folder of images. Subfolders count as classes.")],
    out: Annotated[
        list[Path] | None,
        Option(help="A .html or .json file; repeat it for both.  [default: inspection.html]"),
    ] = None,
    threshold: Annotated[float, Option(help="Deviations beyond which a value is an outlier.")] = 4,
    layers: Annotated[
        list[str] | None,
        Option(help="A pattern for layers' names or types; may be repeated.  [default: all norms]"),
    ] = None,
    weights: Annotated[
        str | None,
        Option(help='A file, a name, or "none" for random ones.  [default: downloads its own]'),
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="z is measured within each batch.")] = 32,
    limit: Annotated[int | None, Option(min=1, help="Use only this many of the images.")] = None,
    train: Annotated[bool, Option("--train", help="Run the model in train mode.")] = False,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
) -> None:
    """Show a model's outliers, their causes, and which number formats fit."""
    from rich.console import Console
    from rich.progress import track

    from trimnorm.common.devices import choose_device
    from trimnorm.datasets import list_images
    from trimnorm.inspection.folder import inspect_folder
    from trimnorm.inspection.result import checked_destination
    from trimnorm.study.training.trained import load_model

    destinations = [checked_destination(path) for path in out or [Path("inspection.html")]]
    files = list_images(data)  # before the model, which may be a download
    console = Console(stderr=True)
    found = inspect_folder(
        *load_model(model, weights),
        files,
        title=model + (" (random weights)" if weights == "none" else ""),
        batch_size=batch_size,
        limit=limit,
        device=choose_device(device),
        progress=partial(
            track,
            description="Inspecting",
            console=console,
            transient=True,
            disable=not console.is_terminal,
        ),
        threshold=threshold,
        layers=layers or None,
        train=train,
    )
    print(found, end="\n\n", flush=True)
    for path in destinations:
        found.save(path)
        print(f"Wrote {path}")
