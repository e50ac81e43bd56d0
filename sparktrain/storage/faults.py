"""From what a file system reports to a cause and a remedy."""

import errno
import getpass
import os
import re
import textwrap

CHECK_PATH = "Check the path."
CHECK_NAME_NODE = "Check the host and port, and that the name node is running and reachable from here."
CHECK_DATA_NODES = (
    "Files are sent straight to and from the data nodes: check that they are running and have space, "
    "and that this machine can resolve their names and reach their ports."
)
_FILE_IN_PATH = "A part of the path is a file; choose another path."
_ADD_CONNECTOR = "Check the scheme. A store other than HDFS needs its connector in spark.jars.packages."

# Hadoop wraps and re-wraps its exceptions, so these patterns are looked for in class names and messages alike.
# A local error gives its errno's name. The first match wins: HDFS reports a file in a path as a denied permission.
_REMEDIES = {
    "ParentNotDirectory|is not a directory|^ENOTDIR|^EEXIST": _FILE_IN_PATH,
    "GSSException|InvalidToken|[Aa]uthenticat": (
        "Log in with kinit and use an hdfs:// URI, or add ?delegation=TOKEN to a webhdfs:// one. "
        "For a long job, give spark-submit --principal and --keytab."
    ),
    "AccessControlException|AccessDenied|Permission denied|^EACCES|^EPERM": (
        "Give user {user!r} access to it, or choose another location."
    ),
    "QuotaExceeded|No space left|^ENOSPC|^EDQUOT": "Free some space, or choose another location.",
    "^EROFS": "Choose a location that can be written to.",
    "SafeMode|safe mode": "Wait until the name node has left safe mode.",
    "Standby": "Name the active name node, the name service, or in a webhdfs:// URI all name nodes.",
    "Incomplete HDFS URI": "Write hdfs://HOST:PORT/PATH, or point HADOOP_CONF_DIR at the cluster's files.",
    "UnsupportedFileSystem|ClassNotFound|NoClassDefFound": _ADD_CONNECTOR,
    "BlockMissing|datanode|could only be written": CHECK_DATA_NODES,
    "RPC response": "Check the port: hdfs:// takes the name node's RPC port, webhdfs:// its HTTP port.",
    "UnknownHost|ConnectException|Timeout|NoRouteToHost|EOFException": CHECK_NAME_NODE,
    "FileNotFound|Invalid path|not a valid DFS filename": CHECK_PATH,
}
# By scheme: what holds the files, and the prefix of its settings.
_OBJECT_STORES = {
    "s3a": ("bucket", "fs.s3a"),
    "s3": ("bucket", "fs.s3"),
    "gs": ("bucket", "fs.gs"),
    **dict.fromkeys(("abfs", "abfss", "wasb", "wasbs"), ("container", "fs.azure")),
}
_OBJECT_REMEDIES = {
    "ParentNotDirectory|is not a directory|FileAlreadyExists": _FILE_IN_PATH,
    "UnsupportedFileSystem|ClassNotFound|NoClassDefFound": _ADD_CONNECTOR,
    "UnknownStore|NoSuchBucket|does not exist": "Check the name of the {holder}, and the endpoint in {prefix}.*.",
    "AccessDenied|Auth|[Cc]redentials|Forbidden|403": (
        "Check the credentials in the session's {prefix}.* settings, and that they give access to this {holder}."
    ),
    "UnknownHost|Connect|Timeout|NoRouteToHost": "Check the endpoint in {prefix}.*, and that it is reachable.",
    "FileNotFound": CHECK_PATH,
}


class StoreFault(Exception):
    """A failure that does not yet name the URI or what was being done to it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause.rstrip('.')}.\n{remedy}")


def hadoop_fault(kind: str, message: str, user: str, scheme: str = "hdfs") -> StoreFault:
    """The fault for a Java exception. `kind` is its class name; its `message` may hold a whole stack trace."""
    first_line = message.strip().partition("\n")[0]
    summary = textwrap.shorten(first_line.partition("For more details see")[0].rstrip("; "), 400)
    cause = f"{kind.rpartition('.')[2]}: {summary}" if kind else summary
    holder, prefix = _OBJECT_STORES.get(scheme, (None, None))
    remedy = _remedy(_OBJECT_REMEDIES if holder else _REMEDIES, f"{kind} {first_line}")
    remedy = remedy or "Check the URI, and the logs of the file system."
    return StoreFault(cause, remedy.format(user=user, holder=holder, prefix=prefix))


def local_fault(error: OSError) -> StoreFault:
    cause = (error.strerror or str(error)) + (f" ({error.filename})" if error.filename else "")
    remedy = _remedy(_REMEDIES, errno.errorcode.get(error.errno or 0, "")) or CHECK_PATH
    return StoreFault(cause, remedy.format(user=login_name()))


def _remedy(remedies: dict[str, str], text: str) -> str | None:
    return next((remedy for pattern, remedy in remedies.items() if re.search(pattern, text)), None)


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        return str(os.getuid())
