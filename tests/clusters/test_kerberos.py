"""A real KDC, and an HDFS that lets in nobody else."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.lib.yarn_conf import write
from tests.support import drivers
from tests.support.hdfs import run_script
from tests.support.nodes import free_port

REALM = "EXAMPLE.TEST"
SERVICE = f"hadoop/localhost@{REALM}"
KRB5 = """
[libdefaults]
default_realm = {realm}
dns_lookup_kdc = false
dns_lookup_realm = false
dns_canonicalize_hostname = false
rdns = false
udp_preference_limit = 1
[realms]
{realm} = {{
  kdc = 127.0.0.1:{port}
  kdc_listen = 127.0.0.1:{port}
  kdc_tcp_listen = 127.0.0.1:{port}
  database_name = {folder}/principals
  key_stash_file = {folder}/stash
}}
"""


def tool(name):
    return next(Path(os.environ["SPARKTRAIN_TEST_TOOLS"]).glob(f"*bin/{name}"))


def configure_hdfs(folder):
    (conf := folder / "conf").mkdir()
    write(conf / "core-site.xml", "hadoop.security.", {"authentication": "kerberos"})
    settings = {
        "ignore.secure.ports.for.testing": "true",
        "dfs.data.transfer.protection": "authentication",
        "dfs.block.access.token.enable": "true",
        "dfs.replication": 1,
    }
    for node in ("namenode", "datanode"):
        settings |= {f"dfs.{node}.kerberos.principal": SERVICE, f"dfs.{node}.keytab.file": folder / "keytab"}
    web = {"principal": SERVICE, "keytab": folder / "keytab"}
    settings |= {f"dfs.web.authentication.kerberos.{name}": value for name, value in web.items()}
    write(conf / "hdfs-site.xml", "", settings)


@pytest.fixture(scope="module")
def secure_hdfs(tmp_path_factory):
    """Its URI. The environment leads to it, and has no ticket."""
    folder = tmp_path_factory.mktemp("kerberos")
    (krb5 := folder / "krb5.conf").write_text(KRB5.format(realm=REALM, port=free_port(), folder=folder))
    configure_hdfs(folder)
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as undo:
        java = f"{os.environ['JAVA_TOOL_OPTIONS']} -Djava.security.krb5.conf={krb5}"
        variables = {"KRB5_CONFIG": krb5, "KRB5_KDC_PROFILE": krb5, "KRB5CCNAME": folder / "no-ticket"}
        for name, value in (variables | {"JAVA_TOOL_OPTIONS": java, "HADOOP_CONF_DIR": folder / "conf"}).items():
            patch.setenv(name, str(value))
        drivers.run([tool("kdb5_util"), "create", "-s", "-P", "master"], folder / "log")
        for query in (f"addprinc -randkey {SERVICE}", f"ktadd -k {folder}/keytab {SERVICE}"):
            drivers.run([tool("kadmin.local"), "-q", query], folder / "log")
        undo.enter_context(drivers.started([tool("krb5kdc"), "-n"], folder / "log"))
        undo.callback(run_script, "stop", folder)
        yield run_script("start", folder)[0]


def test_output_checkpoints_resume_and_pipelines(secure_hdfs, tmp_path):
    keytab = Path(os.environ["KRB5_CONFIG"]).with_name("keytab")
    env = drivers.variables(tmp_path, KRB5CCNAME=tmp_path / "ticket", PYTHONPATH=drivers.ROOT)
    drivers.run([tool("kinit"), "-kt", keytab, SERVICE], tmp_path / "kinit.log", env=env)

    script = Path(__file__).with_name("round_trip.py")
    assert "going on" in drivers.run([sys.executable, script, f"{secure_hdfs}/trip"], tmp_path / "log", env=env)


def test_with_no_ticket_the_remedy_is_kinit(secure_hdfs):
    program = f"from sparktrain.storage import locate; locate('{secure_hdfs}/m.keras').check_writable()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)

    assert "Log in with kinit" in result.stderr
