"""`trimnorm inspect`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from trimnorm.errors import UserError

if TYPE_CHECKING:
    from torch import nn

    from trimnorm.datasets.transforms import Preprocess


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

    destinations = [checked_destination(path) for path in out or [Path("inspection.html")]]
    files = list_images(data)  # before the model, which may be a download
    console = Console(stderr=True)
    found = inspect_folder(
        *_load(model, weights),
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


def _load(model: str, weights: str | None) -> "tuple[nn.Module, Preprocess]":
    from trimnorm.models import load_pretrained
    from trimnorm.study.store.records import TRIAL_FILE
    from trimnorm.study.training.trained import load_trained

    folder = Path(model)
    if not (folder / TRIAL_FILE).exists():
        if trial := min(folder.glob(f"*/{TRIAL_FILE}"), default=None):
            raise UserError(f"{model} is a whole study; name one trial, such as {trial.parent}")
        loaded = load_pretrained(model, weights)
        return loaded.model, loaded.preprocess
    if weights is not None:
        raise UserError(f"the trial {model} has its own weights; leave out --weights")
    trained = load_trained(folder)
    if trained.preprocess is None:
        raise UserError(
            f"the trial {model} does not say how to prepare an image, as it ran on detection or "
            "your own data; call trimnorm.inspect on its model with your own batches"
        )
    return trained.model, trained.preprocess
