"""Take GPT-2 to int8 in torchao: try it, find the cause of the harm, cure it, and ship.

    pip install transformers torchao
    python examples/language_model_int8.py

It downloads GPT-2 (550 MB) and writes gpt2-int8.pt. The text is Python's own reference manual.
"""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer

import trimnorm
from trimnorm.simulation import conv1d_to_linear

NAME, FILE = "openai-community/gpt2", Path("gpt2-int8.pt")
torch.set_grad_enabled(False)

tokenizer = AutoTokenizer.from_pretrained(NAME)
texts = [" ".join(topics[key].split()) for key in sorted(topics) if len(topics[key]) > 1000]
tokens = tokenizer(texts[:12], truncation=True, max_length=64, return_tensors="pt").input_ids
batches, held_out = tokens[:8].split(4), tokens[8:]


def loss(model):
    return model(held_out, labels=held_out).loss.item()


# GPT-2's linear layers are of a class of their own, which torchao would pass over.
model = conv1d_to_linear(AutoModelForCausalLM.from_pretrained(NAME).eval())
print(f"Loss in float32: {loss(model):.3f}")

# 1. Try: this is what torchao would give.
with trimnorm.simulate(model, batches, like="torchao-int8"):
    print(f"Loss in int8, simulated: {loss(model):.3f}\n")

# 2. Find the cause. A few tokens are enough to rank the layers.
print(trimnorm.sensitivity(model, [tokens[:2, :32]], like="torchao-int8"), end="\n\n")

# 3. Cure: the same function, without the outliers.
trimnorm.smooth(model, batches)
with trimnorm.simulate(model, batches, like="torchao-int8"):
    print(f"Loss in int8 after smooth, simulated: {loss(model):.3f}")

# 4. Ship. The config goes along, since it now says that the head has a weight of its own.
quantize_(model, Int8DynamicActivationInt8WeightConfig())
torch.save(model.state_dict(), FILE)

shipped = conv1d_to_linear(AutoModelForCausalLM.from_config(model.config).eval())
shipped.load_state_dict(torch.load(FILE), assign=True)
print(f"Loss of {FILE} ({FILE.stat().st_size / 1e6:.0f} MB) in torchao: {loss(shipped):.3f}")
