"""Any file system that Spark's Hadoop client reaches, with the job's configuration and credentials."""

import contextlib
import logging
import os
import posixpath
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sparktrain import spark_private
from sparktrain.storage.address import ParsedUri
from sparktrain.storage.deadline import Watch
from sparktrain.storage.faults import StoreFault, hadoop_fault, login_name
from sparktrain.storage.store import CHUNK_BYTES, FileStatus, Store

logger = logging.getLogger(__name__)

# The clients whose overwriting rename is one operation of the name node. Hadoop's generic one, which
# FileContext also uses for WebHDFS and object stores, deletes the target first.
_ATOMIC_CLIENTS = (
    "org.apache.hadoop.hdfs.DistributedFileSystem",
    "org.apache.hadoop.hdfs.web.WebHdfsFileSystem",
)
_RUNNABLE = "java.lang.Runnable"
_ABORTABLE = "fs.capability.outputstream.abortable"  # S3A's: nothing shows until the stream is closed.
SHUTDOWN_PRIORITY = 20  # Between Spark's hook, which stops the context, and Hadoop's, which closes the stores.
SHUTDOWN_SECONDS, LAST_WORDS_SECONDS = 600, 3.0


def _jvm_errors() -> tuple[type[Exception], ...]:
    """What a call into the JVM raises if Java throws, or if the JVM is gone."""
    from py4j.protocol import Py4JError
    from pyspark.errors import PySparkException  # Once a session exists, some Java exceptions become these.

    return Py4JError, PySparkException, ConnectionError


def jvm_property(name: str, default: str) -> str:
    """A system property of Spark's JVM, if that is running."""
    if (jvm := spark_private.jvm()) is not None:
        with contextlib.suppress(*_jvm_errors()):
            return jvm.java.lang.System.getProperty(name, default)
    return default


@contextlib.contextmanager
def shutdown_delayed() -> Iterator[None]:
    """If the JVM is told to end meanwhile, as by SIGTERM to spark-submit, it keeps its stores open for the block.

    Its shutdown hook reads from a pipe, and so returns when the block closes that, or when this process dies.
    """
    with contextlib.ExitStack() as undo:
        if (jvm := spark_private.jvm()) is not None:
            with contextlib.suppress(OSError, *_jvm_errors()), tempfile.TemporaryDirectory() as folder:
                os.mkfifo(path := os.path.join(folder, "pipe"))
                own_end = undo.enter_context(open(path, "r+b", buffering=0))
                stream = jvm.java.io.FileInputStream(path)
                hook = jvm.java.beans.EventHandler.create(jvm.java.lang.Class.forName(_RUNNABLE), stream, "read")
                hooks = jvm.org.apache.hadoop.util.ShutdownHookManager.get()
                hooks.addShutdownHook(
                    hook, SHUTDOWN_PRIORITY, SHUTDOWN_SECONDS, jvm.java.util.concurrent.TimeUnit.SECONDS
                )
                undo.callback(_remove_hook, hooks, hook, stream, own_end.fileno())
        yield


def _remove_hook(hooks: Any, hook: Any, stream: Any, own_end: int) -> None:
    try:
        hooks.removeShutdownHook(hook)
        stream.close()
    except _jvm_errors():  # It is shutting down. What this process prints passes through it, and so will the error.
        closing = threading.Timer(LAST_WORDS_SECONDS, os.close, [os.dup(own_end)])
        closing.daemon = True
        closing.start()


def spark_speaks_webhdfs() -> bool:
    """Whether Spark is running, with a WebHDFS client that works."""
    if spark_private.active_context() is None:
        return False
    # Hadoop 3.5.0's client jars, which PySpark 4.3 ships, lack the JAX-RS implementation that the
    # client needs to read any reply. A Hadoop that is not shaded has no such class, and no such gap.
    try:
        with contextlib.suppress(TypeError):  # py4j takes an unknown class for a package
            spark_private.jvm().org.apache.hadoop.shaded.javax.ws.rs.core.MediaType.valueOf("application/json")
    except _jvm_errors():
        return False
    return True


