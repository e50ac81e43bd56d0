"""A data folder's input.txt, as text."""

import hashlib
import http.client
import re
import unicodedata
import urllib.request
from pathlib import Path

import charset_normalizer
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
    # At its default threshold, the library takes some Japanese for noise.
    found = charset_normalizer.from_path(path, threshold=0.3).best()
    if found is None:
        raise SparkTrainError(f"{path} is not text in any known encoding. Save it as UTF-8.")
    if not found.encoding.startswith(("utf", "ascii")):
        print(f"{path} is not UTF-8, and seems to be {found.encoding}. If samples look wrong, save it as UTF-8.")
    text = str(found)
    if "\0" in text:
        raise SparkTrainError(f"{path} is not plain text: it holds NUL characters. Remove them, and save it as UTF-8.")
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
