import pytest

from sparktrain import decoding, tokens


@pytest.mark.parametrize("cell", ["€", "°C", "Ёж", "é", "ééé", "👩\u200d🎨 ✅", "x\0", "\x1b[31mred\x1b[0m"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_never_taken_for_an_older_encoding(cell, encoding):
    text = f"a\tb\tc\n0.25\t5\t{cell}\n-1.5e-09\t5\t{cell}\n"
    found = decoding.decode(text.encode(encoding), "f")
    assert (str(found), found.encoding in decoding.UNICODE) == (text, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_may_come_from_windows(tmp_path, encoding):
    (tmp_path / "token").write_text("x-Zq_0123456789AbC\r\n", encoding)
    assert tokens.read(tmp_path / "token") == "x-Zq_0123456789AbC"
