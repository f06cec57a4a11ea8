"""The benchmark's parts, and running a choice of them."""

import dataclasses
import importlib
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console

from trimnorm.bench import allocator, tables
from trimnorm.bench.records import Setup
from trimnorm.common.devices import choose_device
from trimnorm.common.files import write_file
from trimnorm.errors import UserError

FORMAT_VERSION = 1


class Part(NamedTuple):
    """A function of a `Setup` that yields tables, and its default batch sizes."""

    # Its module loads when it runs, so the others work without the studies' dependencies.
    function: str
    cpu_batch: int = 32
    gpu_batch: int = 256


PARTS = {
    "layers": Part("layers.plain"),
    "fused": Part("layers.fused"),
    "unfiltered": Part("layers.unfiltered"),
    "group": Part("layers.group", 8),
    "models": Part("models.steps", 16),
    "evaluation": Part("models.evaluation", 16),
    "plain-torch": Part("layers.plain_torch", 8),
    "guard": Part("models.guarded_step"),
    "startup": Part("startup.first_call"),
    "inspector": Part("inspector.overhead", 16),
    "inputs": Part("layers.other_inputs"),
    "compress": Part("compression.steps", 16, 64),
    "compress-memory": Part("compression.other_models", 16, 64),
    "growth": Part("layers.growth"),
    "compiled": Part("layers.compiled"),
    "compiled-models": Part("models.compiled_steps"),
    "runner": Part("runner.overhead"),
}
# "speed" is what the manual's page of that name shows.
SETS = {"all": list(PARTS), "speed": list(PARTS)[: list(PARTS).index("compress")]}


def run(
    parts: Sequence[str],
    device: str | None,
    rounds: int,
    batch: int | None,
    out: Path | None,
    page_faults: bool = False,
) -> None:
    """Run parts of the benchmark, and print each table when it is done.

    Args:
        parts: Names from `PARTS` or `SETS`; "layers" if there are none.
        device: By default a GPU, if there is one.
        rounds: How often each contender is timed.
        batch: The batch size, in place of each part's own.
        out: A JSON file, which after each table holds all that are done.
        page_faults: Whether to leave the allocator as it is.
    """
    for part in parts:
        if part not in PARTS and part not in SETS:
            raise UserError(f"there is no part {part!r}; choose from {', '.join([*SETS, *PARTS])}")
    chosen = dict.fromkeys(name for part in parts or ["layers"] for name in SETS.get(part, [part]))
    timed_on = choose_device(device or "auto")
    if timed_on.index is not None:
        torch.cuda.set_device(timed_on)
    if out is not None and (out.is_dir() or not os.access(out.parent, os.W_OK)):
        raise UserError(f"cannot write {out}; name a file in a folder that exists and is writable")
    torch.manual_seed(0)

    on_gpu = timed_on.type == "cuda"
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    compiler = "triton" if on_gpu else "numba"
    machine: dict[str, object] = {
        "device": torch.cuda.get_device_name() if on_gpu else cpu,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        compiler: importlib.import_module(compiler).__version__,
        "rounds": rounds,
    }
    if timed_on.type == "cpu":
        machine["page_faults"] = page_faults or not allocator.keep_freed_memory()
    console = Console(highlight=False, markup=False)
    tables.introduce(console, machine)

    done = []
    for name in chosen:
        function, cpu_batch, gpu_batch = PARTS[name]
        module, function = function.split(".")
        measure = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        setup = Setup(timed_on, rounds, batch or (gpu_batch if on_gpu else cpu_batch))
        with console.status(f"Timing {name} ...", refresh_per_second=0.2):  # it takes a core's time
            for table in measure(setup):
                tables.show(console, table)
                means = table.geometric_means()
                done.append({"part": name, **dataclasses.asdict(table), "geometric_means": means})
                if out is not None:
                    write_file(out, _as_json(machine, done))
    if not parts:
        console.print(f"More with --part NAME: {', '.join([*SETS, *list(PARTS)[1:]])}.")


def _as_json(machine: dict[str, object], done: list[dict[str, object]]) -> str:
    """Floats get four digits, NaN becomes null, and a spread is [median, Q1, Q3]."""
    exact = json.dumps({"format_version": FORMAT_VERSION, "machine": machine, "tables": done})
    rounded = json.loads(
        exact, parse_float=lambda text: float(f"{float(text):.4g}"), parse_constant=lambda _: None
    )
    return json.dumps(rounded, indent=1) + "\n"
