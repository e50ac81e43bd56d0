"""A worker as a process of its own: find the ps, open a session, make attempts, and stay until the run has ended."""

import contextlib
import secrets
import socket
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sparktrain
from sparktrain import certificates, checks, tokens
from sparktrain.data import batching, ragged, shards
from sparktrain.data.arrays import Arrays
from sparktrain.data.signature import Signature
from sparktrain.errors import ModelError, ServerError, SettingError
from sparktrain.monitoring.progress import Progress
from sparktrain.nodes.config import PROBE_SECONDS, NodeConfig
from sparktrain.nodes.handshake import difference
from sparktrain.nodes.saver import Saver, copy_from_server
from sparktrain.nodes.session import Finished, NodeSession, Restarted, gone
from sparktrain.protocol.claims import ShardsReady
from sparktrain.protocol.client import Address, Client, UnreachableError, WrongServerError
from sparktrain.protocol.connections import NoTlsError, OtherTokenError
from sparktrain.protocol.messages import Refusal
from sparktrain.protocol.nodes import HandshakeReply, LeaseRequest, SessionRequest
from sparktrain.settings import Deadlines
from sparktrain.storage import locate
from sparktrain.worker import device
from sparktrain.worker.attempt import Attempt
from sparktrain.worker.config import WorkerConfig
from sparktrain.worker.rows import Rows

POLL_SECONDS = 0.5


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
        self._may_be_plain = config.tls == "auto" and certificates.is_loopback(config.host)
        self._url = Address(config.host, config.port, "", by_token=bool(config.tls) and not self._may_be_plain).url

    def run(self) -> bool:
        while found := self._find_ps():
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

    def _find_ps(self) -> tuple[Client, HandshakeReply] | None:
        """None if it has come and gone. The token is read anew each time, since the ps may yet write or replace it."""
        config, began, refused, told = self._config, time.monotonic(), None, False
        while True:
            token = tokens.from_environment() or (config.folder.token.exists() and tokens.read(config.folder.token))
            address = Address(config.host, config.port, checks.token("token", token or "none"))
            if config.tls:
                address = replace(address, certificate=self._own_certificate(), by_token=True)
            try:
                return self._greet(address)
            except (Refusal, OtherTokenError) as refusal:
                if isinstance(refusal, Refusal) and refusal.code not in ("unauthorized", "view_only"):
                    raise ServerError(f"The server at {self._url} refused the worker: {refusal}.") from None
                refused = refused or time.monotonic()
                # A file may take a moment to show on another machine.
                if tokens.from_environment() or time.monotonic() - refused > self._deadlines.connect:
                    raise self._token_error(has_one=bool(token)) from None
            except UnreachableError as error:
                refused = None
                if self._has_finished():
                    return None
                if isinstance(error, WrongServerError):
                    raise
                config.folder.require_same_run(config.handshake)  # The ps would refuse it too, and so never come.
                if time.monotonic() - began > self._deadlines.retry:
                    raise gone(self._url, self._deadlines.retry, error) from None
            if not told:
                self._say(f"Waiting for the ps at {self._url}")
                told = True
            time.sleep(POLL_SECONDS)

    def _greet(self, address: Address) -> tuple[Client, HandshakeReply]:
        """TLS comes first also on loopback, since a port there may be forwarded to another machine."""
        try:
            return (client := Client(address, PROBE_SECONDS)), client.handshake()
        except WrongServerError as error:
            if isinstance(error.__cause__, OtherTokenError):
                raise error.__cause__ from None
            if isinstance(error.__cause__, NoTlsError) and self._may_be_plain:
                return self._greet(Address(address.host, address.port, address.token))
            raise

    def _own_certificate(self) -> str | None:
        """The user's, which the token cannot prove. A worker needs no key."""
        if isinstance(tls := self._config.tls, tuple):
            return certificates.read_certificate(tls[0])
        return certificates.users_own(self._config.folder.certificate)

    def _token_error(self, *, has_one: bool) -> SettingError:
        file = self._config.folder.token
        source = "SPARKTRAIN_TOKEN" if tokens.from_environment() else file
        cause = f"refused the token in {source}" if has_one else f"wants a token, and there is none in {file}"
        return SettingError(
            f"The ps at {self._url} {cause}.\n"
            "Give all nodes the same SPARKTRAIN_TOKEN; or give it to none, and share or copy the ps's token file."
        )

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
        worker_config = WorkerConfig(
            client.address, run, seed, backend, config.training, config.schedule, self._deadlines
        )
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
