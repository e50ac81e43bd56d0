"""Bytes as text, for every file that people write: CSV, TOML, tokens and plain text."""

import charset_normalizer

from sparktrain.errors import DataError

UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
# Bytes cannot prove one of these, so a caller must show the guess or refuse it. Java knows them all, for Spark's sake.
_OLDER = [f"cp{page}" for page in (*range(1250, 1258), 874, 932, 949)] + ["big5", "euc_jp", "gb18030", "koi8_r"]
# At its default, the library takes tables of numbers and some Japanese for noise. This rules out little but NULs.
_MOST_NOISE = 3.0


def decode(content: bytes, name: object) -> charset_normalizer.CharsetMatch:
    """The result's `str` is the text, and it has `encoding` and `bom`. `name` is the file's, for the error."""
    readings = charset_normalizer.from_bytes(
        content, threshold=_MOST_NOISE, cp_isolation=UNICODE + _OLDER, preemptive_behaviour=False, enable_fallback=False
    )
    if not readings:
        raise DataError(f"{name} is not text in any known encoding. It may be damaged. Save it as UTF-8.")
    # The best comes first, but that is often Korean for a few accents in UTF-8.
    return min(readings, key=lambda reading: reading.encoding != "utf_8")
