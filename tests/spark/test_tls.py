import keras
import pytest
import requests

from sparktrain import SparkModel, certificates
from sparktrain.ml import KerasEstimator
from tests.support import task
from tests.support.relay import kill, servers

pytestmark = pytest.mark.slow


def test_a_fit_keeps_its_certificate_through_the_death_of_its_server(spark, tmp_path, capsys):
    spark_model, versions = SparkModel(task.classifier(), num_workers=2, tls=True), []

    def look(epoch, _logs):
        (certfile := tmp_path / "certificate.pem").write_text(spark_model.certificate)
        with requests.Session() as session:
            session.trust_env, session.headers["Authorization"] = False, f"Bearer {spark_model.token}"
            versions.append(session.get(f"{spark_model.url}/v1/status", verify=certfile, timeout=60).json()["version"])
        if epoch == 1:
            kill(servers())

    assert spark_model.certificate is None
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=look)]
    spark_model.fit(task.frame(spark), epochs=4, callbacks=callbacks, checkpoint_dir=tmp_path / "run", verbose=2)
    assert (task.keeps_up_with_keras(spark_model.model), len(versions), spark_model.report.restores) == (True, 4, 1)
    said = capsys.readouterr().out
    assert "Dashboard: https://" in said
    assert certificates.fingerprint(certificates.der(spark_model.certificate)) in said


def test_an_estimator_saves_the_paths_of_its_own_certificate_and_trains_with_it(spark, tmp_path, capsys):
    own, paths = certificates.make([], "token"), [tmp_path / "cert.pem", tmp_path / "key.pem"]
    for path, text in zip(paths, (own.certificate, own.key), strict=True):
        path.write_text(text)
    KerasEstimator(model=task.classifier(), epochs=4, tls=tuple(paths), verbose=True).save(str(tmp_path / "stage"))
    loaded = KerasEstimator.load(str(tmp_path / "stage"))
    assert loaded.getTls() == list(map(str, paths))
    assert task.keeps_up_with_keras(loaded.fit(task.frame(spark)).model)
    assert certificates.fingerprint(certificates.der(own.certificate)) in capsys.readouterr().out
