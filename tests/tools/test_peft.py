import pytest
import torch

from tests.surgery.models import assert_close, images, net, stock_and_fused, train_output
from trimnorm import convert, revert

peft = pytest.importorskip("peft")


@pytest.mark.parametrize("operate", [lambda m: m, convert, lambda m: convert(m, fuse=True), revert])
def test_lora_with_the_norms_saved_keeps_the_stock_outputs(operate):
    models, x = [], images()
    for model in stock_and_fused(net(), threshold=None):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=2, target_modules=["0", "3"], modules_to_save=["1", "4"], init_lora_weights=False
        )
        models.append(peft.get_peft_model(model, config).eval())
    stock, model = models
    assert_close(train_output(model, x), train_output(stock, x))
    operate(model)
    assert_close(model(x), stock(x))
    assert_close(revert(model.merge_and_unload())(x), stock(x))
