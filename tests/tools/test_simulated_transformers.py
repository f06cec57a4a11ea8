import pytest
import torch

from tests.simulation.models import fake_rows
from trimnorm import sensitivity, simulate

transformers = pytest.importorskip("transformers")
TOKENS = torch.arange(24).view(2, 12)


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


def test_gpt2_rounds_its_conv1d_and_its_head_but_not_the_tied_embedding():
    model = gpt2()
    named = r"transformer.wte \(Embedding\) and transformer.wpe \(Embedding\) are not"
    with pytest.warns(UserWarning, match=named), simulate(model, [TOKENS], None, scale="max"):
        found = model(TOKENS).logits
    for layer in model.modules():
        if isinstance(layer, transformers.Conv1D):
            layer.weight.data = fake_rows(layer.weight.T).T
    model.lm_head.weight = torch.nn.Parameter(fake_rows(model.lm_head.weight))
    torch.testing.assert_close(found, model(TOKENS).logits)


def test_sensitivity_reads_a_model_output():
    layers = sensitivity(gpt2(), [TOKENS], skip="Embedding").to_dict()["layers"]
    assert len(layers) == 5
    assert all(0 < layer["harm"] < 0.05 for layer in layers)


def lora_losses(blocks):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(gpt2(), config)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for steps in blocks:
        with simulate(model, [TOKENS], skip="Embedding"):
            for _ in range(steps):
                optimizer.zero_grad()
                losses.append(model(TOKENS, labels=TOKENS).loss)
                losses[-1].backward()
                optimizer.step()
    return losses


def test_a_lora_adapter_trains_from_zero():
    with pytest.warns(UserWarning, match="attn.c_proj.* grew"):
        stale = lora_losses(blocks=[10])
    losses = lora_losses(blocks=[2] * 5)
    assert losses[-1] < losses[0] - 0.01
    assert losses[-1] < stale[-1] < stale[0]


def test_gradient_checkpointing_changes_no_gradient():
    gradients = []
    for checkpointing in False, True:
        model = gpt2().train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        with simulate(model, [TOKENS], "int4", "int4", skip="Embedding"):
            model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_falcons_own_linear_layers_are_ranked():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.FalconForCausalLM(transformers.FalconConfig(vocab_size=30, **sizes))
    record = sensitivity(model, [TOKENS], skip="Embedding").to_dict()
    assert (len(record["layers"]), record["unrounded"]) == (5, [])
    assert all(layer["harm"] > 0 for layer in record["layers"])
