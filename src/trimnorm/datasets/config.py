"""The keys of a study's [data] table."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from annotated_types import Interval

Corruption = Literal[
    "scaled", "unscaled", "sentinel", "nan", "sentinel_target", "nan_target", "wrong_label"
]


@dataclass(frozen=True)
class DataConfig:
    """The `[data]` table: what to train on. A key that does not apply to the data is an error.

    Attributes:
        name: `"fashion-mnist-small"` (6,000 images that come with trimnorm); torchvision's
            `"mnist"`, `"fashion-mnist"`, `"cifar10"` or `"cifar100"`; or `"module:function"`,
            which returns a training and a validation Dataset.
        path: a folder of images, IDX files or COCO data, relative to the study file; its contents
            tell the format. With a torchvision name, that set's root (by default
            `~/.cache/torch/datasets`). With a function, it is passed as the argument `path`.
        download: fetch a torchvision set that is missing.
        image_size: the side of an input in pixels. By default small images keep their size, and
            those over 64 pixels get 224. For COCO it is the shorter side, by default the model's.
        train_limit: train on only this many samples, the same for every seed. The classes of IDX,
            torchvision and folder data get equal shares.
        val_limit: the same for validation.
        augment: `false` trains on the images as they are validated: no shift, crop or flip.
        validate_on_train: validate on the training samples, to check that a model can fit them.
        corrupt_fraction: the share of training samples that get a fault. The seed picks them (at
            least one), and they are the same in every epoch. Validation data stays sound.
        corrupt_kind: the fault. In the input, as the model receives it: `"scaled"` multiplies it
            by `corrupt_scale`; `"unscaled"` gives an image its pixels from 0 to 255, and your own
            input what your Dataset's method `unscale(input)` returns, or else 255 times its value;
            `"sentinel"` sets one value to −9999, and `"nan"` to NaN. In the target:
            `"sentinel_target"` and `"nan_target"` do the same to one value of a float target, and
            `"wrong_label"` gives the sample another class, picked at random.
        corrupt_scale: the factor for `"scaled"`.
        orientation: for COCO images whose orientation tag turns or mirrors them without changing
            their size: whether they were annotated `"upright"`, as a viewer shows them, or as
            their pixels are `"stored"`. It is asked for only if there is such an image.
        workers: the processes that read streamed data; by default it follows the number of cores,
            up to 8. It never changes a result.
        args: keyword arguments for your function.

    Example:
        ```toml
        [data]
        name = "fashion-mnist-small"
        corrupt_fraction = [0, 0.02]
        corrupt_kind = ["sentinel", "wrong_label"]  # both kinds share the clean trials
        ```
    """

    name: str | None = None
    path: str | None = None
    download: bool = False
    image_size: Annotated[int, Interval(ge=8, le=4096)] | None = None
    train_limit: Annotated[int, Interval(ge=2)] | None = None
    val_limit: Annotated[int, Interval(ge=1)] | None = None
    augment: bool = True
    validate_on_train: bool = False
    corrupt_fraction: Annotated[float, Interval(ge=0, le=1)] = 0.0
    corrupt_kind: Corruption = "scaled"
    corrupt_scale: float = 100.0
    orientation: Literal["stored", "upright"] | None = None
    workers: Annotated[int, Interval(ge=0, le=256)] | None = None
    args: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def corrupts_targets(self) -> bool:
        """Whether `corrupt_kind` is a fault in the targets, and not in the inputs."""
        return self.corrupt_kind in ("sentinel_target", "nan_target", "wrong_label")

    def uncorrupted(self) -> "DataConfig":
        """Return the keys that decide what is loaded. Faults are planted later, batch by batch."""
        return replace(self, corrupt_fraction=0.0, corrupt_kind="scaled", corrupt_scale=1.0)
