import pytest
import torch

from tests.surgery.models import assert_close, images, net, train_output
from trimnorm import convert, revert

pt2e = pytest.importorskip("torchao.quantization.pt2e")


@pytest.mark.parametrize("fuse", [False, True])
def test_training_export_refuses_to_be_moved_to_eval_and_the_advice_works(fuse):
    model, x = convert(net(), fuse=fuse), images()
    expected = model(x)
    exported = torch.export.export(model.train(), (x,)).module()
    pt2e.move_exported_model_to_eval(exported)
    with pytest.raises(RuntimeError, match=r"cannot be moved to eval mode.*revert"):
        exported(x)
    exported = torch.export.export(revert(model), (x,)).module()
    assert_close(pt2e.move_exported_model_to_eval(exported)(x), expected)


def test_training_export_trains_as_the_model_does():
    model, x = convert(net(), fuse=True).train(), images()
    expected = train_output(model, x)
    exported = torch.export.export(model, (x,)).module()
    assert_close(pt2e.move_exported_model_to_train(exported)(x), expected)
