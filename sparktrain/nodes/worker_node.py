"""A worker as a process of its own: find the ps, open a session, make attempts, and stay until the run has ended."""

import contextlib
import secrets
import socket
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sparktrain
from sparktrain.data import batching, ragged, shards
from sparktrain.data.arrays import Arrays
from sparktrain.data.signature import Signature
from sparktrain.errors import ModelError, ServerError, SettingError
from sparktrain.monitoring.progress import Progress
from sparktrain.nodes.config import NodeConfig
from sparktrain.nodes.finding import Finder
from sparktrain.nodes.handshake import difference
from sparktrain.nodes.saver import Saver, copy_from_server
from sparktrain.nodes.session import Finished, NodeSession, Restarted
from sparktrain.protocol.claims import ShardsReady
from sparktrain.protocol.client import Client, UnreachableError
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.nodes import HandshakeReply, LeaseRequest, SessionRequest
from sparktrain.settings import Deadlines
from sparktrain.storage import locate
from sparktrain.worker import device
from sparktrain.worker.attempt import Attempt
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.rows import Rows


def work(config: NodeConfig, index: int, tensors: Sequence[Any]) -> bool:
    """Returns whether the final weights were pulled from the ps, and not loaded from its saved model."""
    arrays = Arrays(tensors, config.model.several())
    signature = config.model.signature(arrays.samples)
    config.model.try_as_node(
        signature, lambda: ragged.extremes(signature, 0, arrays.packed(signature, skip=config.skip))
    )
    batching.check_schedule(signature, config.schedule)
    locate(config.folder.model).check_writable()
    manifest, cells = shards.in_one_stream(
        lambda: arrays.packed(signature, skip=config.skip), shuffle=config.schedule.shuffle
    )
    signature.require_whole_batches(manifest.rows, "a worker's share of the data")
    rows = Rows(signature, manifest, range(len(manifest.sizes)), config.training.memory_budget)
    with contextlib.closing(rows):
        rows.receive(cells)
        return _Worker(config, index, signature, rows, manifest).run()


class _Worker:
    def __init__(
        self, config: NodeConfig, index: int, signature: Signature, rows: Rows, manifest: shards.Manifest
    ) -> None:
        self._config, self._index, self._signature = config, index, signature
        self._rows, self._manifest = rows, manifest
        self._deadlines, self._say = Deadlines.from_environment(), Progress(verbose=config.verbose).say

    def run(self) -> bool:
        while found := Finder(self._config, self._say).find(with_followers=True):
            try:
                return self._take_part(*found)
            except Restarted:
                self._say("The ps has started again")
        self._load_final()
        self._say(f"The run has already finished; its model is {self._config.folder.model}")
        return False

    def _has_finished(self) -> bool:
        return self._config.folder.has_finished(self._config.handshake)

    def _load_final(self) -> None:
        path = self._config.folder.model
        try:
            self._config.model.load_weights(path)
        except Exception as error:
            raise ModelError(f"The run has finished, but {path} no longer holds its model.") from error

    def _fetch_final(self, client: Client) -> bool:
        with contextlib.suppress(Refusal, UnreachableError):
            copy_from_server(self._config.model, client)
            return True
        if not self._has_finished():
            raise ServerError(f"The run has finished, but the ps at {client.address.url} left with its weights.")
        self._load_final()
        return False

    def _take_part(self, client: Client, reply: HandshakeReply) -> bool:
        """Returns as `work` does, if the run finishes."""
        name, run, url = str(self._index), reply.run, client.address.url
        if not reply.terms:
            raise ServerError(f"The weight server at {url} is not the ps of a Node. Check the address.")
        if reply.version != (version := sparktrain.__version__):
            raise SettingError(
                f"Worker {name} runs sparktrain {version}, and the ps {reply.version or 'an earlier release'}.\n"
                "Install the same version on all nodes."
            )
        process, host = secrets.token_hex(8), socket.gethostname()
        request = SessionRequest(worker=name, run=run, process=process, version=version, host=host)
        session, trouble = NodeSession(client, request, self._deadlines.retry, self._has_finished), None
        try:
            if differs := difference(self._config.handshake, reply.terms):
                trouble = differs.replace(" there ", " on the ps ").replace(" here", " on it")
                raise SettingError(
                    f"Worker {name} does not match the ps at {url}: {differs}.\nStart every node with the same."
                )
            with contextlib.suppress(Finished):
                self._train(client, session, run, reply.terms["seed"])
            pulled = self._fetch_final(client)
            self._say("The run has finished, and the ps has saved the model")
            return pulled
        except BaseException as error:
            if trouble is None and not session.told(error):
                trouble = str(error).partition("\n")[0] or "it was interrupted"
            raise
        finally:
            session.leave(trouble)

    def _train(self, client: Client, session: NodeSession, run: str, seed: int) -> None:
        config, name, backend = self._config, str(self._index), self._config.model.backend
        training = replace(config.training, num_servers=1 + len(client.address.followers))
        worker_config = WorkerConfig(client.address, run, seed, backend, training, config.schedule, self._deadlines)
        saver, ready = Saver(config.model, config.folder, client, LeaseRequest(worker=name, run=run), self._say), False

        session.open()
        started = time.monotonic()
        session.keep_alive(lambda: saver.tick() if ready else None)
        try:
            patient = Client(client.address, self._deadlines.retry)
            copy_from_server(config.model, patient)  # Frozen weights reach the trainer only through this copy.
            serialized, ready = config.model.pack(), config.workers_save
            self._add_shards(patient, seed)
            attempt = Attempt(self._index, session.attempt, worker_config, self._rows, check=session.check)
            while True:
                attempt.run(device.Assignment("auto", None), lambda: serialized, self._signature, started)
                session.wait_for_end(lambda: not (status := client.status()).closed and not status.count("finished"))
        except (ServerError, Refusal) as error:
            session.check(ask=True)  # It knows better why a request failed.
            raise ServerError(str(error)) from None
        finally:
            session.stop()
            saver.close()

    def _add_shards(self, client: Client, seed: int) -> None:
        """They are this worker's stream in the run's account."""
        name, schedule, manifest = str(self._index), self._config.schedule, self._manifest
        digest, window = manifest.digest(seed, schedule), schedule.epoch_rows
        ready = ShardsReady(
            digest=f"{digest} of {self._config.workers}" if window else digest,
            epoch_rows=window,
            shuffle=schedule.shuffle,
            rows_skipped=manifest.skipped,
            node=name,
        )
        client.set_shards(ready, manifest.sizes)
        if mine := client.worker(name):
            resumes = (
                f", going on after {mine.epoch} epochs and {mine.offset} rows" if mine.epoch or mine.offset else ""
            )
            self._say(f"Worker {name} trains {mine.rows} rows an epoch{resumes}")
