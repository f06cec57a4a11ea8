"""Study records made by hand, so that reports are tested without training."""

import json
import math
import random
import zlib
from dataclasses import replace

from pydantic import TypeAdapter

from trimnorm.datasets import DataConfig
from trimnorm.study.reporting.results import Summary
from trimnorm.study.store.records import StudyRecord, Trial, TrialRecord


def planned_part(stored):
    keys = {"swept", *Trial.__annotations__} & stored.keys()
    return TypeAdapter(Trial).validate_python({key: stored[key] for key in keys})


def trial(arm, seed, top1=80.0, *, varied=None, condition=None, status="finished", **changes):
    varied, condition = varied or {}, condition or {}
    label = " ".join([arm, *(f"{key}={value}" for key, value in varied.items())])
    norm = {"norm": "stock" if arm == "control" else "filtered", **varied}
    data = {key: value for key, value in condition.items() if hasattr(DataConfig, key)}
    train = {key: value for key, value in condition.items() if key not in data}
    noise = random.Random(f"{label}{seed}")
    floor = (100 - top1) / 40
    history = []
    for step in range(1, {"finished": 100, "diverged": 30, "running": 45}.get(status, 0) + 1):
        loss = floor + 2 * math.exp(-step / 15) + noise.uniform(0, 0.05)
        clock = {"step": 4 * step, "epoch": step / 25}
        history.append({"kind": "train", **clock, "loss": loss})
        if step % 25 == 0:
            accuracy = top1 * (1 - (100 - step) / 400)
            scores = {"top1": accuracy, "top5": 80 + accuracy / 5}
            scores |= {"train_loss": loss, "val_loss": loss + 0.1}
            shares = {"filtered": {"norm1": 0.01 * (seed + 1), "norm2": 0.0}}
            history.append(
                {"kind": "eval", **clock, **scores, **({} if arm == "control" else shares)}
            )
    record = {
        "folder": f"trial-{zlib.crc32(repr((label, condition, seed)).encode()):x}",
        "arm": arm,
        "label": label,
        "swept": varied,
        "condition": condition,
        "settings": norm | condition,
        "seed": seed,
        "config": {"data": data, "model": {"name": "small-cnn"}, "train": train, "norm": norm},
        "status": status,
        "metrics": scores if status == "finished" else {},
        "steps": 4 * sum(line["kind"] == "train" for line in history),
        "total_steps": 400,
        "history": history,
    }
    record |= changes
    planned = vars(planned_part(record))
    del record["swept"]
    return TrialRecord(**record | planned)


def arm(name, accuracies, **more):
    """One trial for each seed; a status may stand in place of an accuracy."""
    return [
        trial(name, seed, status=value, **more)
        if isinstance(value, str)
        else trial(name, seed, value, **more)
        for seed, value in enumerate(accuracies)
    ]


def brief(name, values, key="top1", **more):
    """Like `arm`, with one metric and without curves, which are slow to make and to draw."""
    planned = arm(name, ["pending"] * len(values), **more)
    return [
        replace(one, status=value)
        if isinstance(value, str)
        else replace(one, status="finished", metrics={key: value})
        for one, value in zip(planned, values, strict=True)
    ]


def detector(name, seed, ap):
    """A trial evaluated at steps 200 and 400, where its mask AP is ap / 2 and ap."""
    history = [line for line in trial(name, seed).history if line["kind"] == "train"]
    for step in (200, 400):
        mask = ap * step / 400
        scores = {"seg_ap": mask, "seg_ap50": mask + 20, "box_ap": mask + 3, "box_ap50": mask + 23}
        scores |= {"train_loss": 1.0, "val_loss": None}
        history.append({"kind": "eval", "step": step, "epoch": step / 100, **scores})
    return trial(name, seed, metrics=scores, history=history)


def summary(*arms, name="sample", description="", paper=None, **more):
    trials = [one for seeds in arms for one in seeds]
    return Summary(StudyRecord(name, description, paper, trials, **more))


def save(summary, folder):
    """Write a study's folder in format 1."""
    study = vars(summary.study)
    for record in study["trials"]:
        if record.status != "pending":
            path = folder / record.folder
            path.mkdir(parents=True)
            (path / "trial.json").write_text(json.dumps({"format_version": 1, **record.to_json()}))
            lines = (f"{json.dumps(line)}\n" for line in record.history)
            (path / "metrics.jsonl").write_text("".join(lines))
    plan = [planned_part(record.to_json()).to_json() for record in study["trials"]]
    folder.mkdir(exist_ok=True)
    (folder / "study.json").write_text(json.dumps(study | {"format_version": 1, "trials": plan}))
    return folder
