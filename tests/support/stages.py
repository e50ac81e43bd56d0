"""For the tests of the Spark ML stages."""

# A value other than the default, for every Param but the model.
UNUSUAL = {
    "tableMemory": "16g",
    "featuresCol": "größe.x",
    "labelCol": "y",
    "weightCol": "w",
    "predictionCol": "guess",
    "probabilityCol": "odds",
    "rawPredictionCol": "",
    "handleInvalid": "keep",
    "outputType": "probabilities",
    "device": "cpu",
    "epochs": 7,
    "stepsPerEpoch": 12,
    "validationIndicatorCol": "held",
    "earlyStoppingPatience": 9,
    "batchSize": 16,
    "numWorkers": 2,
    "numServers": 3,
    "optimizer": "adagrad",
    "mode": "synchronous",
    "frequency": 5,
    "scaleLearningRate": False,
    "scheduleSteps": "run",
    "compression": "int8",
    "host": "127.0.0.1",
    "port": "41000-41999",
    "tls": True,
    "seed": 2**62 + 1,
    "verbose": True,
}


def capitalized(name):
    return name[0].upper() + name[1:]


def settings_of(stage):
    """All that a save must keep, less the Keras model."""
    params = {
        param.name: (stage.isSet(param), value)
        for param, value in stage.extractParamMap().items()
        if param.name != "model"
    }
    return type(stage), stage.uid, params
