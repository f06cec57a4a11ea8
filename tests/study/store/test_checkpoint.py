import pytest
import torch

from trimnorm.errors import UserError
from trimnorm.study.store.checkpoint import load_checkpoint, save_checkpoint


def test_zeros_within_the_weights_are_found(tmp_path):
    save_checkpoint(tmp_path, {"weight": torch.randn(8192)})
    content = bytearray((tmp_path / "checkpoint.pt").read_bytes())
    content[8192:12288] = bytes(4096)
    (tmp_path / "checkpoint.pt").write_bytes(content)
    with pytest.raises(UserError, match=r"checkpoint\.pt is damaged"):
        load_checkpoint(tmp_path)


def test_a_bit_flipped_in_any_byte_is_found_or_changes_nothing(tmp_path):
    weight, path = torch.randn(4), tmp_path / "checkpoint.pt"
    save_checkpoint(tmp_path, {"weight": weight, "step": 7})
    whole, refusals = path.read_bytes(), set()
    for place, byte in enumerate(whole):
        # In an entry's attributes this bit marks a folder, which torch reads as unwritten memory.
        path.write_bytes(whole[:place] + bytes([byte ^ 0x10]) + whole[place + 1 :])
        try:
            state = load_checkpoint(tmp_path)
        except UserError as error:
            refusals.add(str(error).partition(";")[0])
        else:
            assert (state["weight"].tolist(), state["step"]) == (weight.tolist(), 7)
    assert refusals == {f"{path} is damaged"}
