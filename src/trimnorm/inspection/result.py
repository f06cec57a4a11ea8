"""`Inspection`, which `inspect` and a watcher return."""

import json
from os import PathLike
from typing import Annotated, Self

from trimnorm.common.spreadsheet import csv_text
from trimnorm.errors import UserError
from trimnorm.inspection.record import CHANNEL_LISTS, FORMAT_VERSION, Record, Suspect, tensors_of
from trimnorm.inspection.reporting.summary import summarise
from trimnorm.report.result import Result, read_record

MOST_SAVED_NUMBERS = 300_000  # in a JSON file's lists by channel; GPT-2 has two million


class Inspection(Result[Record]):
    """The suspect inputs, each layer's outliers, and how each number format fits.

    `print` it for what calls for action, in at most 30 lines. A notebook shows the whole page.
    `save` writes the page (.html), the figures (.json) or the suspects (.csv), and `to_dict` gives
    the figures, whose keys `trimnorm.inspection.record` declares.

    A JSON file holds at most 300,000 numbers in its lists by channel. Past that it rounds them to
    five digits and leaves out the lists that do not fit: outputs' and gradients' before inputs',
    and the widest first. The summary and the page need none of them, and `to_dict` has them all.

    Example:
        >>> found = trimnorm.inspect(model, batches)
        >>> found.save("suspects.csv")
        >>> found.to_dict()["suspects"][0]
        {'index': 41, 'id': None, 'reason': 'too large', 'size': 6120.5, 'channel': 2, 'value': -9999.0}
    """  # noqa: E501

    noun = "inspection"
    suffixes = (*Result.suffixes, ".csv")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a JSON file that `save` wrote, in this release or an earlier one.

        Args:
            path: The file.

        Returns:
            The inspection, to print, show or save again.

        Example:
            >>> Inspection.load("found.json").save("found.html")
        """
        from pydantic import Discriminator

        from trimnorm.migrations.inspections import upgrade_inspection

        schema = Annotated[Record, Discriminator("mode")]
        return cls(read_record(path, schema, FORMAT_VERSION, upgrade_inspection))  # type: ignore[arg-type]

    def _summary(self) -> str:
        return summarise(self._record)

    def _page(self) -> str:
        from trimnorm.inspection.reporting.page import render_inspection  # loads matplotlib

        return render_inspection(self._record)

    def _file_text(self, suffix: str) -> str:
        if suffix == ".json":
            return json.dumps(_abridged(self._record), allow_nan=False, separators=(",", ":"))
        if suffix != ".csv":
            return self._page()
        if self._record["suspects"] is None:
            raise UserError("this file's inputs were not checked; inspect the model again")
        return csv_text(list(Suspect.__annotations__), self._record["suspects"])


def _abridged(record: Record) -> Record:
    """Return the record, or a copy whose lists by channel fit `MOST_SAVED_NUMBERS`."""
    layers = [layer.copy() for layer in record["layers"]]
    for layer in layers:
        layer["tensors"] = {role: tensor.copy() for role, tensor in layer["tensors"].items()}
    tensors = [
        (role, tensor)
        for layer in layers
        for role, tensor in tensors_of(layer).items()
        if "mean" in tensor  # it may come from a file
    ]
    room = MOST_SAVED_NUMBERS // len(CHANNEL_LISTS)
    if sum(tensor["channels"] for _, tensor in tensors) <= room:
        return record

    for _, tensor in sorted(tensors, key=lambda each: (each[0] != "input", each[1]["channels"])):
        room -= tensor["channels"]
        for key in CHANNEL_LISTS:
            values = tensor.pop(key)  # type: ignore[misc]
            if room >= 0:
                tensor[key] = [value and float(f"{value:.5g}") for value in values]
    abridged = record.copy()
    abridged["layers"] = layers
    return abridged
