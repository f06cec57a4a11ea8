"""The figures of docs/simulation.md: pretrained ResNet-18 and GPT-2 in narrow formats.

    python scripts/simulate_pretrained.py resnet18 --images IMAGENET_FOLDER
    python scripts/simulate_pretrained.py gpt2

Images lie in folders named by WordNet id. The text is Python's own reference manual. It needs timm,
onnxruntime and transformers. Figures that the output file already holds are not measured again.
"""

import argparse
import bisect
import itertools
import json
import platform
import tempfile
import time
import warnings
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F

import trimnorm

FORMATS = ["int8", "float8_e4m3fn", "float4_e2m1fn"]
RESULTS = Path(__file__).parents[1] / "results" / "simulation"


class ResNet:
    metric, tolerance = "top1", 1.0

    def __init__(self, folder):
        import timm
        from pretrained_trial import load

        self.model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
        images, labels, indices = load(folder, 224)
        self.calibration = images[:64].split(4)
        self.ranking = self.calibration[:4]
        self.inputs, self.targets = images[64:].split(30), indices[labels[64:]].split(30)

    def logits(self, images):
        return self.model(images)


class GPT2:
    metric, tolerance = "loss", 0.05

    def __init__(self):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        name = "openai-community/gpt2"
        self.model = AutoModelForCausalLM.from_pretrained(name).eval()
        text = "\n".join(" ".join(topics[key].split()) for key in sorted(topics))
        tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
        windows = tokens.unfold(0, 65, 65)
        windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
        self.calibration = windows[:16, :-1].split(1)
        self.ranking = [windows[:2, :-1]]
        self.inputs, self.targets = [windows[16:40, :-1]], [windows[16:40, 1:]]

    def logits(self, tokens):
        return self.model(tokens).logits


@torch.no_grad()
def scores(case, logits=None):
    """For each image or window of text."""
    top1, loss = [], []
    for x, targets in zip(case.inputs, case.targets, strict=True):
        found = (logits or case.logits)(x)
        losses = F.cross_entropy(found.flatten(0, -2), targets.flatten(), reduction="none")
        loss.append(losses.view(len(x), -1).mean(1))
        top1.append(100 * (found.argmax(-1) == targets).view(len(x), -1).float().mean(1))
    return {"top1": torch.cat(top1), "loss": torch.cat(loss)}


@cache
def wide_scores(case):
    return scores(case)


def figures(case, found):
    """Each mean, and the standard error of its difference from the wide model's."""
    result = {}
    for key, values in found.items():
        change = values - wide_scores(case)[key]
        result[key] = round(values.mean().item(), 4)
        result[f"{key}_error"] = round(change.std().item() / len(change) ** 0.5, 4)
    return result


def simulated(case, activations, weights, **options):
    with trimnorm.simulate(case.model, case.calibration, activations, weights, **options):
        found = scores(case)
    return figures(case, found)


def recovery(case, format, all_rounded):
    """Rank on calibration data; bisect, on the held-out data, for how many must stay wide."""
    wide, tried = wide_scores(case)[case.metric].mean().item(), {0: all_rounded}

    def suffices(count):
        if count:
            tried[count] = simulated(case, format, format, skip=names[:count])
        change = tried[count][case.metric] - wide
        return (change if case.metric == "loss" else -change) <= case.tolerance

    found = trimnorm.sensitivity(case.model, case.ranking, format, format).to_dict()
    names = [layer["name"] for layer in found["layers"]]
    needed = next(filter(suffices, (0, 1)), None)
    if needed is None:
        needed = bisect.bisect_left(range(len(names)), True, 2, key=suffices)
    return {"needed": needed, "held_out": dict(sorted(tried.items())), "found": found}


def onnx_runtime(case):
    """Its static quantiser: symmetric int8, scaled by the largest value, weights per channel."""
    import onnxruntime
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = ({"x": x.numpy()} for x in case.calibration)

        def get_next(self):
            return next(self.batches, None)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        wide, narrow = Path(folder, "wide.onnx"), Path(folder, "narrow.onnx")
        shapes = [{0: torch.export.Dim.DYNAMIC}]
        torch.onnx.export(
            case.model, case.calibration[:1], wide, input_names=["x"], dynamic_shapes=shapes
        )
        quantization.quantize_static(
            wide,
            narrow,
            Reader(),
            op_types_to_quantize=["Conv", "Gemm"],
            per_channel=True,
            extra_options={
                "ActivationSymmetric": True,
                "OpTypesToExcludeOutputQuantization": ["Conv", "Gemm"],
            },
        )
        session = onnxruntime.InferenceSession(narrow, options)
    found = scores(case, lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0]))
    return figures(case, found) | {"version": onnxruntime.__version__}


def measurements(case, results):
    yield "wide", lambda: figures(case, wide_scores(case))
    for format in FORMATS:
        for scale in ("max", "best"):
            yield f"{format} {scale}", partial(simulated, case, format, format, scale=scale)
    yield "float4_e2m1fn blocks", partial(simulated, case, FORMATS[2], FORMATS[2], block_size=32)
    for format in FORMATS:
        yield f"{format} recovery", partial(recovery, case, format, results[f"{format} best"])
    if isinstance(case, ResNet):
        yield "int8 onnxruntime", partial(onnx_runtime, case)
    else:
        for format, scale in itertools.product(FORMATS[:2], ("max", "best")):
            measure = partial(simulated, case, format, format, scale=scale, skip="lm_head")
            yield f"{format} {scale} but lm_head", measure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["resnet18", "gpt2"])
    parser.add_argument("--images", type=Path)
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    if arguments.model == "resnet18" and arguments.images is None:
        parser.error("resnet18 needs --images")
    warnings.filterwarnings("ignore", "The weights of")  # GPT-2's embeddings
    case = ResNet(arguments.images) if arguments.model == "resnet18" else GPT2()

    path = arguments.out / f"{arguments.model}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(path.read_text()) if path.exists() else {}
    results["versions"] = {"torch": torch.__version__, "python": platform.python_version()}
    for key, measure in measurements(case, results):
        if key not in results:
            start = time.process_time()
            results[key] = measure() | {"cpu_seconds": round(time.process_time() - start)}
            path.write_text(json.dumps(results, indent=1) + "\n")
        print(key, {name: x for name, x in results[key].items() if name != "found"}, flush=True)


if __name__ == "__main__":
    main()
