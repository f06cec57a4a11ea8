"""What `sensitivity` returns."""

from os import PathLike
from typing import Any

from trimnorm.errors import UserError
from trimnorm.report.result import Result, read_record
from trimnorm.simulation.record import FORMAT_VERSION, Record
from trimnorm.simulation.text import summarise


class Sensitivity(Result[Record]):
    """Which layers a narrow format harms, why, and what to do about it.

    `print` it for a summary, or `save` it as a page (.html) or as figures (.json). `to_dict()` has
    `layers` (worst first, each with `name`, `harm` and `cause`), `recovery`, `skip`, `unrounded`,
    and `smoothed`: the harm with all layers rounded after `smooth`, if that was tried.

    Examples:
        >>> found = trimnorm.sensitivity(model, batches)
        >>> found.save("sensitivity.html")
    """

    noun = "sensitivity"

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Sensitivity":
        """Open a result that this release or an earlier one saved.

        Args:
            path: A .json file, as `save` wrote it.

        Returns:
            The result.

        Examples:
            >>> Sensitivity.load("sensitivity.json").skip
            ['lm_head']
        """
        from trimnorm.migrations.sensitivities import upgrade

        return cls(read_record(path, Record, FORMAT_VERSION, upgrade))

    @property
    def skip(self) -> list[str]:
        """The names of the layers to keep in full precision, for `simulate` or torchao's filter."""
        return list(self._record["skip"])

    def onnxruntime_options(self, path: str | PathLike[str]) -> dict[str, Any]:
        """Give the arguments under which ONNX Runtime's `quantize_static` does what was simulated.

        They hold the calibrated scales, and exclude the nodes of `skip` and every product that was
        not simulated. This needs static int8: `like="onnxruntime-int8"`, or the defaults.

        Args:
            path: The same model, with the same weights, as `torch.onnx.export` wrote it.

        Returns:
            Keyword arguments for `onnxruntime.quantization.quantize_static`.

        Raises:
            UserError: If a layer has no node in the file, or the formats are not static int8.

        Examples:
            >>> options = found.onnxruntime_options("model.onnx")
            >>> quantize_static("model.onnx", "int8.onnx", reader, **options)
        """
        try:
            from trimnorm.simulation.onnx_options import onnxruntime_options
        except ModuleNotFoundError as error:
            raise UserError(f"{error}; install it with: pip install 'trimnorm[onnx]'") from error
        return onnxruntime_options(self._record, path)

    def _summary(self) -> str:
        return summarise(self._record)

    def _page(self) -> str:
        from trimnorm.simulation.page import render_sensitivity  # loads matplotlib

        return render_sensitivity(self._record)
