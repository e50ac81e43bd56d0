"""A data folder's input.txt, as text."""

import hashlib
import http.client
import re
import unicodedata
import urllib.request
from collections import Counter
from pathlib import Path

from command import replacing

from sparktrain import SparkTrainError, decoding

DEFAULT_DIR = Path("data/tinyshakespeare")
URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
DOWNLOAD_SECONDS = 20
MOST_NOISE = 0.3  # As charset_normalizer measures it. Binary data often decodes as UTF-16.


def read(folder: Path) -> str:
    path = folder / "input.txt"
    if not path.exists() and folder.resolve().parts[-2:] == DEFAULT_DIR.parts:
        download(path)
    if not path.is_file():
        raise SparkTrainError(f"There is no {path}. A data folder holds its text under the name input.txt.")
    text = str(found := decoding.decode(path.read_bytes(), path))
    if found.encoding not in decoding.UNICODE:
        guessed = " ".join([letter for letter, _ in Counter(text).most_common() if not letter.isascii()][:12])
        print(f"{path} is not UTF-8, and seems to be {found.encoding}. If it has no {guessed}, save it as UTF-8.")
    if "\0" in text or (found.encoding != "utf_8" and found.chaos > MOST_NOISE):
        raise SparkTrainError(f"{path} is not plain text: it holds NUL characters or other noise. Save it as UTF-8.")
    return normalized(text)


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
