"""`sparktrain train`: a whole Spark job, from flags or a TOML file."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import sparktrain
from sparktrain import advice, settings, tokens
from sparktrain.cli import config, models, session
from sparktrain.cli.job import DECIMAL_MARKS, FIELDS, TrainOptions, add_flags, from_values, in_flags, names_in, tls_of
from sparktrain.cli.parser import Commands
from sparktrain.storage import locate

if TYPE_CHECKING:
    import keras
    from pyspark.sql import DataFrame, SparkSession

TABLE = "table:"


def add_to(commands: Commands) -> None:
    train = commands.add_parser(
        "train",
        help="train a model on Spark",
        usage="%(prog)s [--config FILE] --model M --data URI --features A,B --label Y --output URI [...]",
        description="Train a Keras model on Spark, and save it. For a cluster, run this under scripts/submit.",
    )
    train.set_defaults(command=run)
    train.add_argument("--config", metavar="FILE", help="a TOML file with any of these settings; flags override it")
    add_flags(train)


def run(options: argparse.Namespace) -> None:
    values = config.read(options.config) if options.config else {}
    flags = {name: value for name, value in vars(options).items() if name in FIELDS}
    if flags.keys() & (either := {"validation_data", "validation_split"}):  # Either flag overrides both.
        values = {name: value for name, value in values.items() if name not in either}
    # Only around calls of the Python API. The user's model file speaks of Python, and the readers of flags already.
    with advice.rewording(in_flags):
        job = from_values(values | flags)
    _train(job)


def _train(job: TrainOptions) -> None:
    """The checks that are quickest come first, and the rows are read last."""
    token = tokens.for_server(Path(job.token_file).expanduser() if job.token_file else None)
    settings.listen(token=token, tls=tls_of(job.tls, job.tls_cert, job.tls_key))
    models.check_name(job.model)
    sources = [name for name in (job.data, job.validation_data) if name]
    for name in sources:
        if not name.startswith(TABLE):
            locate(name)
    targets = [locate(job.output), *([locate(job.checkpoint_dir).child("checkpoint")] if job.checkpoint_dir else [])]
    for target in targets:
        if target.is_local:
            target.check_writable()

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    starting = session.started(tables=any(name.startswith(TABLE) for name in sources))
    reword = functools.partial(in_flags, verbatim=[job.output, job.checkpoint_dir or "", os.getcwd()])
    with contextlib.ExitStack() as stack:
        # YARN gives up on a driver that has no session after 100 seconds, and loading a model may take longer.
        spark = stack.enter_context(starting) if session.is_submitted() else None
        model = models.load(job.model, job.seed)
        job = replace(job, features=models.features_for(model, job.features))
        with advice.rewording(reword):
            spark_model = _spark_model(model, job, token)
        spark = spark or stack.enter_context(starting)
        for target in targets:
            if not target.is_local:
                target.check_writable()
        text = models.text_columns(model, job.features)
        data, *validation = (_read(spark, name, job, text) for name in sources)
        stack.enter_context(advice.rewording(reword))
        spark_model.fit(
            data,
            epochs=job.epochs,
            batch_size=job.batch_size,
            validation_data=validation[0] if validation else None,
            validation_split=job.validation_split,
            validation_freq=job.validation_freq,
            validation_batch_size=job.validation_batch_size,
            steps_per_epoch=job.steps_per_epoch,
            output=job.output,
            checkpoint_dir=job.checkpoint_dir,
            resume=job.resume,
        )


def _spark_model(model: keras.Model, job: TrainOptions, token: str | None) -> sparktrain.SparkModel:
    return sparktrain.SparkModel(
        model,
        features_col=job.features,
        label_col=job.label,
        sample_weight_col=job.sample_weight,
        num_workers=job.workers,
        handle_invalid=job.handle_invalid,
        host=job.host,
        bind_host=job.bind_host,
        port=job.port,
        token=token,
        tls=tls_of(job.tls, job.tls_cert, job.tls_key),
        **job.training,
    )


def _read(spark: SparkSession, name: str, job: TrainOptions, text: set[str]) -> DataFrame:
    from sparktrain.cli import reading

    if name.startswith(TABLE):
        return reading.read_table(spark, name.removeprefix(TABLE))
    columns = [*names_in(job.features), *names_in(job.label), *names_in(job.sample_weight)]
    wanted = reading.Wanted(
        columns=list(dict.fromkeys(columns)),
        text=text,
        labels=names_in(job.label),
        decimal=DECIMAL_MARKS.get(job.csv_decimal or ""),
        encoding=job.csv_encoding,
        skip=job.handle_invalid == "skip",
        keep=job.handle_invalid == "keep",
    )
    return reading.read_files(spark, name, wanted)
