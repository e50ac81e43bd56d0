import importlib.util
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest

from sparktrain.storage import locate
from tests.support.relay import wait_until


@dataclass
class Call:
    arguments: list[str]
    env: dict[str, str]

    def last(self, option):
        return [value for name, value in pairwise(self.arguments) if name == option][-1]

    @property
    def properties(self):
        text = Path(self.last("--properties-file")).read_text()
        return dict(re.findall(r"^(spark\.[^\s=]+)[\s=]+(.*)$", text, re.MULTILINE))


@pytest.fixture
def submit(clone):
    """Runs scripts/submit against a Spark whose spark-submit reports how it was called."""
    home = clone.cwd / "site spark"
    report = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    clone.fake(home / "bin/spark-submit", f"exec '{sys.executable}' -c '{report}' \"$@\"")
    clone.fake(clone.bin / "java", "")
    clone.fake(clone.bin / "python3", f"exec '{sys.executable}' \"$@\"")
    clone.env.update(SPARK_HOME=str(home), PYTHONPATH=str(clone.root))

    def run(*arguments):
        result = clone.run("submit", *arguments)
        assert result.returncode == 0, result.stderr
        return Call(*json.loads(result.stdout))

    return run


def test_by_default_the_job_runs_on_loopback_in_the_active_environment(clone, submit):
    call = submit("my app.py", "--master", "an argument of the app")

    assert call.arguments[2:] == ["my app.py", "--master", "an argument of the app"]
    assert call.properties["spark.master"] == "local[*,2]"
    assert call.properties["spark.pyspark.driver.python"] == sys.executable
    assert call.properties["spark.pyspark.python"] == sys.executable
    assert call.env["SPARK_LOCAL_IP"] == "127.0.0.1"
    assert call.env["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    assert not (clone.root / ".venv").exists()


@pytest.mark.parametrize("options", [["--master", "yarn"], ["--master=yarn"], ["-c", "spark.master=yarn"]])
def test_the_users_master_wins_and_its_executors_keep_their_own_python(submit, options):
    call = submit(*options, "app.py")

    assert "yarn" in call.arguments[3]
    assert "spark.pyspark.python" not in call.properties
    assert "SPARK_LOCAL_IP" not in call.env


def test_site_defaults_then_conf_file_then_the_users_properties(clone, submit):
    site = Path(clone.env["SPARK_HOME"]) / "conf"
    site.mkdir()
    (site / "spark-defaults.conf").write_text("spark.yarn.queue ml\nspark.task.cpus 9")
    (clone.cwd / "mine").write_text("spark.executor.instances 40")

    call = submit("--conf-file", "yarn-client", "--properties-file", "mine", "app.py")

    assert call.properties["spark.yarn.queue"] == "ml"
    assert call.properties["spark.task.cpus"] == "4"
    assert call.properties["spark.executor.instances"] == "40"
    assert Path(call.last("--properties-file")).stat().st_mode & 0o077 == 0


def test_a_driver_on_the_cluster_gets_the_package_beside_the_users_files(submit):
    call = submit("--conf-file", "yarn-cluster-gpu", "--py-files", "mine.py", "--files", "data.txt", "app.py")

    mine, package = call.last("--py-files").split(",")
    program = f"import sys; sys.path.insert(0, {package!r}); import sparktrain.errors as e; print(e.__file__)"
    assert subprocess.check_output([sys.executable, "-S", "-c", program], text=True).startswith(package)
    assert mine == "mine.py"
    assert [Path(file).name for file in call.last("--files").split(",")] == ["data.txt", "discover-gpus.sh"]
    assert "spark.pyspark.driver.python" not in call.properties


@pytest.mark.parametrize("command", [["sparktrain", "train"], ["train"]])
def test_the_train_command_is_an_app(clone, submit, command):
    call = submit(*command, "--config", "my job.toml")

    assert call.arguments[2:] == [str(clone.root / "scripts/lib/run_sparktrain.py"), "train", "--config", "my job.toml"]


@pytest.mark.parametrize(
    ("flags", "sent", "model"),
    [
        ([], ["my/model.py"], "model.py:build"),
        (["--model=my/start.keras"], ["my/start.keras"], "start.keras"),
        (["--model", "hdfs:///start.keras"], [], "hdfs:///start.keras"),
    ],
)
def test_a_driver_on_the_cluster_gets_the_config_and_the_model(clone, submit, flags, sent, model):
    (clone.cwd / "my").mkdir()
    (clone.cwd / "my/job.toml").write_text('# model = "old.keras"\r\nmodel = "my/model.py:build"\r\n')
    (clone.cwd / "my/model.py").touch()
    (clone.cwd / "my/start.keras").touch()

    call = submit("--conf-file", "yarn-cluster-gpu", "--files", "mine", "train", "--config", "my/job.toml", *flags)

    assert call.last("--files").split(",") == ["mine", "my/job.toml", *sent, str(clone.root / "conf/discover-gpus.sh")]
    assert (call.last("--config"), call.last("--model")) == ("job.toml", model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_config_is_read_as_toml(clone, submit, encoding):
    (clone.cwd / "job.toml").write_text(""""model" = "ada's.keras"\n[features]\ntoken-file = "a column"\n""", encoding)
    (clone.cwd / "ada's.keras").touch()
    (clone.cwd / "a column").touch()

    call = submit("--conf-file", "yarn-cluster", "train", "--config", "job.toml")

    assert call.last("--files") == "job.toml,ada's.keras"


def test_a_config_that_is_not_toml_is_not_submitted(clone, submit):
    (clone.cwd / "job.toml").write_text("model = start.keras")

    result = clone.run("submit", "--conf-file", "yarn-cluster", "train", "--config", "job.toml")

    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"job.toml is not valid TOML: .*line 1.*\n", result.stderr)


def test_a_driver_on_the_cluster_gets_the_settings_and_the_token_only_as_a_file(clone, submit):
    secret = "sesame-1234"
    clone.env.update(SPARKTRAIN_IDLE_SECONDS="77", KERAS_BACKEND="jax", SPARKTRAIN_TOKEN=secret, TMPDIR=str(clone.cwd))

    call = submit("--conf-file", "yarn-cluster", "train")

    for prefix in ("spark.yarn.appMasterEnv", "spark.kubernetes.driverEnv"):
        assert call.properties[f"{prefix}.SPARKTRAIN_IDLE_SECONDS"] == "77"
        assert call.properties[f"{prefix}.KERAS_BACKEND"] == "jax"
    assert secret not in repr([call.arguments, call.properties])
    assert Path(call.last("--files")).name == call.last("--token-file")
    wait_until(lambda: not Path(call.last("--files")).parent.exists())


def test_the_tls_key_is_never_sent_and_a_path_of_the_drivers_is_left_alone(clone, submit):
    for name in ("cert.pem", "key.pem"):
        (clone.cwd / name).touch()
    command = ["--conf-file", "yarn-cluster", "train", "--tls-cert", "cert.pem", "--token-file", "/mounted/token"]

    call = submit(*command, "--tls-key", str(clone.cwd / "key.pem"))

    assert Path(call.last("--files")).name == call.last("--tls-cert") == "sparktrain-tls-cert"
    assert (call.last("--tls-key"), call.last("--token-file")) == (str(clone.cwd / "key.pem"), "/mounted/token")
    refused = clone.run("submit", *command, "--tls-key", "key.pem")
    assert (refused.returncode, "every executor would get it" in refused.stderr) == (1, True)


def test_a_platforms_spark_submit_on_the_path_is_used(clone, submit):
    home = Path(clone.env.pop("SPARK_HOME"))
    (home / "jars").mkdir()
    (home / "conf").mkdir()
    (home / "conf/spark-defaults.conf").write_text("spark.yarn.queue ml")
    (clone.bin / "spark-submit").symlink_to(home / "bin/spark-submit")

    assert submit("app.py").properties["spark.yarn.queue"] == "ml"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Usage"),
        (["--master"], "--master needs a value"),
        (["--conf-file", "yarn", "app.py"], "one of: .*yarn-client"),
        (["--conf-file", "standalone", "app.py"], "pass --master"),
        (["--properties-file", "nowhere", "app.py"], "Cannot read"),
    ],
)
def test_a_mistake_gets_one_line(clone, arguments, message):
    result = clone.run("submit", *arguments)

    assert result.returncode == 1
    assert re.fullmatch(f".*{message}.*\n", result.stderr)


