"""What each kind of layer computes inside `simulate`."""

import math
import warnings

import ml_dtypes
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from tests.simulation.models import Conv1D, Running, fake, fake_rows, images, net
from trimnorm import convert, simulate
from trimnorm.formats import round_to

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def run(model, x, *formats, **options):
    with simulate(model, [x], *formats, **{"scale": "max"} | options):
        return model(x)


def linear(x, layer, peak=None):
    return F.linear(fake(x, peak), fake_rows(layer.weight), layer.bias)


@pytest.mark.parametrize(("name", "largest"), [("int8", 127), ("int4", 7)])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(6, 5), (4, 7, 6)),
        (lambda: nn.Conv1d(4, 6, 3, groups=2), (4, 9)),
        (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 5, 5)),
        (lambda: nn.Conv3d(2, 3, 2), (2, 2, 3, 3, 3)),
    ],
)
def test_max_scales_are_torchs_fake_quantisation_bit_for_bit(make, shape, name, largest):
    layer, x = make(), torch.randn(shape)
    found = run(layer, x, name, name)
    layer.weight.data = fake_rows(layer.weight, largest)
    assert torch.equal(found, layer(fake(x, largest=largest)))


def test_none_leaves_that_side_alone():
    layer, x = nn.Linear(6, 5), torch.randn(4, 6)
    rounded = fake_rows(layer.weight)
    assert torch.equal(run(layer, x, "int8", None), layer(fake(x)))
    assert torch.equal(run(layer, x, None, "int8"), F.linear(x, rounded, layer.bias))
    assert torch.equal(run(layer, x, None, None), layer(x))


def test_a_float_format_is_scaled_to_its_largest_value():
    layer, x = nn.Linear(6, 5), torch.randn(40, 6) * 1e4
    scale = x.abs().max() / 448
    rounded = (x / scale).numpy().astype(ml_dtypes.float8_e4m3fn).astype("float32")
    assert_close(run(layer, x, "float8_e4m3fn", None), layer(torch.from_numpy(rounded) * scale))


def test_sixteen_bits_are_a_plain_cast_that_can_overflow():
    layer, x = nn.Linear(6, 5), torch.randn(4, 6)
    x[0, 0] = 1e5
    assert torch.equal(run(layer, x, "float16", None), layer(x.half().float()))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_transposed_convolution_has_a_scale_for_each_output_channel(groups):
    layer, x = nn.ConvTranspose2d(4, 6, 2, groups=groups), torch.randn(2, 4, 3, 3)
    found = run(layer, x, None, "int8")
    for group in layer.weight.data.chunk(groups):
        for channel in group.unbind(1):
            channel.copy_(fake(channel))
    assert_close(found, layer(x))


def test_a_conv1d_of_hugging_face_has_its_output_channels_last():
    layer, x = Conv1D(5, 6), torch.randn(4, 6)
    assert_close(run(layer, x), fake(x) @ fake_rows(layer.weight.T).T + layer.bias)


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.2),
    ],
)
def test_the_weight_that_a_parametrised_layer_uses_is_rounded(wrap):
    model, x = nn.Sequential(wrap(nn.Linear(6, 5))).eval(), torch.randn(4, 6)
    assert torch.equal(run(model, x), linear(x, model[0]))


def test_a_lazy_layer_is_made_by_calibration():
    layer, x = nn.LazyLinear(5), torch.randn(4, 6)
    assert torch.equal(run(layer, x), linear(x, layer))


@pytest.mark.parametrize(
    "call",
    [
        lambda self, x: self.fc(input=x),
        lambda self, x: self.fc.forward(x),
        lambda self, x: F.linear(x, self.fc.weight[:], self.fc.bias),
        lambda self, x: F.linear(input=x, weight=self.fc.weight, bias=self.fc.bias),
    ],
)
def test_a_layer_is_rounded_however_its_holder_uses_it(call):
    model, x = Running(call, fc=nn.Linear(6, 5)), torch.randn(4, 6)
    assert torch.equal(run(model, x), linear(x, model.fc))


def test_a_layer_called_twice_has_one_scale_over_all_calls_and_batches():
    model = Running(lambda self, x: self.fc(x) + self.fc(2 * x), fc=nn.Linear(6, 5))
    x, louder = torch.randn(4, 6), 3 * torch.randn(4, 6)
    peak = 2 * louder.abs().max()
    with simulate(model, iter([louder, x]), scale="max"):
        found = model(x)
    assert torch.equal(found, linear(x, model.fc, peak) + linear(2 * x, model.fc, peak))


def test_a_tied_embedding_keeps_its_precision_without_a_warning():
    model, tokens = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 9)), torch.arange(9)
    model[1].weight = model[0].weight
    found = run(model, tokens)
    assert torch.equal(found, linear(model[0](tokens), model[1]))
    assert torch.equal(run(model, tokens, skip=["Embedding"]), found)


def test_one_of_two_tied_layers_can_be_skipped():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)), torch.randn(4, 6)
    model[1].weight = model[0].weight
    assert torch.equal(run(model, x, skip="0"), linear(model[0](x), model[1]))


