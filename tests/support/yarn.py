"""A real YARN for the tests, run by `scripts/yarn`, and jobs that `scripts/submit` sends to it."""

import contextlib
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest

import sparktrain
from sparktrain.storage import locate
from tests.support import drivers, task

COLUMNS = [f"x{number}" for number in range(task.FEATURES)]


@dataclass(frozen=True)
class Yarn:
    folder: Path

    def script(self, command):
        env = {**os.environ, "SPARKTRAIN_YARN_DIR": str(self.folder)}
        result = subprocess.run([drivers.ROOT / "scripts/yarn", command], env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def location(self, path):
        """Through WebHDFS, for which this process needs no Hadoop settings."""
        return locate(f"webhdfs://127.0.0.1:{(self.folder / 'hdfs/ports').read_text().split()[1]}{path}")

    def model(self, path):
        return sparktrain.load(self.location(path).uri).model

    def setting(self, name):
        entries = ElementTree.parse(self.folder / "conf/yarn-site.xml").getroot()
        return next(entry.findtext("value") for entry in entries if entry.findtext("name") == name)

    def processes(self, word=""):
        """The node manager's descendants with this in their command lines."""
        manager, found = psutil.Process(int((self.folder / "nodemanager.pid").read_text().split()[0])), []
        for process in manager.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] if process.name() != "bash" and word in " ".join(process.cmdline()) else []
        return found

    def submitted(self, folder, conf, *arguments, executors=1, **variables):
        options = ["--conf-file", conf, "--num-executors", executors, "--conf", "spark.ui.enabled=false"]
        env = drivers.variables(folder, HADOOP_CONF_DIR=self.folder / "conf", **variables)
        command = [drivers.ROOT / "scripts/submit", *options, *arguments]
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        return drivers.started(command, folder / "terminal.log", cwd=folder, env=env)

    def run(self, folder, conf, *arguments, status=0, **options):
        """Returns what the terminal showed."""
        with self.submitted(folder, conf, *arguments, **options) as process:
            return self.finish(folder, process, status)

    def finish(self, folder, process, status=0):
        process.wait(800)
        shown = (folder / "terminal.log").read_text()
        assert process.returncode == status, shown[-4000:] + self.logs(shown, "stdout")[-4000:]
        return shown

    def logs(self, shown, name="*"):
        """Of all containers of the application that the terminal has `shown`."""
        application = re.search(r"application_\d+_\d+|$", shown)[0] or "none"
        return "".join(file.read_text() for file in sorted(self.folder.glob(f"logs/{application}/*/{name}")))

    def attempts(self, shown):
        application = re.search(r"application_\d+_\d+", shown)[0]
        return len({path.name.split("_")[-2] for path in self.folder.glob(f"logs/{application}/*")})

    def train_command(self, folder, output, label="label"):
        """Puts the rows on HDFS, and the model in `folder`."""
        x, y = task.data()
        header = ",".join([*COLUMNS, "label"])
        np.savetxt(folder / "rows.csv", np.column_stack([x, y]), "%g", ",", header=header, comments="")
        self.location("/rows.csv").publish(folder / "rows.csv")
        task.classifier().save(folder / "start.keras")
        data = ["--data", "hdfs:///rows.csv", "--features", ",".join(COLUMNS), "--label", label]
        return ["sparktrain", "train", "--model", "start.keras", *data, "--epochs", 4, "--output", f"hdfs://{output}"]


@pytest.fixture(scope="module")
def yarn(tmp_path_factory):
    cluster = Yarn(tmp_path_factory.mktemp("yarn"))
    try:
        assert cluster.script("start") == f"{cluster.folder}/conf\n"
        yield cluster
    finally:
        cluster.script("stop")