APP = """
import sys
from pathlib import Path
from pyspark import SparkContext
from sparktrain.storage import locate

with SparkContext() as context:
    Path("python").write_text(context.parallelize([0], 1).map(lambda _: sys.executable).first())
    locate(sys.argv[1]).publish(Path("python"))
"""


@pytest.mark.slow
def test_a_local_cluster_runs_and_saves_to_hdfs_with_no_hadoop_install(clone, hdfs):
    (clone.cwd / "app.py").write_text(APP)
    clone.fake(clone.bin / "python3", f"exec '{sys.executable}' \"$@\"")
    installed = Path(importlib.util.find_spec("pyspark").origin).parent
    work_before = set(installed.glob("work/*"))

    result = clone.run(
        "submit",
        *("--master", "local-cluster[1,1,1024]", "--conf", "spark.ui.enabled=false"),
        *("app.py", f"{hdfs.uri}/submitted"),
        PYTHONPATH=str(clone.root),
        JAVA_TOOL_OPTIONS=os.environ["JAVA_TOOL_OPTIONS"],
    )

    assert result.returncode == 0, result.stderr[-3000:]
    locate(f"{hdfs.web_uri}/submitted").fetch(clone.cwd / "fetched")
    assert (clone.cwd / "fetched").read_text() == sys.executable
    assert set(installed.glob("work/*")) == work_before
    assert list(clone.root.glob(".local/spark-home/*/work/app-*"))
