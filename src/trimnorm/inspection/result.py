"""`Inspection`, which `inspect` and a watcher return."""

import json
from os import PathLike
from typing import Annotated, Self

from trimnorm.common.spreadsheet import csv_text
from trimnorm.errors import UserError
from trimnorm.inspection.record import CHANNEL_LISTS, FORMAT_VERSION, Record, Suspect
from trimnorm.inspection.reporting.summary import summarise
from trimnorm.report.result import Json, Result, read_record

MOST_SAVED_NUMBERS = 500_000  # in a file's lists by channel: ResNet-50's fit, GPT-2 has 2 million


class Inspection(Result[Record]):
    """The suspect inputs, each layer's outliers, and how each number format fits.

    `print` it for what calls for action, in at most 30 lines. A notebook shows the whole page.
    `save` writes the page (.html), the figures (.json) or the suspects (.csv), and `to_dict` gives
    the figures, whose keys `trimnorm.inspection.record` declares.

    So that it stays at a few MB, a JSON file holds at most 500,000 numbers in its lists by channel.
    Past that it rounds them to five digits, leaves out the lists that do not fit (outputs' and
    gradients' before inputs', the widest first), and says so under "omitted". The summary and the
    page need none of them, and `to_dict` has them all. A loaded file is saved again as it was.

    Examples:
        >>> found = trimnorm.inspect(model, batches)
        >>> found.save("suspects.csv")
        >>> found.to_dict()["suspects"][0]
        {'index': 41, 'id': None, 'reason': 'too large', 'size': 6120.5, 'channel': 2, 'value': -9999.0}
    """  # noqa: E501

    noun = "inspection"
    suffixes = (*Result.suffixes, ".csv")
    _loaded = False

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a JSON file that `save` wrote, in this release or an earlier one.

        Args:
            path: The file.

        Returns:
            The inspection, to print, show or save again.

        Examples:
            >>> Inspection.load("found.json").save("found.html")
        """
        from pydantic import Discriminator

        from trimnorm.migrations.inspections import upgrade_inspection

        schema = Annotated[Record, Discriminator("mode")]
        found = cls(read_record(path, schema, FORMAT_VERSION, upgrade_inspection))  # type: ignore[arg-type]
        found._loaded = True
        return found

    def _summary(self) -> str:
        return summarise(self._record)

    def _page(self) -> str:
        from trimnorm.inspection.reporting.page import render_inspection  # loads matplotlib

        return render_inspection(self._record)

    def _file_text(self, suffix: str) -> str:
        if suffix == ".csv":
            if self._record["suspects"] is None:
                raise UserError("this file's inputs were not checked; inspect the model again")
            return csv_text(list(Suspect.__annotations__), self._record["suspects"])
        if suffix != ".json" or self._loaded:
            return super()._file_text(suffix)

        record, room = self.to_dict(), MOST_SAVED_NUMBERS // len(CHANNEL_LISTS)
        tensors: list[tuple[str, Json]] = [("input", x) for x in record["layers"] if "mean" in x]
        tensors += [pair for layer in record["layers"] for pair in layer["tensors"].items()]
        if sum(tensor["channels"] for _, tensor in tensors) > room:
            left_out = 0
            for _, tensor in sorted(tensors, key=lambda x: (x[0] != "input", x[1]["channels"])):
                room -= tensor["channels"]
                left_out += room < 0
                for key in CHANNEL_LISTS:
                    values = tensor.pop(key)
                    if room >= 0:
                        tensor[key] = [value and float(f"{value:.5g}") for value in values]
            omitted = (
                f"The lists by channel are rounded to five digits, and left out for {left_out} of "
                f"{len(tensors)} tensors. json.dump(found.to_dict(), file) writes them whole."
            )
            record = {"omitted": omitted, **record}
        return json.dumps(record, allow_nan=False, separators=(",", ":"))
