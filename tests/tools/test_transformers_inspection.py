import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.inspection.padding import assert_same_figures
from trimnorm import inspect

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 99, "intermediate_size": 24}
IMAGES = SIZES | {"intermediate_size": 24, "image_size": 12, "patch_size": 4}


def built(model, config, **options):
    return getattr(transformers, model)(getattr(transformers, config)(**options))


def distinct_tokens(length):
    return torch.randperm(98)[: 6 * length].view(6, length) + 1


def record_of(model, batch):
    return inspect(model, [transformers.BatchEncoding(batch)]).to_dict()


@pytest.mark.parametrize(
    ("model", "config", "options", "sides"),
    [
        ("GPT2LMHeadModel", "GPT2Config", SIZES | {"vocab_size": 99}, (3, 1)),
        ("BertForSequenceClassification", "BertConfig", TEXT, (0, 4)),
        ("BertForMaskedLM", "BertConfig", TEXT, (3, 1)),
        ("Qwen3ForCausalLM", "Qwen3Config", TEXT | {"num_key_value_heads": 2}, (4, 0)),
        ("OPTForCausalLM", "OPTConfig", SIZES | {"vocab_size": 99, "ffn_dim": 24}, (4, 0)),
    ],
)
def test_padding_changes_nothing(model, config, options, sides):
    model = built(model, config, **options)
    batch = {
        "input_ids": distinct_tokens(9),
        "attention_mask": torch.ones(6, 9, dtype=torch.long),
        "position_ids": torch.arange(9).expand(6, 9),
    }
    got = record_of(model, {key: F.pad(value, sides) for key, value in batch.items()})
    assert_same_figures(got, record_of(model, batch), 1e-3)
    assert {"Linear", "Conv1D"} & {layer["type"] for layer in got["layers"]}


@pytest.mark.parametrize("target_length", [5, 12])  # the second is the padded source's
@pytest.mark.parametrize("decoder", ["no padding", "a mask", "padded labels"])
def test_t5s_decoder_has_its_own_mask_and_its_cross_attention_the_encoders(target_length, decoder):
    options = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    model = built("T5ForConditionalGeneration", "T5Config", vocab_size=99, **options)
    source, extra = distinct_tokens(9), 2 * (decoder != "no padding")
    target = distinct_tokens(target_length - extra)
    batch = {
        "input_ids": F.pad(source, (0, 3)),
        "attention_mask": F.pad(torch.ones_like(source), (0, 3)),
        "decoder_input_ids": F.pad(target, (0, extra)),
    }
    if decoder == "a mask":
        batch["decoder_attention_mask"] = F.pad(torch.ones_like(target), (0, extra))
    elif decoder == "padded labels":
        batch["labels"] = F.pad(target, (0, extra), value=-100)
    want = record_of(model, {"input_ids": source, "decoder_input_ids": target})
    assert_same_figures(record_of(model, batch), want, 1e-3)


def test_a_texts_mask_spares_an_image_with_as_many_patches():
    text = TEXT | {"bos_token_id": 0, "eos_token_id": 1}
    model = built("CLIPModel", "CLIPConfig", text_config=text, vision_config=IMAGES)
    batch = {
        "input_ids": distinct_tokens(10),
        "attention_mask": (torch.arange(10) < 7).long().expand(6, 10),
        "pixel_values": torch.randn(6, 3, 12, 12),
    }
    for layer in record_of(model, batch)["layers"]:
        if ".layers." in layer["name"]:
            tokens = 7 if layer["name"].startswith("text") else 10
            assert layer["values"] == 6 * tokens * layer["channels"], layer["name"]


def test_a_vits_dict_batches_have_their_suspects_and_classes():
    model, images = (
        built("ViTForImageClassification", "ViTConfig", **IMAGES),
        torch.randn(8, 3, 12, 12),
    )
    images[5] *= 100
    record = record_of(model, {"pixel_values": images, "labels": torch.arange(8) % 2})
    assert [each["index"] for each in record["suspects"]] == [5]
    assert [record["layers"][0]["top_inputs"][0][key] for key in ("index", "label")] == [5, 1]
