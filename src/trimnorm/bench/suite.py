"""The benchmark's parts, and running a choice of them."""

import dataclasses
import importlib
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from trimnorm.bench import allocator, tables
from trimnorm.bench.records import Setup, Table
from trimnorm.common.devices import choose_device
from trimnorm.errors import UserError

FORMAT_VERSION = 1
# A part's module loads when it runs, so the others work without the studies' dependencies.
PARTS = {
    "layers": "layers.plain",
    "fused": "layers.fused",
    "group": "layers.group",
    "compiled": "layers.compiled",
    "inputs": "layers.other_inputs",
    "growth": "layers.growth",
    "models": "models.steps",
    "evaluation": "models.evaluation",
    "guard": "models.guarded_step",
    "compiled-models": "models.compiled_steps",
    "startup": "startup.first_call",
    "runner": "runner.overhead",
    "inspector": "inspector.overhead",
}


def run(
    parts: Sequence[str],
    device: str | None,
    rounds: int,
    batch: int | None,
    out: Path | None,
    page_faults: bool = False,
) -> None:
    """Print each table as it is done; `out` holds all that are done so far."""
    for part in parts:
        if part != "all" and part not in PARTS:
            raise UserError(f"there is no part {part!r}; choose from all, {', '.join(PARTS)}")
    chosen = list(PARTS) if "all" in parts else list(parts or ["layers"])
    timed_on = choose_device(device or "auto")
    if timed_on.index is not None:
        torch.cuda.set_device(timed_on)
    setup = Setup(timed_on, rounds, batch or (256 if timed_on.type == "cuda" else 32))
    if out is not None and (out.is_dir() or not os.access(out.parent, os.W_OK)):
        raise UserError(f"cannot write {out}; name a file in a folder that exists and is writable")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each measure of memory logs two lines
    torch.manual_seed(0)

    console = Console(highlight=False, markup=False)
    machine = _machine(setup)
    if timed_on.type == "cpu":
        machine["page_faults"] = page_faults or not allocator.keep_freed_memory()
    results: dict[str, Any] = {"format_version": FORMAT_VERSION, "machine": machine, "tables": []}
    tables.introduce(console, machine)
    for part in chosen:
        module, function = PARTS[part].split(".")
        measure = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        with console.status(f"Timing {part} ..."):
            for table in measure(setup):
                tables.show(console, table)
                results["tables"].append(_plain(part, table))
                if out is not None:
                    out.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    if not parts:
        console.print(f"More with --part NAME: all, {', '.join(list(PARTS)[1:])}.")


def _machine(setup: Setup) -> dict[str, Any]:
    on_gpu = setup.device.type == "cuda"
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    compiler = "triton" if on_gpu else "numba"
    return {
        "device": torch.cuda.get_device_name() if on_gpu else cpu,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        compiler: importlib.import_module(compiler).__version__,
        "rounds": setup.rounds,
    }


def _plain(part: str, table: Table) -> dict[str, Any]:
    """For JSON. A spread is [median, first quartile, third quartile]."""
    record = {"part": part, **dataclasses.asdict(table), "geometric_means": table.geometric_means()}
    return json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.4g}"))
