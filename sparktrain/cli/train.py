"""`sparktrain train`: a whole Spark job, from flags or a TOML file."""

from __future__ import annotations

import argparse
import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import sparktrain
from sparktrain import advice, settings, tokens
from sparktrain.cli import config, models, session
from sparktrain.cli.job import DECIMAL_MARKS, FLAGGED, Job, add_flags, from_values, in_flags, names_in, tls_of
from sparktrain.cli.parser import Commands
from sparktrain.storage import locate

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

TABLE = "table:"


def add_to(commands: Commands) -> None:
    train = commands.add_parser(
        "train",
        help="train a model on Spark",
        usage="%(prog)s [--config FILE] --model M --data URI --features A,B --label Y --output URI [...]",
        description="Train a model on Spark, and save it. For a cluster, run this under scripts/submit.",
    )
    train.set_defaults(command=run)
    train.add_argument("--config", metavar="FILE", help="a TOML file with any of these settings; flags override it")
    add_flags(train)


def run(options: argparse.Namespace) -> None:
    values = config.read(options.config) if options.config else {}
    flags = {name: value for name, value in vars(options).items() if name in FLAGGED}
    if flags.keys() & (either := {"validation_data", "validation_split"}):  # Either flag overrides both.
        values = {name: value for name, value in values.items() if name not in either}
    _train(from_values(values | flags))


def _train(job: Job) -> None:
    """The checks that are quickest come first, and the rows are read last."""
    job["token"] = tokens.for_server(Path(job["token_file"]).expanduser() if job["token_file"] else None)
    job["tls"] = tls_of(job["tls"], job["tls_cert"], job["tls_key"])
    settings.listen(token=job["token"], tls=job["tls"])
    models.check_name(job["model"])
    sources = [name for name in (job["data"], job["validation_data"]) if name]
    for name in sources:
        if not name.startswith(TABLE):
            locate(name)
    targets = [locate(job["output"])]
    if job["checkpoint_dir"]:
        targets.append(locate(job["checkpoint_dir"]).child("checkpoint"))
    for target in targets:
        if target.is_local:
            target.check_writable()

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from sparktrain.spark.fitting.supervisor import supervised

    starting = session.started(tables=any(name.startswith(TABLE) for name in sources))
    with contextlib.ExitStack() as stack:
        # YARN gives up on a driver that has no session after 100 seconds, and loading a model may take longer.
        spark = stack.enter_context(starting) if session.is_submitted() else None
        model = models.load(job["model"], job["seed"], targets[0].name)
        job["features_col"] = models.features_for(model, job["features_col"])
        # Only around calls of the Python API. The user's model file speaks of Python, and the readers of flags already.
        with advice.rewording(in_flags):
            spark_model = sparktrain.SparkModel(model, **settings.only(settings.MODEL, job))
        spark = spark or stack.enter_context(starting)
        for target in targets:
            if not target.is_local:
                target.check_writable()
        stack.enter_context(supervised())  # An executor that cannot read the files gets none of the fit either.
        text = models.text_columns(model, job["features_col"])
        data, *validation = (_read(spark, name, job, text) for name in sources)
        job["validation_data"] = validation[0] if validation else None
        with advice.rewording(in_flags):
            spark_model.fit(data, **settings.only(settings.FIT, job))


def _read(spark: SparkSession, name: str, job: Job, text: set[str]) -> DataFrame:
    from sparktrain.cli import reading

    if name.startswith(TABLE):
        return reading.read_table(spark, name.removeprefix(TABLE))
    columns = [*names_in(job["features_col"]), *names_in(job["label_col"]), *names_in(job["sample_weight_col"])]
    wanted = reading.Wanted(
        columns=list(dict.fromkeys(columns)),
        text=text,
        labels=names_in(job["label_col"]),
        decimal=DECIMAL_MARKS.get(job["csv_decimal"] or ""),
        encoding=job["csv_encoding"],
        skip=job["handle_invalid"] == "skip",
        keep=job["handle_invalid"] == "keep",
    )
    return reading.read_files(spark, name, wanted)
