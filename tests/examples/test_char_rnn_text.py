"""From input.txt to rows."""

import functools
import hashlib
import http.server
import shutil
import threading
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import reading
from corpus import Corpus

from sparktrain import SparkTrainError
from tests.support.nodes import free_port, small_text

TEXT = small_text() + "茶 🫖\n"
STORED = Path(__file__).parents[1] / "stored" / "char-rnn-parts-format-1"


def folder_with(tmp_path, raw):
    (tmp_path / "input.txt").write_bytes(raw)
    return tmp_path


def text_of(corpus):
    return "".join(corpus.vocabulary[one] for number in range(len(corpus.sizes)) for one in corpus.part(number))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(("end", "form"), [("\n", "NFC"), ("\r\n", "NFD"), ("\r", "NFC")])
def test_any_ordinary_text_reads_the_same(tmp_path, encoding, end, form):
    raw = unicodedata.normalize(form, TEXT).replace("\n", end).encode(encoding)
    assert reading.read(folder_with(tmp_path, raw)) == TEXT


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line", ["一天他来了。\n", "\u3000吾輩は猫である\n", "Ёжик идёт домой ", "“So,” she said.\n"])
def test_utf_16_needs_no_mark_whatever_it_starts_with(tmp_path, encoding, line):
    assert reading.read(folder_with(tmp_path, (line * 30).encode(encoding))) == line * 30


@pytest.mark.parametrize(("line", "encoding"), [("un café noir ", "cp1252"), ("名前はまだ無い。\n", "shift_jis")])
def test_an_older_encoding_is_read_and_the_guess_is_printed(tmp_path, line, encoding, capsys):
    assert reading.read(folder_with(tmp_path, (line * 50).encode(encoding))) == line * 50
    assert "is not UTF-8, and seems to be" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (TEXT.encode("utf-16")[:-1], "not text in any known encoding"),
        (b"text\0\1\2" * 50, "not plain text"),
        (b"some text " * 2000 + b" \0" + b"more", "not plain text"),
        *(
            (start + b"To be, or not to be, that is the question\0\n" * lines, "holds NUL characters")
            for start in (b"", b"\0\n", b"I\0\n")
            for lines in (400, 401)
        ),
        (b"", "too short: it has 0 characters"),
        (b"To be.", "too short: it has 6 characters"),
        (b"a" * 1000, "of 1 kinds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_a_clear_message(tmp_path, raw, message):
    with pytest.raises(SparkTrainError, match=message):
        Corpus.split(folder_with(tmp_path, raw), 2)


def test_the_parts_are_the_text_and_hold_out_the_same_rows_however_many_they_are(tmp_path):
    source, out = folder_with(tmp_path, TEXT.encode()), tmp_path / "parts"
    Corpus.split(source, 5).write(out)
    Corpus.split(source, 3).write(out)
    assert sorted(path.name for path in out.iterdir()) == ["data-0.npy", "data-1.npy", "data-2.npy", "vocab.json"]
    whole, parts = Corpus.open(source, 1), Corpus.open(out, 1)
    assert text_of(parts) == TEXT

    def rows(corpus, held_out):
        x, y = corpus.rows(corpus.at_hand(), 40, held_out=held_out)
        assert np.array_equal(x[:, 1:], y[:, :-1])
        return set(map(bytes, x))

    assert not rows(parts, False) & rows(whole, True)
    assert len(rows(whole, True)) == pytest.approx(len(TEXT) / 40 / 20, abs=1)
    for held_out in (True, False):  # Only a row that straddles two parts is lost.
        assert rows(parts, held_out) <= rows(whole, held_out)
        assert len(rows(whole, held_out) - rows(parts, held_out)) <= 2
    with pytest.raises(SparkTrainError, match="too short for --seq_length 9000"):
        parts.rows([0], 9000, held_out=False)


def test_the_stored_parts_open_and_foreign_ones_do_not(tmp_path):
    assert text_of(Corpus.open(STORED, 1)) == small_text(6)
    folder = Path(shutil.copytree(STORED, tmp_path / "parts"))
    (folder / "data-1.npy").rename(folder / "data-0.npy")
    corpus = Corpus.open(folder, 1)
    for number, message in enumerate(["does not belong to the vocab.json", "Cannot read .*data-1.npy"]):
        with pytest.raises(SparkTrainError, match=message):
            corpus.part(number)
    (folder / "vocab.json").write_text('{"format_version": 2}')
    with pytest.raises(SparkTrainError, match="has format version 2"):
        Corpus.open(folder, 1)


def test_only_the_default_folder_is_filled_and_only_with_the_right_text(tmp_path, monkeypatch):
    monkeypatch.chdir(folder_with(tmp_path, TEXT.encode()))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(reading, "URL", f"http://127.0.0.1:{free_port()}/input.txt")
    with pytest.raises(SparkTrainError, match=r"There is no other/input\.txt"):
        reading.read(Path("other"))
    with pytest.raises(SparkTrainError, match=f"(?s)The download failed.* at {tmp_path}/data/tinyshakespeare/input"):
        reading.read(reading.DEFAULT_DIR)

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(reading, "URL", f"http://127.0.0.1:{server.server_port}/input.txt")
        with pytest.raises(SparkTrainError, match="something other than Tiny Shakespeare"):
            reading.read(reading.DEFAULT_DIR)
        monkeypatch.setattr(reading, "SHA256", hashlib.sha256(TEXT.encode()).hexdigest())
        assert reading.read(reading.DEFAULT_DIR) == TEXT
        server.shutdown()
    assert reading.read(reading.DEFAULT_DIR) == TEXT
