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
    data: Annotated[
        str | None,
        Option(
            help="A folder of images, whose subfolders count as classes; a .npy array; or "
            "module:function.  [default: a trial's own]"
        ),
    ] = None,
    simulate: Annotated[
        str | None,
        Option(
            "--simulate",
            "--like",
            metavar="FORMAT",
            help="Also run the model in this format, such as int8, or as a runtime does: "
            "torchao-int8, torchao-int4, nvfp4, mxfp4 or onnxruntime-int8. Rank the layers.",
        ),
    ] = None,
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
        Option(
            help="A pattern for layers' names or types; may be repeated.  "
            "[default: all norms, and linear layers if none is a batch norm]"
        ),
    ] = None,
    weights: Annotated[
        str | None,
        Option(help='A file, a name, or "none" for random ones.  [default: downloads its own]'),
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="z is measured within each batch.")] = 32,
    limit: Annotated[int | None, Option(min=1, help="Use only this many of the inputs.")] = None,
    train: Annotated[bool, Option("--train", help="Run the model in train mode.")] = False,
    device: Annotated[str, Option(help="auto, cpu or cuda.")] = "auto",
) -> None:
    """Find bad samples, outliers, and the number formats that fit."""
    from trimnorm.datasets.examples import Feed
    from trimnorm.formats.catalog import USUAL_FORMATS
    from trimnorm.inspection import Inspection, run
    from trimnorm.simulation.command import recipe_named, report_simulation
    from trimnorm.study.training.trained import load_subject

    destinations = [Inspection.check_destination(x) for x in out or [Path("inspection.html")]]
    recipe = recipe_named(simulate) if simulate else None
    narrow = recipe.weights.format if recipe and recipe.weights else None
    subject = load_subject(model, weights, data, Feed(batch_size, limit), device)
    formats = [*USUAL_FORMATS, narrow.name] if narrow and narrow.is_integer else USUAL_FORMATS
    found = run.inspect(
        subject.model,
        subject.batches(subject.examples, "Inspecting"),
        threshold,
        layers=layers or None,
        forward=subject.forward,
        train=train,
        formats=formats,
    )
    found._record["model"] = subject.title
    print(found, end="\n\n", flush=True)
    for path in destinations:
        found.save(path)
    print(f"Wrote {', '.join(map(str, destinations))}")
    if recipe:
        report_simulation(subject, recipe, found, destinations)