class HadoopStore(Store):
    """A store behind Spark's JVM. It must be made and used on one thread, which py4j pairs with one of the JVM."""

    def __init__(self, address: ParsedUri, watch: Watch) -> None:
        self._address = address
        self._watch = watch
        self._gateway = _gateway()
        self._jvm = self._gateway.jvm
        self._user = login_name()
        watch.tick()
        with self._java_errors():
            if _threads_are_paired(self._gateway):
                watch.unblock = self._jvm.java.lang.Thread.currentThread().interrupt
            self._configuration = self._hadoop_configuration()
            login = self._jvm.org.apache.hadoop.security.UserGroupInformation.getCurrentUser()
            self._user = login.getShortUserName()
            # Hadoop caches this object and shares it with Spark, so it is never closed.
            self._fs = self._path("/").getFileSystem(self._configuration)

    def stat(self, path: str) -> FileStatus | None:
        from py4j.protocol import Py4JJavaError

        with self._java_errors():
            try:
                status = self._fs.getFileStatus(self._path(path))
            except Py4JJavaError as error:
                if self._is_a(error.java_exception, "java.io.FileNotFoundException"):
                    return None
                raise
            return FileStatus(status.isDirectory(), status.getLen(), status.getPermission().toShort())

    def names(self, folder: str) -> list[str]:
        names = []
        with self._java_errors():
            entries = self._fs.listStatusIterator(self._path(folder))
            while entries.hasNext():
                names.append(entries.next().getPath().getName())
                self._watch.tick()
        return names

    def make_folders(self, folder: str) -> None:
        with self._java_errors():
            self._fs.mkdirs(self._path(folder))

    def upload(self, source: Path, path: str, mode: int | None = None) -> None:
        with (
            self._java_errors(),
            _closing(self._jvm.java.io.FileInputStream(str(source))) as reader,
            _closing(self._create(self._path(path), mode)) as writer,
        ):
            size = self._copy(reader, writer)
            # An object store's client may do all its uploading in close().
            self._watch.tick(unseen_bytes=0 if self._is_hdfs(self._fs) else size)
        if mode is not None:  # The umask may have narrowed it. Over WebHDFS the file exists only now.
            with contextlib.suppress(StoreFault), self._java_errors():
                self._fs.setPermission(self._path(path), self._permission(mode))

    def _create(self, path: Any, mode: int | None) -> Any:
        if mode is None:
            return self._fs.create(path, False)
        layout = self._fs.getDefaultReplication(path), self._fs.getDefaultBlockSize(path)
        return self._fs.create(path, self._permission(mode), False, CHUNK_BYTES, *layout, None)

    def _permission(self, mode: int) -> Any:
        return self._jvm.org.apache.hadoop.fs.permission.FsPermission(f"{mode & 0o777:03o}")

    def put(self, source: Path, path: str) -> bool:
        with self._java_errors():
            if not self._fs.hasPathCapability(self._path(path), _ABORTABLE):
                return False
            with _closing(self._jvm.java.io.FileInputStream(str(source))) as reader:
                writer = self._fs.create(self._path(path), True)
                try:
                    self._watch.tick(unseen_bytes=self._copy(reader, writer))
                except BaseException:
                    with contextlib.suppress(*_jvm_errors()):
                        writer.abort()  # Closing it would publish the part that was written.
                    raise
                writer.close()
            return True

    def download(self, path: str, target: Path) -> None:
        with (
            self._java_errors(),
            _closing(self._fs.open(self._path(path))) as reader,
            _closing(self._jvm.java.io.FileOutputStream(str(target))) as writer,
        ):
            self._copy(reader, writer)

    def replace(self, source: str, target: str) -> bool:
        with self._java_errors():
            fs, old, new = self._fs, self._path(source), self._path(target)
            if self._address.scheme == "viewfs":  # a mount table, usually over HDFS
                old = fs.resolvePath(old)
                new = self._jvm.org.apache.hadoop.fs.Path(old.getParent(), posixpath.basename(target))
                fs = old.getFileSystem(self._configuration)
            if not self._is_hdfs(fs):
                return False
            rename = getattr(self._jvm, "org.apache.hadoop.fs.Options$Rename")
            options = self._gateway.new_array(rename, 1)
            options[0] = rename.OVERWRITE
            self._watch.tick()
            fs.rename(old, new, options)
            # An HttpFS gateway ignores the option, and the client ignores the refusal that follows.
            return not fs.exists(old)

    def rename(self, source: str, target: str) -> None:
        with self._java_errors():
            if not self._fs.rename(self._path(source), self._path(target)):
                raise hadoop_fault("", f"the store refused to rename {source} to {target}", self._user)

    def delete(self, path: str) -> None:
        with self._java_errors():
            if not self._fs.delete(self._path(path), False) and self._fs.exists(self._path(path)):
                raise hadoop_fault("", f"the store refused to delete {path}", self._user)

    def _copy(self, reader: Any, writer: Any) -> int:
        # The bytes stay in the JVM, as py4j would encode them as text. Python only counts the chunks.
        copy = self._jvm.org.apache.commons.io.IOUtils.copyLarge
        total = 0
        while copied := copy(reader, writer, 0, CHUNK_BYTES):
            total += copied
            self._watch.tick()
        return total

    def _hadoop_configuration(self) -> Any:
        if (context := spark_private.active_context()) is not None:
            own = spark_private.hadoop_configuration(spark_private.session_of(context))
            return spark_private.java_context(context).hadoopConfiguration() if own is None else own
        spark = self._jvm.org.apache.spark
        return spark.deploy.SparkHadoopUtil.get().newConfiguration(spark.SparkConf())

    def _path(self, path: str) -> Any:
        address = self._address
        login = f"{address.user}:{address.password}" if address.password else address.user
        authority = "@".join(filter(None, (login, *address.hosts)))
        return self._jvm.org.apache.hadoop.fs.Path(address.scheme, authority or None, path)

    def _is_hdfs(self, fs: Any) -> bool:
        return any(self._is_a(fs, client) for client in _ATOMIC_CLIENTS)

    def _is_a(self, instance: Any, java_class: str) -> bool:
        from py4j.java_gateway import is_instance_of

        return bool(is_instance_of(self._gateway, instance, java_class))

    @contextlib.contextmanager
    def _java_errors(self) -> Iterator[None]:
        try:
            yield
        except _jvm_errors() as error:
            text = self._address.without_secrets(str(error))
            thrown = getattr(error, "java_exception", None) or getattr(error, "_origin", None)
            if thrown is None:
                cause = text.partition("\n")[0]
                raise StoreFault(f"Spark's JVM failed: {cause}", "See the driver's log for why.") from None
            self._jvm.java.lang.Thread.interrupted()  # clear the flag, or cleaning up would fail too
            logger.debug("Hadoop's client failed: %s", text)
            message = self._address.without_secrets(thrown.getMessage() or "")
            raise hadoop_fault(thrown.getClass().getName(), message, self._user, self._address.scheme) from None


def _gateway() -> Any:
    """Start the JVM if need be, but no SparkContext: the choice of master stays with the user."""
    try:
        return spark_private.gateway()
    except (Exception, SystemExit) as error:  # PySpark exits if it cannot find its jars
        raise StoreFault(
            f"Spark's JVM did not start: {error}",
            "Install PySpark and Java 17 or later (or set JAVA_HOME). A webhdfs:// URI needs neither.",
        ) from None


def _threads_are_paired(gateway: Any) -> bool:
    """Whether each thread has its own in the JVM. Under PYSPARK_PIN_THREAD=false an interrupt could hit any call."""
    from py4j.clientserver import ClientServer

    return isinstance(gateway, ClientServer)


@contextlib.contextmanager
def _closing(stream: Any) -> Iterator[Any]:
    """Like `contextlib.closing`, but a failure to close does not hide the failure before it."""
    try:
        yield stream
    except BaseException:
        with contextlib.suppress(*_jvm_errors()):
            stream.close()
        raise
    stream.close()
