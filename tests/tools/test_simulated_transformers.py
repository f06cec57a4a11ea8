import warnings

import peft
import pytest
import torch
import transformers

from tests.simulation.models import fake_rows, relative_error
from trimnorm import sensitivity, simulate
from trimnorm.errors import UserError
from trimnorm.simulation import smooth

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TOKENS = torch.arange(24).view(2, 12)


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


def test_gpt2_rounds_its_conv1d_and_its_head_but_not_the_tied_embedding():
    model = gpt2()
    with simulate(model, [TOKENS], None, scale="max"):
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
    in_one_block, recalibrated = lora_losses(blocks=[10]), lora_losses(blocks=[2] * 5)
    gain = recalibrated[0] - recalibrated[-1]
    assert gain > 0.01
    assert in_one_block[0] - in_one_block[-1] > 0.7 * gain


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


def t5():
    sizes = {"vocab_size": 30, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1}
    config = transformers.T5Config(**sizes, num_heads=2, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).eval()


def decoder(name, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 30}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(name, **sizes, **heads, **ids, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    "make",
    [
        gpt2,
        lambda: decoder("llama", tie_word_embeddings=True),
        lambda: decoder("gemma", head_dim=16),  # its norms multiply by 1 + weight
        lambda: decoder("phi3"),  # one projection holds the gate and what it gates
    ],
)
def test_smooth_cures_a_language_model_that_then_saves_and_loads(make, tmp_path):
    model = make()
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    for norm in norms:
        norm.weight.data[3] = 300
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer.in_features == len(norms[0].weight):
            layer.weight.data[:, 3] /= 300

    def error():
        with simulate(model, [TOKENS]):
            return relative_error(model(TOKENS).logits, expected)

    expected = model(TOKENS).logits
    before, unseen = error(), model(TOKENS.flip(1) + 5).logits
    smooth(model, [TOKENS]).save_pretrained(tmp_path)
    assert error() < before / 3
    model.tie_weights()
    for each in model, type(model).from_pretrained(tmp_path):
        assert relative_error(each(TOKENS.flip(1) + 5).logits, unseen) < 1e-4


def test_smooth_keeps_the_function_of_models_with_residual_norms_experts_or_a_decoder(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    bert = transformers.BertConfig(vocab_size=30, num_hidden_layers=1, **sizes)
    for model in (
        transformers.BertForMaskedLM(bert).eval(),
        t5(),
        decoder("mixtral", num_local_experts=8, num_experts_per_tok=1),
    ):
        expected = model(TOKENS, labels=TOKENS).logits
        with warnings.catch_warnings(action="ignore"):
            smooth(model, [{"input_ids": TOKENS[:1, :2], "labels": TOKENS[:1, :2]}])
        model.save_pretrained(tmp_path)
        loaded = type(model).from_pretrained(tmp_path)
        assert relative_error(loaded(TOKENS, labels=TOKENS).logits, expected) < 1e-4


def test_an_encoder_decoder_without_labels_is_told_what_it_needs():
    model = t5()
    for function in sensitivity, smooth:
        with pytest.raises(UserError, match='"labels"'):
            function(model, [{"input_ids": TOKENS}])
