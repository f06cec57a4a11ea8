import copy
import json
import math
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tests.simulation.models import Running, brittle, images, net
from trimnorm import sensitivity, simulate
from trimnorm.errors import UserError
from trimnorm.simulation import Sensitivity, smooth


def chain(length=6, fragile=(1, 4)):
    """Each fragile layer gets one huge channel, which it ignores."""
    layers = [nn.Linear(8, 8) for _ in range(length)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    for index, size in zip(fragile, (50, 500), strict=False):
        layers[index - 1].bias.data[0] = size
        layers[index].weight.data[:, 0] = 0
    return nn.Sequential(*layers), torch.randn(64, 8)


def change(found, wide):
    """The 4-norm mean of the channels' errors, each over that channel's deviation."""
    found, wide = found.flatten(0, -2), wide.flatten(0, -2)
    ratios = (found - wide).square().mean(0) / wide.var(0, correction=0)
    return ratios.square().mean().item() ** 0.25


def test_the_worst_come_first_and_the_last_line_pastes(capsys):
    model, x = chain()
    found = sensitivity(model, iter(x.split(32)))
    record, wide = found.to_dict(), model(x)
    assert [layer["name"] for layer in record["layers"][:2]] == found.skip == ["4", "1"]
    assert "100%" in capsys.readouterr().err

    with simulate(model, [x], skip=lambda name, _: name != "4"):
        assert record["layers"][0]["harm"] == pytest.approx(change(model(x), wide), rel=1e-3)
    curve = {point["wide"]: point["harm"] for point in record["recovery"]}
    with simulate(model, [x], **eval(f"dict({str(found).splitlines()[-1]})")):
        assert curve[2] == pytest.approx(change(model(x), wide), rel=1e-3)
    assert curve[0] > curve[1] > 0.05 > curve[2] > curve[6] == 0


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_a_users_score_ranks_in_its_direction(higher_is_better):
    model, x = chain()
    wide, sign = model(x), -1 if higher_is_better else 1

    def score(model):
        assert not model.training
        return 10 + sign * (model(x) - wide).square().mean()

    found = sensitivity(model, [x], score=score, higher_is_better=higher_is_better, tolerance=0.003)
    record = found.to_dict()
    assert (found.skip, record["wide_score"]) == (["4", "1"], 10)
    assert record["layers"][0]["harm"] == pytest.approx(abs(record["layers"][0]["score"] - 10))


def test_a_loss_taken_for_a_score_is_refused():
    model, x = chain()
    wide = model(x)
    with pytest.raises(UserError, match="higher_is_better=False"):
        sensitivity(model, [x], score=lambda model: 1 + (model(x) - wide).square().mean())


@pytest.mark.parametrize("batches", [1, 40])
def test_the_cost_is_bounded_and_old_batches_are_let_go(batches):
    (model, _), calls, alive, most_alive = chain(20, (2, 9)), [], [], []
    model.register_forward_pre_hook(lambda *_: calls.append(1))

    def stream():
        for _ in range(batches):
            x = torch.randn(16, 8)
            alive.append(weakref.ref(x))
            most_alive.append(sum(ref() is not None for ref in alive))
            yield x

    assert len(sensitivity(model, stream(), weights=None).to_dict()["layers"]) == 20
    assert len(calls) <= batches + min(batches, 4) * (20 + 2 * math.log2(20) + 8)
    assert max(most_alive) <= 2


def test_the_model_and_the_generator_stay_as_they_were():
    model, x = net().train(), images()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = sensitivity(model, [x], score=lambda model: 10 + model.train()(x).mean())
    assert found.to_dict()["recovery"][-1]["harm"] == 0
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert model.training
    assert torch.equal(torch.get_rng_state(), random)


def test_logits_are_compared_without_what_all_classes_share():
    inner, x = chain()
    harms = []
    for offset in 0, 100 * torch.randn(64, 1):
        model = Running(lambda self, x, k=offset: {"logits": self.net(x) + k, "x": x}, net=inner)
        found = sensitivity(model, [{"rows": x}], forward=lambda model, batch: model(batch["rows"]))
        harms.append(found.to_dict()["layers"][0]["harm"])
    assert harms[0] == pytest.approx(harms[1], rel=1e-3)


def test_each_of_attentions_projections_can_be_kept_wide_alone():
    model, x = nn.TransformerEncoderLayer(8, 2, 16).eval(), torch.randn(5, 3, 8)
    found = sensitivity(model, [x], "int4", "int4", tolerance=0, skip="linear*")
    assert found.skip[:2] == ["linear1", "linear2"]
    assert sorted(found.skip[2:]) == ["self_attn.in_proj", "self_attn.out_proj"]
    wide = model(x)
    with simulate(model, [x], "int4", "int4", skip=found.skip[:3]):
        harm = change(model(x), wide)
    assert harm == pytest.approx(found.to_dict()["layers"][1]["harm"], rel=1e-3)


def test_it_saves_a_page_and_json_whatever_the_names_and_figures(tmp_path):
    name = '<b>"[0]\x1b'
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8)
    model.add_module(name, nn.Linear(8, 8))
    model[1].bias.data[0] = 1e6  # overflows float16
    found = sensitivity(model, [x], "float16", None)
    assert found.to_dict()["layers"][0]["harm"] is None
    assert eval(f"dict({str(found).splitlines()[-1]})") == {"skip": [name]}
    assert "\x1b" not in str(found)

    found.save(tmp_path / "found.json")
    assert json.loads((tmp_path / "found.json").read_text()) == found.to_dict()
    assert found.to_dict()["format_version"] == 2
    assert Sensitivity.load(tmp_path / "found.json").to_dict() == found.to_dict()
    found.save(tmp_path / "found.html")
    page = (tmp_path / "found.html").read_text(encoding="utf-8")
    assert ("<svg" in page, "<b>" in page) == (True, False)
    with pytest.raises(UserError, match=r"\.html or a \.json"):
        found.save(tmp_path / "found.png")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": lambda outputs, targets: 0}, "function of the model alone"),
        ({"score": lambda model: torch.ones(2)}, "one number"),
        ({"score": lambda model: math.nan}, "before anything is rounded"),
        ({"tolerance": -1}, "tolerance"),
        ({"forward": lambda model, x: model(x).tolist()}, "no tensor with finite values"),
        ({"forward": lambda model, x: (y := model(x))[y > 0]}, "changes the shape"),
    ],
)
def test_a_mistake_is_named(options, message):
    model, x = chain()
    with pytest.raises(UserError, match=message):
        sensitivity(model, [x], **options)


