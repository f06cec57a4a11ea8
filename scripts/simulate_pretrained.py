"""Measure the figures of docs/evidence/narrow-formats.md, on pretrained models.

    python scripts/simulate_pretrained.py gpt2 smollm2 minilm depth
    python scripts/simulate_pretrained.py resnet18 --images IMAGENET_FOLDER

Images lie in folders named by WordNet id. The text is Python's own reference manual. It needs timm,
transformers, torchao and onnxruntime. Figures that a results file holds are not measured again.
"""

import argparse
import copy
import json
import tempfile
import time
import warnings
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import trimnorm
from trimnorm.simulation import conv1d_to_linear

RESULTS = Path(__file__).parents[1] / "results" / "simulation"
LIBRARIES = "torch", "torchao", "onnxruntime", "transformers", "timm"


def text_windows(name, length):
    from transformers import AutoTokenizer

    text = "\n".join(" ".join(topics[key].split()) for key in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    windows = tokens.unfold(0, length, length)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


def relative_error(found, expected):
    return ((found - expected).double().norm() / expected.double().norm()).item()


def in_torchao(model, like):
    """A copy that torchao has quantised."""
    from torchao import quantization
    from torchao.prototype.mx_formats import inference_workflow, nvfp4_tensor
    from torchao.quantization.quantize_.common import KernelPreference

    model, float4 = copy.deepcopy(model), torch.float4_e2m1fn_x2
    if like != "nvfp4":
        configs = {
            "torchao-int8": quantization.Int8DynamicActivationInt8WeightConfig(),
            "torchao-int4": quantization.IntxWeightOnlyConfig(
                torch.int4, quantization.PerGroup(32)
            ),
            "mxfp4": inference_workflow.MXDynamicActivationMXWeightConfig(
                32, float4, float4, KernelPreference.EMULATED
            ),
        }
        quantization.quantize_(model, configs[like], is_inner_layer if like == "mxfp4" else None)
        return model

    def rounded(x):  # torchao multiplies in NVFP4 only on a Blackwell GPU, but it rounds anywhere
        scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
        packed = nvfp4_tensor.NVFP4Tensor.to_nvfp4(x.flatten(0, -2), per_tensor_scale=scale)
        return packed.dequantize(x.dtype).view_as(x)

    for name, layer in model.named_modules():
        if is_inner_layer(layer, name):
            layer.weight.data = rounded(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, args: rounded(args[0].contiguous()))
    return model


def is_inner_layer(layer, name):
    return isinstance(layer, nn.Linear) and name != "lm_head"


def language_model(name):
    """Calibrate on 512 tokens, and score on 2,048 others."""
    from transformers import AutoModelForCausalLM

    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    original, windows = conv1d_to_linear(original), text_windows(name, 65)
    calibration, held_out = windows[:8, :-1].split(4), windows[16:48]

    def losses(model):
        logits = (model(part[:, :-1], use_cache=False).logits for part in held_out.split(16))
        pairs = zip(logits, held_out[:, 1:].split(16), strict=True)
        return torch.tensor(
            [F.cross_entropy(*x) for pair in pairs for x in zip(*pair, strict=True)]
        )

    unrounded = cache(partial(losses, original))
    smoothed = cache(lambda: trimnorm.smooth(copy.deepcopy(original), calibration))

    def loss(model, **options):
        batches = (
            [calibration[0][:1, :4]] if "like" in options else calibration
        )  # no scale to learn
        with trimnorm.simulate(model(), batches, **options):
            found = losses(model())
        error = (found - unrounded()).std() / len(found) ** 0.5
        return {"loss": found.mean().item(), "standard_error": error.item()}

    def agreement(like, skip):
        """Our distance from torchao's logits, over that of the unrounded model."""
        model = copy.deepcopy(original).bfloat16() if like == "mxfp4" else original
        x = held_out[:1, :16] if like == "mxfp4" else held_out[:1, :-1]  # bfloat16 is slow
        real = in_torchao(model, like)(x).logits
        with trimnorm.simulate(model, [x[:, :4]], like=like, skip=skip):
            ours = model(x).logits
        return {"share": relative_error(ours, real) / relative_error(model(x).logits, real)}

    def ranking():
        found = trimnorm.sensitivity(original, calibration[:1])
        record = found.to_dict()
        del record["products"]
        return {"with_skip": loss(lambda: original, skip=found.skip), "found": record}

    def smoothing_error():
        x = held_out[:1, :-1]
        return {"error": relative_error(smoothed()(x).logits, original(x).logits)}

    yield "unrounded", lambda: {"loss": unrounded().mean().item()}
    yield "smoothed, unrounded", smoothing_error
    recipes = {"torchao-int8": None, "torchao-int4": None, "mxfp4": "lm_head", "nvfp4": "lm_head"}
    yield "static int8, smoothed", partial(loss, smoothed)
    yield "torchao-int8, smoothed", partial(loss, smoothed, like="torchao-int8")
    yield "static int8", partial(loss, lambda: original)
    for like, skip in recipes.items():
        yield like, partial(loss, lambda: original, like=like, skip=skip)
        yield f"{like}, against torchao", partial(agreement, like, skip)
    for like in "torchao-int4", "nvfp4":
        yield f"{like}, smoothed", partial(loss, smoothed, like=like, skip=recipes[like])
    yield (
        "torchao-int8, but lm_head",
        partial(loss, lambda: original, like="torchao-int8", skip="lm_head"),
    )
    if "gpt2" in name:
        yield "sensitivity", ranking


def against_onnxruntime(model, calibration, held_out):
    """The output's relative error in our simulation, and in the runtime."""
    import onnxruntime
    from onnxruntime import quantization

    expected, folder = model(held_out), tempfile.TemporaryDirectory()

    @cache
    def exported():
        path, shapes = Path(folder.name, "model.onnx"), [{0: torch.export.Dim.DYNAMIC}]
        torch.onnx.export(model, (calibration,), path, input_names=["x"], dynamic_shapes=shapes)
        return path

    def real_error(**options):
        class Reader(quantization.CalibrationDataReader):
            batches = iter([{"x": calibration.numpy()}])

            def get_next(self):
                return next(self.batches, None)

        path, settings = Path(folder.name, "int8.onnx"), onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        quantization.quantize_static(exported(), path, Reader(), **options)
        output = onnxruntime.InferenceSession(path, settings).run(None, {"x": held_out.numpy()})
        return relative_error(torch.from_numpy(output[0]), expected)

    def compare(**options):
        found = trimnorm.sensitivity(model, calibration.split(2), **options)
        with trimnorm.simulate(model, [calibration], skip=found.skip, **options):
            ours = relative_error(model(held_out), expected)
        real = real_error(**found.onnxruntime_options(exported()))
        return {"skip": found.skip, "simulated": ours, "onnxruntime": real}

    def all_rounded(model):
        with trimnorm.simulate(model, [calibration]):
            return {"simulated": relative_error(model(held_out), expected)}

    yield "static int8", compare
    yield "onnxruntime-int8", partial(compare, like="onnxruntime-int8")
    yield "onnxruntime's defaults", lambda: {"onnxruntime": real_error()}
    yield "static int8, all layers", partial(all_rounded, model)
    yield (
        "static int8, smoothed",
        lambda: all_rounded(trimnorm.smooth(copy.deepcopy(model), [calibration])),
    )


def resnet18(images):
    """Calibrate on 16 images, and compare on 32 others."""
    import timm
    from torchvision.datasets import ImageFolder

    folder = ImageFolder(images, timm.data.create_transform(224, interpolation="bicubic"))
    order = torch.randperm(len(folder), generator=torch.Generator().manual_seed(0))
    inputs = torch.stack([folder[index][0] for index in order[:48]])
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    return against_onnxruntime(model, inputs[:16], inputs[16:])


def minilm():
    """Calibrate on 512 tokens, and compare the hidden states of 1,024 others."""
    from transformers import AutoModel

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = AutoModel.from_pretrained(name, add_pooling_layer=False)

        def forward(self, x):
            return self.bert(x).last_hidden_state

    name = "sentence-transformers/all-MiniLM-L6-v2"
    windows = text_windows(name, 32)
    return against_onnxruntime(Encoder().eval(), windows[:16], windows[16:48])


def depth():
    """How many evaluations `sensitivity` takes, on a chain in which int8 ruins one layer."""

    def evaluations(length):
        torch.manual_seed(0)
        model, calls = nn.Sequential(*(nn.Linear(32, 32) for _ in range(length))), []
        for layer in model:
            nn.init.orthogonal_(layer.weight)
        model[6].bias[0], model[7].weight[:, 0] = 500, 0
        model.register_forward_pre_hook(lambda *_: calls.append(1))
        found = trimnorm.sensitivity(model, [torch.randn(64, 32)], tolerance=0.25)
        return {"evaluations": len(calls), "skip": found.skip}

    evaluations(8)  # loads what the first call needs
    for length in 20, 200:
        yield f"{length} layers", partial(evaluations, length)


@torch.no_grad()
def main():
    cases = {
        "gpt2": partial(language_model, "openai-community/gpt2"),
        "smollm2": partial(language_model, "HuggingFaceTB/SmolLM2-135M"),
        "resnet18": lambda: resnet18(arguments.images),
        "minilm": minilm,
        "depth": depth,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    if "resnet18" in arguments.cases and arguments.images is None:
        parser.error("resnet18 needs --images")
    warnings.simplefilter("once")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for case in arguments.cases:
        path = arguments.out / f"{case}.json"
        results = json.loads(path.read_text()) if path.exists() else {}
        results["versions"] = {name: version(name) for name in LIBRARIES}
        for key, measure in cases[case]():
            if key not in results:
                start = time.process_time()
                results[key] = measure() | {"cpu_seconds": round(time.process_time() - start, 1)}
                path.write_text(json.dumps(results, indent=1) + "\n")
            print(case, key, {k: x for k, x in results[key].items() if k != "found"}, flush=True)


if __name__ == "__main__":
    main()
