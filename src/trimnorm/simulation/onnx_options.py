"""Make ONNX Runtime's `quantize_static` do what a sensitivity simulated.

Layers are matched with nodes by the values of their weights. Names would not do: exporters rename
them, and a file with other weights, as from before `smooth`, would get scales that ruin it.
"""

from collections import Counter, defaultdict
from os import PathLike
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnxruntime.quantization import QuantFormat, QuantType
from torch import Tensor

from trimnorm.common.words import listed
from trimnorm.errors import UserError
from trimnorm.formats import FORMATS
from trimnorm.simulation.products import swap_channels
from trimnorm.simulation.record import Record, WeightSample
from trimnorm.simulation.scales import best_shares

_PRODUCTS = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
_HEADROOM = 4  # of the 16-bit range through which a shared input passes


def onnxruntime_options(record: Record, path: str | PathLike[str]) -> dict[str, Any]:
    """See `Sensitivity.onnxruntime_options`."""
    if not record["products"]:
        raise UserError(
            "ONNX Runtime's quantize_static needs the scales of static int8, which this result "
            'lacks; run trimnorm.sensitivity with like="onnxruntime-int8", or with its defaults'
        )
    try:
        graph = onnx.load(path).graph
    except (OSError, DecodeError, onnx.checker.ValidationError) as error:
        raise UserError(
            f"cannot read {path} as an ONNX model: {error}; write it with torch.onnx.export"
        ) from error
    constants = {tensor.name: tensor for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type in _PRODUCTS]
    if len({node.name for node in nodes} - {""}) < len(nodes):
        raise UserError(
            f"ONNX Runtime excludes nodes by name, but those of {path} are not all named apart; "
            "write it with torch.onnx.export"
        )

    def values_of(name: str) -> Tensor:
        return torch.tensor(onnx.numpy_helper.to_array(constants[name]).astype(np.float32))

    # Nodes come in the order of the calls, which tells apart layers with the same weights.
    products, ranked = record["products"], {layer["name"] for layer in record["layers"]}
    rounded, uses = ranked - set(record["skip"]), Counter[int]()
    ranges: dict[str, list[float]] = defaultdict(list)  # of each input to quantise
    peaks: dict[str, float] = defaultdict(float)
    chosen: list[tuple[onnx.NodeProto, int]] = []  # with the axis of its output channels
    for node in nodes:
        if node.input[1] not in constants or len(constants[node.input[1]].dims) < 2:
            continue
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        axis, weight = (
            int(node.op_type != "Conv" and not attributes.get("transB")),
            values_of(node.input[1]),
        )
        if node.op_type == "ConvTranspose":
            rows = swap_channels(weight, attributes.get("group", 1)).flatten(1)
        else:
            rows = weight.movedim(axis, 0).flatten(1)
        matches = [i for i, product in enumerate(products) if _holds(rows, product["sample"])]
        if matches:
            index = min(matches, key=uses.__getitem__)
            uses[index] += 1
            if products[index]["layer"] in rounded:
                chosen.append((node, axis))
                ranges[node.input[0]] += products[index]["range"] or [-1.0, 1.0]
                peaks[node.input[0]] = max(peaks[node.input[0]], products[index]["peak"] or 1.0)
    found = {products[index]["layer"] for index in uses}
    called = dict.fromkeys(product["layer"] for product in products)
    if missing := [name or "the model" for name in called if name in ranked - found]:
        raise UserError(
            f"{path} has no node with the weights of {listed(missing, 8)}. Export the model as it "
            "was for trimnorm.sensitivity, after any smooth or training. If the export leaves a "
            "layer out, or ties its weight to an embedding, give sensitivity that layer as skip="
        )

    readers = defaultdict(set)  # of each tensor: the nodes that read its values
    for node in graph.node:
        for name in node.input if node.op_type != "Shape" else ():
            readers[name].add(node.name)
    for output in graph.output:
        readers[output.name].add("")
    names = {node.name for node, _ in chosen}

    # Unsigned codes on both sides, since on AVX2 the sums of signed ones saturate.
    overrides: dict[str, list[dict[str, object]]] = {}
    steps = {}
    for name, ends in ranges.items():
        low, high = min(ends), max(ends)
        steps[name] = (high - low) / (254 if record["scale"] else 255)
        zero = 128 if record["scale"] else round(-low / steps[name])
        overrides[name] = [_parameters(QuantType.QUInt8, steps[name], zero)]
        if not readers[name] <= names:
            # The quantiser would round it for its other readers too, such as a residual sum. They
            # get 16 bits instead, which is the most that it can be asked for.
            shared = _parameters(QuantType.QUInt16, _HEADROOM * peaks[name] / 2**15, 2**15)
            overrides[name] = [
                shared | {"convert": overrides[name][0] | {"recv_nodes": readers[name] & names}}
            ]
    for node, axis in chosen:
        if not readers[node.input[1]] <= names:
            raise UserError(
                f"in {path}, the weight {node.input[1]} serves both a layer to round and a node to "
                "leave alone, which ONNX Runtime cannot do; skip all the layers that share it"
            )
        rows = values_of(node.input[1]).movedim(axis, 0).flatten(1)
        clips = rows.abs().amax(1)
        if record["scale"] == "best":
            clips *= best_shares(rows, FORMATS["int8"])
        # The bias is stored in 32 bits, in steps of the two scales' product.
        has_bias = len(node.input) > 2 and node.input[2] in constants
        biases = values_of(node.input[2]).abs().flatten() if has_bias else torch.zeros(1)
        least = (
            (biases if len(biases) == len(clips) else biases.max()) / steps[node.input[0]] / 2**30
        )
        overrides[node.input[1]] = [
            _parameters(QuantType.QUInt8, scale, 128) | {"axis": axis}
            for scale in (clips / 127).maximum(least).clamp(min=1e-20).tolist()
        ]
    return {
        "quant_format": QuantFormat.QDQ,
        "op_types_to_quantize": list(_PRODUCTS),
        "nodes_to_exclude": [node.name for node in nodes if node.name not in names],
        "per_channel": True,
        "activation_type": QuantType.QUInt8,
        "weight_type": QuantType.QUInt8,
        "extra_options": {
            "OpTypesToExcludeOutputQuantization": list(_PRODUCTS),
            "TensorQuantOverrides": overrides,
        },
    }


def _parameters(kind: QuantType, scale: float, zero: int) -> dict[str, object]:
    dtype = np.uint8 if kind == QuantType.QUInt8 else np.uint16
    return {
        "quant_type": kind,
        "scale": np.array(scale, np.float32),
        "zero_point": np.array(zero, dtype),
    }


def _holds(rows: Tensor, sample: WeightSample) -> bool:
    """Whether the sampled row is among these, but for a factor such as a folded batch norm's."""
    if rows.shape[1] != sample["length"] or len(rows) <= sample["row"]:
        return False
    found = rows[sample["row"], sample["columns"]].double()
    expected = torch.tensor(sample["values"], dtype=torch.float64)
    if not found.any():  # a norm's gain of zero leaves nothing to tell by, but the order
        return not rows[sample["row"]].any()
    factor = found[0] / expected[0] if expected[0] else 0
    return bool((found - factor * expected).norm() <= 1e-3 * found.norm())
