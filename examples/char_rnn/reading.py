"""A data folder's input.txt, as text."""

import codecs
import hashlib
import http.client
import re
import unicodedata
import urllib.request
from pathlib import Path

from command import replacing

from sparktrain import SparkTrainError

DEFAULT_DIR = Path("data/tinyshakespeare")
URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
DOWNLOAD_SECONDS = 20


def read(folder: Path) -> str:
    path = folder / "input.txt"
    if not path.exists() and folder.resolve().parts[-2:] == DEFAULT_DIR.parts:
        download(path)
    if not path.is_file():
        raise SparkTrainError(f"There is no {path}. A data folder holds its text under the name input.txt.")
    raw = path.read_bytes()
    try:
        text = raw.decode(encoding_of(raw))
    except UnicodeDecodeError as error:
        raise SparkTrainError(
            f"{path} is not UTF-8 or UTF-16: byte {error.start} cannot be decoded. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise SparkTrainError(f"{path} is not plain text: it holds NUL characters. Save it as UTF-8.")
    return normalized(text)


def encoding_of(raw: bytes) -> str:
    """With no mark, UTF-16 shows by its spaces and line ends: each has a zero byte, on the side of its byte order."""
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" not in raw:
        return "utf-8"
    little, big = (len(re.findall("[ \r\n]", raw.decode(name, "replace"))) for name in ("utf-16-le", "utf-16-be"))
    # A stray zero after a space in UTF-8 must not pass for that.
    clear = max(little, big) > 4 * min(little, big) and max(little, big) > len(raw) / 5000
    return "utf-8" if not clear else "utf-16-le" if little > big else "utf-16-be"


def normalized(text: str) -> str:
    """One kind of line end, and one code for each accented letter. Files that were joined hold several marks."""
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text).replace("\ufeff", ""))


def download(path: Path) -> None:
    print(f"Downloading Tiny Shakespeare to {path}", flush=True)
    remedy = f"Put {URL}, or any other text, at {path.absolute()}"
    try:
        with urllib.request.urlopen(URL, timeout=DOWNLOAD_SECONDS) as reply:
            raw = reply.read()
    except (OSError, http.client.HTTPException) as error:
        raise SparkTrainError(f"The download failed ({getattr(error, 'reason', error)}).\n{remedy}") from None
    if hashlib.sha256(raw).hexdigest() != SHA256:
        raise SparkTrainError(f"The download gave something other than Tiny Shakespeare.\n{remedy}")
    with replacing(path) as staged:
        staged.write_bytes(raw)