def test_all_that_is_not_rounded_is_named():
    class Multiplying(nn.Linear):
        def forward(self, x):
            return torch.einsum("ni,oi->no", x, self.weight)

    model = Running(
        lambda self, x: self.fc(self.odd((self.mixer @ self.lstm(x)[0].T).T)),
        lstm=nn.LSTM(6, 6),
        mixer=nn.Parameter(torch.randn(6, 6)),
        odd=Multiplying(6, 6),
        fc=nn.Linear(6, 6),
        spare=nn.Linear(6, 6),
    )
    x = torch.randn(4, 6)
    expected = r"mixer \(Parameter\), lstm \(LSTM\) and odd \(Multiplying\) .* never called spare "
    with pytest.warns(UserWarning, match=expected) as caught, simulate(model, [x], scale="max"):
        late = model.spare(x)
    assert caught[0].filename == __file__
    assert torch.equal(late, linear(x, model.spare))


@pytest.mark.parametrize("width", [8, 6])
def test_attention_rounds_all_four_projections(width):
    layer = nn.MultiheadAttention(8, 2, kdim=width, vdim=width, batch_first=True).eval()
    nn.init.normal_(layer.out_proj.bias)
    x, memory = torch.randn(3, 5, 8), torch.randn(3, 4, width)
    with simulate(layer, [x], scale="max", forward=lambda model, x: model(x, memory, memory)):
        found, _ = layer(x, memory, memory)
    separate = layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight
    weights = layer.in_proj_weight.chunk(3) if width == 8 else separate

    def attend(rounded, rounded_rows):
        q, k, v = (
            F.linear(rounded(each), rounded_rows(weight)).unflatten(-1, (2, 4)).transpose(1, 2)
            for each, weight in zip((x, memory, memory), weights, strict=True)
        )
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    peak = attend(torch.clone, torch.clone).abs().max().detach()
    assert_close(found, linear(attend(fake, fake_rows), layer.out_proj, peak))


def test_a_transformers_fast_path_does_not_escape():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    model = Running(lambda self, x: self.encoder(x, None, padding), encoder=encoder).eval()
    x = torch.randn(2, 5, 8)
    wide = model(x)
    for only in "in_proj", "out_proj", "linear1", "linear2":
        others = {"in_proj", "out_proj", "linear1", "linear2"} - {only}
        with torch.no_grad():
            found = run(model, x, "int4", "int4", skip=[f"*.{name}" for name in others])
        assert 0.01 < (found - wide).abs().max() < 2
    assert_close(run(model, x, "int4", "int4", skip="encoder"), wide)
    assert torch.backends.mha.get_fastpath_enabled()


def test_blocks_run_along_the_input_channels_and_keep_the_layout():
    def blocks(x, dim):
        return round_to(x, "float4_e2m1fn", block_size=4, dim=dim)

    options = {"activations": "float4_e2m1fn", "weights": "float4_e2m1fn", "block_size": 4}
    layer, x = nn.Conv2d(6, 5, 2), torch.randn(2, 6, 3, 3)
    found = run(layer, x, **options)
    assert_close(found, F.conv2d(blocks(x, 1), blocks(layer.weight, 1), layer.bias))
    assert found.is_contiguous()
    layer, x = Conv1D(5, 6), torch.randn(4, 6)
    assert_close(run(layer, x, **options), blocks(x, 1) @ blocks(layer.weight, 0) + layer.bias)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_in_float32(dtype):
    layer, x = nn.Linear(6, 5, bias=False).to(dtype), torch.randn(4, 6).to(dtype) * 1e-3
    rounded = fake(x.float()).to(dtype), fake_rows(layer.weight.float()).to(dtype)
    assert torch.equal(run(layer, x), F.linear(*rounded))


def test_autocast_casts_what_was_rounded():
    layer, x = nn.Linear(6, 5), torch.randn(4, 6)
    with torch.autocast("cpu"):
        assert torch.equal(run(layer, x), linear(x, layer))
        assert run(layer, x, scale="best").dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["int8", "float8_e4m3fn", "float4_e2m1fn"])
@pytest.mark.parametrize("scale", ["best", "max"])
def test_zeros_and_non_finite_values_spoil_nothing_else(name, scale):
    layer, x = nn.Linear(6, 5), torch.randn(40, 6)
    layer.weight.data[0] = 0
    broken = torch.cat([x, torch.tensor([[math.nan] * 6, [math.inf] * 6])])
    found = run(layer, broken, name, name, scale=scale)
    assert_close(found[:40], run(layer, x, name, name, scale=scale))
    assert found[40].isnan().all()
    with simulate(layer, [0 * x], name, name, scale=scale):
        assert torch.equal(layer(0 * x), layer.bias.expand(40, 5))
        assert_close(layer(x), found[:40], atol=0.6, rtol=0)
        assert layer(x[:0]).shape == (0, 5)


