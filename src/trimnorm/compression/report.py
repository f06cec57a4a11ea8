"""What a `compress` block tells its user."""

from dataclasses import dataclass, field

from trimnorm.common.tables import Cell, Table, numeric, table_lines

_MOST_LISTED = 5


@dataclass
class Entry:
    """One allocation that is kept for backward. Sizes are in bytes."""

    layer: str  # the module that first saved it
    shape: tuple[int, ...]
    before: int  # without compression
    exact: int = 0  # `before`, or 0 once nothing needs the allocation
    packed: int = 0
    reason: str = "still in use after forward"  # why it is exact, if it is


@dataclass(repr=False)
class MemoryReport:
    """The memory that a forward pass in a `trimnorm.compress` block kept for backward.

    It describes the largest pass so far, and can be read inside the block or after it. Printing it
    also lists the largest tensors that stayed exact. Parameters are not counted, nor is what
    checkpointing or a custom autograd function saves, which stays exact.

    Attributes:
        bits: The block's width of codes.
        before: The bytes that the pass would have kept outside the block.
        after: The bytes that it kept.

    Examples:
        >>> model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))
        >>> with trimnorm.compress(model) as saved:
        ...     model(torch.randn(8, 3, 32, 32)).sum().backward()
        >>> saved.after < saved.before / 2
        True
    """

    bits: int
    entries: list[Entry] = field(default_factory=list)
    before: int = 0
    met_other_hooks: bool = False

    @property
    def after(self) -> int:
        return sum(entry.exact + entry.packed for entry in self.entries)

    def __repr__(self) -> str:
        if self.before:
            lines = [
                f"Kept for backward: {_size(self.before)} before, {_size(self.after)} after "
                f"packing in {self.bits} bits ({self.after / self.before:.0%})."
            ]
        else:
            lines = [
                "Nothing was packed: no forward pass in this block kept a tensor for backward."
            ]
        if self.met_other_hooks:
            lines.append(
                "What ran under checkpointing or other saved-tensor hooks was left to them, "
                "and is not counted."
            )
        exact = sorted((each for each in self.entries if each.exact), key=lambda each: -each.exact)
        if listed := [each for each in exact[:_MOST_LISTED] if each.exact >= self.before / 1000]:
            lines.append(f"{_size(sum(each.exact for each in exact))} stayed exact. The largest:")
            headings = [Cell("layer"), Cell("shape"), numeric("size"), Cell("why")]
            rows = [
                (each.layer or "(the model)", str(each.shape), _size(each.exact), each.reason)
                for each in listed
            ]
            table = Table("", headings, [[Cell(text) for text in row] for row in rows])
            lines += [f"  {line}" for line in table_lines(table)]
        return "\n".join(lines)


def _size(nbytes: int) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if nbytes >= scale:
            return f"{nbytes / scale:.{2 if nbytes < 10 * scale else 1}f} {unit}"
    return f"{nbytes} bytes"
