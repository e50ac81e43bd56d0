"""`sparktrain server`: the weight server alone."""

import argparse
import os
from pathlib import Path

from sparktrain import checks, settings, tokens
from sparktrain.cli.job import add_flags, tls_of
from sparktrain.errors import SettingError
from sparktrain.storage import locate


def add_to(server: argparse.ArgumentParser) -> None:
    server.description = "Run the weight server until Ctrl-C or SIGTERM. Its token is SPARKTRAIN_TOKEN or --token-file."
    server.add_argument("--model", required=True, metavar="URI", help="a .keras file, whose weights are the start")
    server.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    server.add_argument("--port", help="a port, or a range such as 8000-8010 (default: any free port)")
    server.add_argument("--workers", type=int, default=1, metavar="N", help="how many will push (default: 1)")
    server.add_argument("--optimizer", default="adam", choices=settings.OPTIMIZERS, help="(default: %(default)s)")
    server.add_argument("--checkpoint-dir", metavar="URI", help="write checkpoints here, and resume from them")
    server.add_argument("--token-file", type=Path, metavar="PATH", help="read the token here; made if missing")
    add_flags(server, ["tls", "tls_cert", "tls_key"])
    server.set_defaults(command=run, tls="auto", tls_cert=None, tls_key=None)


def run(options: argparse.Namespace) -> None:
    workers = checks.whole("--workers", options.workers, 1)
    if (token := tokens.for_server(options.token_file)) is None:
        raise SettingError("The server needs a token. Set SPARKTRAIN_TOKEN, or pass --token-file PATH to make one.")
    tls = tls_of(options.tls, options.tls_cert, options.tls_key)
    listen = settings.listen(host=options.host, bind_host=None, port=options.port, token=token, tls=tls)
    model, folder = locate(options.model), locate(options.checkpoint_dir) if options.checkpoint_dir else None

    # Keras is needed only to read the file. It should be quiet about that, and take no GPU for it.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    from sparktrain.driver.standalone import serve

    serve(model, listen, settings.training(optimizer=options.optimizer), workers, folder)