def test_a_converted_and_fused_model_trains_as_an_unfused_one():
    outputs = []
    for fuse in False, True:
        torch.manual_seed(0)
        model = convert(net(), fuse=fuse)
        outputs.append(run(model, images(), "int4", "int4"))
        outputs[-1].sum().backward()
        assert model[0].weight.grad.any()
    assert_close(*outputs)


def test_a_users_convolution_that_is_named_conv1d_is_no_layer_of_hugging_face():
    wrapper = type("Conv1D", (nn.Sequential,), {})(nn.Conv1d(3, 4, 2))
    x = torch.randn(2, 3, 5)
    with warnings.catch_warnings(action="error"):
        assert torch.equal(run(wrapper, x), run(wrapper[0], x))


@pytest.mark.parametrize("surroundings", [torch.enable_grad, torch.inference_mode])
def test_a_linear_layer_that_multiplies_by_itself_is_rounded(surroundings):
    class Multiplying(nn.Linear):  # as Falcon's
        def forward(self, x):
            return x @ self.weight.T + self.bias

    layer, x = Multiplying(6, 5), torch.randn(3, 4, 6)
    with simulate(layer, [x], scale="max"), surroundings():
        found = layer(x)
    assert_close(found, linear(x, layer))


@pytest.mark.parametrize("decode", [lambda h, w: F.linear(h, w.T), lambda h, w: h @ w])
def test_a_decoder_that_is_tied_by_a_transpose_is_rounded_with_its_own_scale(decode):
    model = Running(lambda self, x: decode(100 * self.fc(x), self.fc.weight), fc=nn.Linear(6, 6))
    x = torch.randn(4, 6)
    hidden = fake(100 * linear(x, model.fc), 100 * model.fc(x).abs().max().detach())
    assert_close(run(model, x), F.linear(hidden, fake_rows(model.fc.weight.T)))


def test_a_product_of_two_weights_is_left_alone():
    model = Running(lambda self, x: (self.fc(x), self.fc.weight @ self.fc.weight.T))
    model.fc = nn.Linear(6, 5)
    assert torch.equal(run(model, torch.randn(4, 6))[1], model.fc.weight @ model.fc.weight.T)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: torch.einsum("ni,oi->no", x, w),
        lambda x, w: (w @ x.T).T,
        lambda x, w: torch.tensordot(x, w.T.contiguous() * 2, 1),
        lambda x, w: F.linear(x, w.double().float()),
        lambda x, w: torch.bmm(x[:, None], w.T.expand(4, 6, 5))[:, 0],
    ],
)
def test_a_called_layer_whose_weight_another_product_uses_is_named(use):
    model = Running(lambda self, x: self.fc(x) + use(x, self.fc.weight), fc=nn.Linear(6, 5))
    with pytest.warns(UserWarning, match=r"weights of fc \(Linear\) are not rounded"):
        run(model, torch.randn(4, 6))


def test_learnt_positions_and_queries_are_no_products():
    def forward(self, x):
        tokens = torch.cat([self.queries.expand(len(x), -1, -1), x + self.positions[:, :3]], 1)
        return self.fc(tokens)

    parts = {name: nn.Parameter(torch.randn(1, 4, 6)) for name in ("queries", "positions")}
    model, x = Running(forward, fc=nn.Linear(6, 5), **parts), torch.randn(2, 3, 6)
    assert not torch.equal(run(model, x), model(x))


def test_each_expert_of_a_stack_is_rounded_with_its_own_scale():
    def forward(self, x):
        return [F.linear(x * 100**e, self.stack[torch.tensor(e)]) for e in range(2)]

    model, x = Running(forward, stack=nn.Parameter(torch.randn(2, 5, 6))), torch.randn(4, 6)
    for e, found in enumerate(run(model, x)):
        assert torch.equal(found, F.linear(fake(x * 100**e), fake_rows(model.stack[e])))
    assert_close(run(model, x, skip="stack"), model(x))


def test_an_embeddings_weight_is_rounded_where_it_serves_as_the_head():
    model = Running(lambda self, x: self.emb(x) @ self.emb.weight.T, emb=nn.Embedding(9, 6))
    tokens = torch.arange(9)
    assert_close(run(model, tokens), fake(model.emb(tokens)) @ fake_rows(model.emb.weight).T)


@pytest.mark.parametrize("skip", ["decoder", "encoder", "decoder.0"])
def test_a_shared_layer_is_skipped_by_any_of_its_names(skip):
    shared, x = nn.Linear(6, 6), torch.randn(4, 6)
    parts = {"encoder": nn.Sequential(shared), "decoder": nn.Sequential(shared)}
    model = Running(lambda self, x: self.decoder(self.encoder(x)), **parts)
    assert torch.equal(run(model, x, skip=skip), model(x))


def test_a_depthwise_convolutions_blocks_run_over_its_kernel():
    layer, x = nn.Conv2d(4, 4, 3, groups=4), torch.randn(2, 4, 5, 5)
    found = run(layer, x, None, "float4_e2m1fn", block_size=32)
    filters = round_to(layer.weight.flatten(1), "float4_e2m1fn", block_size=32)
    assert_close(found, F.conv2d(x, filters.view(4, 1, 3, 3), layer.bias, groups=4))
