"""Reading a folder of text, and holding some of it out."""

import numpy as np
import pytest

from decentjax._language import read_text, readable, split_windows


def test_a_folder_gives_its_visible_text_files_in_order(tmp_path):
    root = tmp_path / ".my [books]"
    files = {"b.md": "né".encode(), "a/z": b"first", ".git/HEAD": b"ref", ".c": b"\xff", "d": b""}
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    assert read_text(root).decode() == "first\nné"
    assert read_text(str(root / "a/z")) == b"first"
    with pytest.raises(ValueError, match="no text"):
        read_text(root / "d")
    with pytest.raises(ValueError, match="no file or folder"):
        read_text(root / "missing")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_byte_order_marks_and_line_endings_change_no_token(tmp_path, encoding, newline):
    for name in "ab":
        (tmp_path / name).write_text("un café\n\nnoir\n", encoding, newline=newline)
    assert read_text(tmp_path).decode() == "un café\n\nnoir\n\nun café\n\nnoir\n"


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"one\nit\x92s\n", "line 2"), ("one".encode("utf-16"), "line 1"), (b"o\0n\0e\0", "NUL")],
)
def test_a_file_that_is_not_utf_8_is_named(tmp_path, content, reason):
    (tmp_path / "a.txt").write_text("fine")
    (tmp_path / "book.txt").write_bytes(content)
    with pytest.raises(ValueError, match=rf"book\.txt is not UTF-8 text.*{reason}"):
        read_text(tmp_path)


def test_a_linked_folder_is_read_and_a_broken_link_is_named(tmp_path):
    (tmp_path / ".shelf").mkdir()
    (tmp_path / ".shelf/book").write_text("linked")
    (tmp_path / "shelf").symlink_to(".shelf")
    assert read_text(tmp_path) == b"linked"
    (tmp_path / "lost").symlink_to("nowhere")
    with pytest.raises(ValueError, match=r"no file or folder .*lost"):
        read_text(tmp_path)


@pytest.mark.parametrize(("most", "expected"), [(1024, 5), (3, 3)])
def test_no_held_out_token_is_trained_on(most, expected):
    training, held_out = split_windows(np.arange(503), 4, most)
    assert held_out.shape == (expected, 5)
    assert held_out.max() > 450
    assert sorted(np.concatenate([training, held_out]).ravel()) == list(range(500))
    with pytest.raises(ValueError, match="needs at least 100"):
        split_windows(bytes(99), 4)


def test_a_sample_cannot_command_the_terminal():
    assert readable(b"a\x1b[2J\xff\n") == "a\ufffd[2J\ufffd\n"
