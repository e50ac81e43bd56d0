"""config_value.py FILE KEY: print the text that the TOML file of `sparktrain train` gives a setting, if any."""

import sys
from pathlib import Path

from sparktrain import SparkTrainError, decoding

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def main(file: Path, key: str) -> None:
    try:
        values = tomllib.loads(str(decoding.decode(file.read_bytes(), file)).replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, SparkTrainError) as error:
        sys.exit(f"{file} is not valid TOML: {error}.")
    print(values.get(key, values.get(key.replace("_", "-"), "")))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