def test_a_layer_that_cannot_be_rounded_is_named_and_not_ranked_as_harmless():
    class Summing(nn.Linear):
        def forward(self, x):
            return (x[:, None] * self.weight).sum(-1)

    class Averaging(nn.MultiheadAttention):
        def forward(self, x):
            return self.out_proj(x * self.in_proj_weight.mean())

    model = nn.Sequential(Summing(8, 8), Averaging(8, 2))
    named = r"0 \(Summing\) and 1.in_proj \(Averaging\) are not rounded"
    with pytest.warns(UserWarning, match=named) as caught:
        record = sensitivity(model, [torch.randn(4, 8)]).to_dict()
    assert caught[0].filename == __file__
    assert [layer["name"] for layer in record["layers"]] == ["1.out_proj"]
    assert record["unrounded"] == ["0", "1.in_proj"]


def test_a_score_that_never_runs_the_rounded_model_is_refused():
    model, x = chain()
    twin, used_up = copy.deepcopy(model), iter([x])
    for score in lambda _: twin(x).mean(), lambda model: sum(model(x).mean() for x in used_up):
        with pytest.raises(UserError, match="score never ran"):
            sensitivity(model, [x], score=score, tolerance=np.float32(0.1))


def test_the_summary_names_no_scale_where_none_is_used():
    model, x = chain()
    assert "Nothing is scaled" in str(sensitivity(model, [x], "float16", None))
    assert 'Scales: "best"' in str(sensitivity(model, [x], "float16", "int8"))


