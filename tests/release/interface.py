"""The public interface as plain data, and how a later one may differ from it."""

import inspect
import json
import pkgutil

import typer
from torch import nn

import trimnorm
from trimnorm.cli import app
from trimnorm.formats.analysis import best_std, fit_gaussian
from trimnorm.inspection import Spike


def parameters(dotted_name):
    """In order. A parameter without a `default` is required."""
    described = []
    for parameter in inspect.signature(pkgutil.resolve_name(dotted_name)).parameters.values():
        entry = {
            "name": parameter.name,
            "positional": parameter.kind is parameter.POSITIONAL_OR_KEYWORD,
        }
        if parameter.kind is parameter.POSITIONAL_ONLY:
            entry["name"] += "/"
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            entry |= {"name": parameter.kind.description, "default": None}
        elif parameter.default is not parameter.empty:
            entry["default"] = _as_stored(parameter.default)
        described.append(entry)
    return described


def commands():
    """Each command's arguments and flags, in the form of `parameters`."""
    return {
        name: [_flag(parameter, flag) for parameter in command.params for flag in parameter.opts]
        for name, command in typer.main.get_command(app).commands.items()
    }


def _flag(parameter, flag):
    entry = {
        "name": flag,
        "positional": not flag.startswith("-"),
        "takes_value": not getattr(parameter, "is_flag", False),
        "repeats": parameter.multiple,
        "choices": list(getattr(parameter.type, "choices", ())),
    }
    return entry if parameter.required else entry | {"default": _as_stored(parameter.default)}


def attributes():
    """The public attributes of what the library hands out, less those of torch's own layers."""
    batch, group = trimnorm.FilteredBatchNorm2d(2), trimnorm.FilteredGroupNorm(1, 2)
    return {
        "batch norm": _public(batch, nn.BatchNorm2d(2)),
        "group norm": _public(group, nn.GroupNorm(1, 2)),
        "status record": _public(trimnorm.status(batch)[0]),
        "format": _public(trimnorm.formats.get_format("float16")),
        "fit_gaussian": _public(fit_gaussian("float4_e2m1fn")),
        "best_std": _public(best_std("float4_e2m1fn")),
        "watcher": _public(trimnorm.watch(batch)),
        "spike": list(inspect.signature(Spike).parameters),
        "format names": list(trimnorm.formats.FORMATS),
    }


def _public(instance, stock=None):
    return [name for name in dir(instance) if name[0] != "_" and not hasattr(stock, name)]


def breaks(released, now):
    """The ways in which a call that suited the `released` parameters could now go wrong."""
    found = []
    by_name = {entry["name"]: entry for entry in now}
    for position, old in enumerate(released):
        name = old["name"]
        new = by_name.pop(name, None)
        if new is None:
            found.append(f"{name} is gone")
            continue
        if old["positional"] and not (new["positional"] and now.index(new) == position):
            found.append(f"{name} has moved")
        if not set(old.get("choices", ())) <= set(new.get("choices") or old.get("choices", ())):
            found.append(f"{name} has lost a choice")
        found += [
            f"{name} has changed its {key}"
            for key in ("default", "takes_value", "repeats")
            if key in old and (key not in new or new[key] != old[key])
        ]
    required = [name for name, entry in by_name.items() if "default" not in entry]
    return found + [f"{name} is new and has no default" for name in required]


def _as_stored(value):
    return json.loads(json.dumps(value, default=str))
