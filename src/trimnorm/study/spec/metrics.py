"""A study's [metrics.NAME] tables, and `judge_by`."""

from collections.abc import Collection

from trimnorm.common.names import nearest
from trimnorm.errors import UserError
from trimnorm.study.schema import RESULT_COLUMNS, Header, OwnMetric
from trimnorm.study.spec.validation import check_key, check_value, keys_of
from trimnorm.study.store.journal import NOT_METRICS
from trimnorm.study.store.records import Json
from trimnorm.tasks import BUILT_IN_METRICS

_LONGEST_NAME = 64


def read_metrics(header: Header, settings: Collection[str]) -> dict[str, OwnMetric]:
    """`settings` are the names of those that stand beside the metrics in a table of results."""
    metrics = {name: _read_metric(name, table, settings) for name, table in header.metrics.items()}
    known = [*metrics, *BUILT_IN_METRICS]
    if header.judge_by is not None and header.judge_by not in known:
        raise UserError(
            f"judge_by is {header.judge_by!r}, which is neither built in nor one of "
            f"[metrics.NAME]{nearest(header.judge_by, known)}"
        )
    return metrics


def _read_metric(name: str, table: Json, settings: Collection[str]) -> OwnMetric:
    where = f"metrics.{name}"
    if not isinstance(table, dict):
        if name == "judge_by":
            check_key(name, [], where)
        raise UserError(f"{where} must be a table with function and higher_is_better")
    if not (name.strip() and name.isprintable() and len(name) <= _LONGEST_NAME):
        raise UserError(
            f"a metric's name must be 1 to {_LONGEST_NAME} printable characters, got {name!r:.80}"
        )
    if name in (*BUILT_IN_METRICS, *NOT_METRICS, *RESULT_COLUMNS) or name in settings:
        raise UserError(
            f"{where}: the results already have a column named {name}; "
            f"choose another name, such as [metrics.my_{name}]"
        )
    for key in table:
        check_key(key, list(keys_of(OwnMetric)), f"{where}.{key}")
    for key, example in ("function", '"module:function"'), ("higher_is_better", "true or false"):
        if key not in table:
            raise UserError(f"{where} has no {key}; set it to {example}")
    return OwnMetric(**{k: check_value(OwnMetric, k, v, f"{where}.{k}") for k, v in table.items()})
