"""`trimnorm inspect`."""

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
        Option(
            help="A .html page, a .json file, or a .csv of the suspects; may be repeated.  "
            "[default: inspection.html]"
        ),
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
    """Name the suspect images, and show a model's outliers and which number formats fit."""
    from trimnorm.inspection.folder import report_on_folder
    from trimnorm.study.training.trained import load_model

    report_on_folder(
        lambda: load_model(model, weights),
        data,
        out or [Path("inspection.html")],
        title=model + (" (random weights)" if weights == "none" else ""),
        batch_size=batch_size,
        limit=limit,
        device_name=device,
        threshold=threshold,
        layers=layers or None,
        train=train,
    )