@pytest.mark.parametrize(
    "join",
    [
        lambda sound, frail: {"logits": sound, "pred_boxes": frail.sigmoid()},
        lambda sound, frail: torch.cat([640 * sound[..., :4].sigmoid(), frail.sigmoid()], -1),
        lambda sound, frail: torch.cat([640 * sound.sigmoid(), frail.sigmoid()], -1).mT,
        lambda sound, frail: torch.cat([sound, frail[..., :1]], -1),
        lambda sound, frail: (sound, frail.argmax(-1)),
        lambda sound, frail: {"logits": frail / 1000, "other": sound},
        lambda sound, frail: 300 + frail,
        lambda sound, frail: 1e-25 * frail,
        lambda sound, frail: {"logits": frail.masked_fill(sound[..., :4] > 0.5, -1e9)},
        lambda sound, frail: frail - 1e4 * (sound[..., :4] > 0),
        lambda sound, frail: torch.cat([sound, 100 * frail - 2e4], -1),
        lambda sound, frail: {"logits": torch.cat([640 * sound[..., :4], frail.sigmoid()], -1)},
        lambda sound, frail: (sound, torch.distributions.Normal(frail, 1.0)),
        lambda sound, frail: (sound, frail.numpy()),
        lambda sound, frail: frail > frail.quantile(0.97),
    ],
)
def test_a_ruined_part_of_the_output_is_found(join):
    parts = {"sound": nn.Linear(8, 80), "frail": brittle(4)}
    model = Running(lambda self, x: join(self.sound(x), self.frail(x)), **parts)
    found = sensitivity(model, [torch.randn(8, 20, 8)])
    assert found.skip == ["frail.1"]
    assert found.to_dict()["layers"][0]["cause"] == "inputs"


def test_bare_class_scores_are_judged_without_what_all_classes_share():
    model = Running(lambda self, x: self.head(x) + 300 * x[:, :1], head=brittle(20))
    assert sensitivity(model, [torch.randn(64, 8)]).skip == ["head.1"]


def test_the_harm_does_not_depend_on_where_the_classes_lie():
    conv, harms = nn.Conv2d(3, 5, 1), []
    x = torch.randn(4, 3, 7, 1) + 0.01 * torch.randn(4, 3, 7, 9)
    for order in (0, 1, 2, 3), (0, 1, 3, 2), (0, 2, 3, 1):
        model = Running(lambda self, x, o=order: {"logits": self.conv(x).permute(o)}, conv=conv)
        harms.append(sensitivity(model, [x]).to_dict()["layers"][0]["harm"])
    assert harms == pytest.approx([harms[0]] * 3, rel=1e-4)


@pytest.mark.parametrize("rows", [1, 2, 64])
def test_a_sound_model_passes_even_on_few_rows_or_with_silent_channels(rows):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU())
    model[0].bias.data[:8] = -torch.linspace(1, 3, 8)
    assert sensitivity(model, [torch.randn(rows, 32)]).skip == []


def test_the_summary_names_the_cause_and_says_whether_smooth_helps():
    model, x = brittle(), torch.randn(64, 8)
    before = copy.deepcopy(model.state_dict())
    found = sensitivity(model, [x])
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert "smooth(model, batches) would help" in str(found)
    promised = found.to_dict()["smoothed"]["harm"]
    after = sensitivity(smooth(model, [x]), [x]).to_dict()
    assert after["recovery"][0]["harm"] == pytest.approx(promised, rel=1e-3)

    found = sensitivity(nn.Linear(8, 8), [x], weights="int4", tolerance=0.02)
    assert found.to_dict()["layers"][0]["cause"] == "weights"
    assert "would not help. Mostly the weights" in " ".join(str(found).split())


def test_a_deep_model_is_ranked_in_groups():
    (model, x), calls = chain(200, (30, 171)), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    found = sensitivity(model, [x], weights=None, tolerance=0.2)
    layers = found.to_dict()["layers"]
    assert sorted(found.skip) == ["171", "30"]
    assert [layer["group"] for layer in layers[:2]] == [1, 1]
    assert (len(layers), max(layer["group"] for layer in layers)) == (200, 13)
    assert len(calls) < 80


def test_many_class_scores_count_a_third_but_a_hidden_state_counts_whole():
    for inputs, share in (64, 1 / 3), (128, 1):
        layer, x = nn.Linear(inputs, 128), torch.randn(64, inputs)
        expected = layer(x)
        with simulate(layer, [x]):
            harm = share * change(layer(x), expected)
        assert sensitivity(layer, [x]).to_dict()["layers"][0]["harm"] == pytest.approx(
            harm, rel=0.02
        )
