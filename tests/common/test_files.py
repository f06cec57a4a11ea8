import errno
import os
import stat
from unittest import mock

import pytest

from trimnorm.common.files import write_file
from trimnorm.errors import UserError


def test_text_is_stored_as_utf8_in_a_new_folder_with_its_line_ends(tmp_path):
    write_file(tmp_path / "new" / "a.csv", "σ\r\n\udcff")
    assert (tmp_path / "new" / "a.csv").read_bytes() == b"\xcf\x83\r\n\\udcff"
    assert os.listdir(tmp_path / "new") == ["a.csv"]


def test_full_disk_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "a").write_text("old")
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("os.fsync", side_effect=full), pytest.raises(UserError, match="No space"):
        write_file(tmp_path / "a", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_link_and_permissions_stay(tmp_path):
    (tmp_path / "a").touch(mode=0o600)
    (tmp_path / "link").symlink_to("a")
    write_file(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "a").read_bytes() == b"new"
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o600


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_only_a_regular_file_is_replaced(tmp_path, make):
    make(tmp_path / "a")
    with pytest.raises(UserError, match="not a regular file"):
        write_file(tmp_path / "a", "new")
