import pytest

from sparktrain import decoding


@pytest.mark.parametrize("cell", ["€", "°C", "Ёж", "é", "ééé", "👩\u200d🎨 ✅", "x\0", "\x1b[31mred\x1b[0m"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_never_taken_for_an_older_encoding(cell, encoding):
    text = f"a\tb\tc\n0.25\t5\t{cell}\n-1.5e-09\t5\t{cell}\n"
    found = decoding.decode(text.encode(encoding), "f")
    assert (str(found), found.encoding in decoding.UNICODE) == (text, True)
