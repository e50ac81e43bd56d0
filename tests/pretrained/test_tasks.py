"""keras-hub's tasks, with tiny backbones but for one real preset. end_to_end/test_keras_hub.py runs these."""

import sys

import keras
import keras_hub
import numpy as np
import pytest
from keras_hub import models

from sparktrain import SparkModel
from sparktrain.errors import DataError, ModelError
from sparktrain.ml import KerasEstimator
from sparktrain.model.packing.serialized import SerializedModel
from tests.support import drivers
from tests.support.twins import BATCH, EPOCHS, ROWS, Case, integers

WORDS = ["good", "bad", "fine", "day", "night"]
TEXTS = [" ".join(WORDS[at] for at in row[: 1 + number % 4]) for number, row in enumerate(integers(5, 4))]
CLASSES, PICTURES = integers(2), integers(256, 6, 6, 3).astype("int32")
IN_ORDER = {"epochs": EPOCHS, "batch_size": BATCH, "shuffle": False, "verbose": 0}
TINY = {
    "num_layers": 1,
    "num_heads": 2,
    "hidden_dim": 8,
    "intermediate_dim": 8,
    "max_sequence_length": 12,
    "dropout": 0,
}


def text_classifier(*, lora=False):
    tokenizer = models.BertTokenizer(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    preprocessor = models.BertTextClassifierPreprocessor(tokenizer, sequence_length=12)
    task = models.BertTextClassifier(models.BertBackbone(10, **TINY), 2, preprocessor, dropout=0)
    if lora:
        task.backbone.enable_lora(2)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    task.compile(keras.optimizers.SGD(0.01), loss, loss_weights=10.0, metrics=["accuracy"], jit_compile=False)
    return task


def image_classifier():
    backbone = models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    converter = keras_hub.layers.ResNetImageConverter(image_size=(16, 16), scale=1 / 255)
    task = models.ResNetImageClassifier(backbone, 2, models.ResNetImageClassifierPreprocessor(converter))
    task.compile(keras.optimizers.SGD(0.05), jit_compile=False)
    return task


def language_model():
    letters = ["!", "<|endoftext|>", "Ġ", *sorted(set("".join(WORDS))), "oo"]
    tokenizer = models.GPT2Tokenizer({one: at for at, one in enumerate(letters)}, ["o o"])
    preprocessor = models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=12)
    task = models.GPT2CausalLM(models.GPT2Backbone(len(letters), **TINY), preprocessor)
    task.backbone.enable_lora(2)
    task.compile(keras.optimizers.Adam(0.05), jit_compile=False)
    return task


TASKS = {
    "text": (text_classifier, TEXTS, CLASSES, "features string, label int"),
    "text with LoRA": (lambda: text_classifier(lora=True), TEXTS, CLASSES, "features string, label int"),
    "pictures": (image_classifier, PICTURES, CLASSES, "features array<array<array<int>>>, label int"),
    "a language model with LoRA": (language_model, TEXTS, None, "features string"),
}


def frame_of(spark, schema, *columns):
    rows = zip(*(np.asarray(one).tolist() for one in columns if one is not None), strict=True)
    return spark.createDataFrame(spark.sparkContext.parallelize(list(rows), 1), schema)


@pytest.mark.parametrize("name", TASKS)
def test_a_task_takes_its_raw_column_and_does_as_in_keras(spark, name, tmp_path):
    build, x, y, schema = TASKS[name]
    case, frame = Case(build, x, y, tolerance=1e-3), frame_of(spark, schema, x, y)
    ours, theirs = SparkModel(case.model(), num_workers=1), case.model()
    history = ours.fit(frame, validation_data=frame, output=tmp_path / "task.keras", **IN_ORDER).history
    expected = theirs.fit(x, y, validation_data=(x,) if y is None else (x, y), **IN_ORDER).history
    assert expected["loss"][0] != expected["loss"][-1]
    case.same_training(ours.model, history, theirs, expected)
    assert ours.evaluate(frame) == pytest.approx(theirs.evaluate(x, y, verbose=0, return_dict=True), rel=1e-3)

    predictions = theirs.predict(x, verbose=0)
    case.same(np.array([row.prediction for row in ours.predict(frame).collect()]), predictions, "on Spark")
    case.same(ours.predict(x), predictions, "on arrays")
    case.same(keras.saving.load_model(tmp_path / "task.keras").predict(x, verbose=0), predictions, "from the file")


def test_pairs_of_sentences_come_as_two_columns_or_a_tuple(spark):
    case, pairs = Case(text_classifier, TEXTS), (TEXTS, TEXTS[::-1])
    theirs = case.model()
    expected = theirs.fit(pairs, CLASSES, class_weight={0: 2.0, 1: 0.5}, **IN_ORDER).history
    frame = frame_of(spark, "a string, b string, label int", *pairs, CLASSES)
    for columns, data in ((["a", "b"], [frame]), ("features", [pairs, CLASSES])):
        ours = SparkModel(case.model(), num_workers=1, features_col=columns)
        history = ours.fit(*data, class_weight={0: 2.0, 1: 0.5}, **IN_ORDER).history
        case.same_training(ours.model, history, theirs, expected)


def test_a_second_fit_goes_on_from_the_adapters_and_a_third_trains_everything(spark):
    case, rdd = Case(language_model, TEXTS, tolerance=1e-3), spark.sparkContext.parallelize(TEXTS, 1)
    ours, theirs = SparkModel(case.model(), num_workers=1), case.model()
    for unfrozen in (False, False, True):
        for model in (ours.model, theirs):
            for layer in model.backbone.layers if unfrozen else ():
                layer.trainable = True
            model.compile(keras.optimizers.SGD(0.5), jit_compile=False)
        case.same_training(ours.model, ours.fit(rdd, **IN_ORDER).history, theirs, theirs.fit(TEXTS, **IN_ORDER).history)
    assert len(ours.model.trainable_weights) > 20


def test_pictures_of_several_heights_are_not_padded_and_a_transform_comes_first():
    task, rows = image_classifier(), [picture[: 4 + number % 3] for number, picture in enumerate(PICTURES)]
    expected = np.concatenate([task.predict(255 - row[None], verbose=0) for row in rows])
    np.testing.assert_allclose(SparkModel(task, transform=lambda batch: 255 - batch).predict(rows), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "change", "words"),
    [
        (text_classifier, lambda it: setattr(it, "sequence_length", 6), "sequence_length is 12 there and 6 here"),
        (text_classifier, lambda it: it.tokenizer.set_vocabulary(it.tokenizer.vocabulary[::-1]), "vocabulary 1 is 10"),
        (language_model, lambda it: it.tokenizer.merges.append("o oo"), "vocabulary 1"),
        (image_classifier, lambda it: setattr(it, "image_size", (8, 8)), "image_size is 16, 16 there and 8, 8 here"),
    ],
)
def test_a_function_must_give_the_drivers_preprocessor(build, change, words):
    spark_model = SparkModel(build)
    spark_model.predict(PICTURES if build is image_classifier else TEXTS)
    SerializedModel.pack(spark_model.model).unpack()
    change(spark_model.model.preprocessor)
    with pytest.raises(ModelError, match=f"the preprocessor's .*{words}"):
        SerializedModel.pack(spark_model.model).unpack()


def test_a_preprocessor_of_the_users_keeps_its_attributes():
    class Prefixing(models.BertTextClassifierPreprocessor):
        def __init__(self, *arguments, prefix="", **options):
            super().__init__(*arguments, **options)
            self.prefix = prefix

    preprocessor = Prefixing(text_classifier().preprocessor.tokenizer, sequence_length=12, prefix="query: ")
    task = models.BertTextClassifier(models.BertBackbone(10, **TINY), 2, preprocessor)
    assert SerializedModel.pack(task).unpack().preprocessor.prefix == "query: "


def test_a_task_is_a_stage_of_spark_ml(spark):
    frame = frame_of(spark, "features string, label int", TEXTS, CLASSES)
    fitted = KerasEstimator(model=text_classifier(lora=True), numWorkers=2).fit(frame)
    assert fitted.history["loss"][0] == pytest.approx(6.93, rel=0.2)  # With the user's weight of the loss.
    found = [row.rawPrediction.toArray() for row in fitted.transform(frame).collect()]
    np.testing.assert_allclose(found, fitted.model.predict(TEXTS, verbose=0), atol=1e-5)


def test_rows_that_do_not_suit_the_task_are_named(spark):
    spark_model = SparkModel(text_classifier())
    with pytest.raises(DataError, match=r"(?s)preprocessor failed.*model\.preprocessor = None"):
        spark_model.fit(np.ones((ROWS, 12), "int32"), CLASSES)
    with pytest.raises(DataError, match="class 2, but the model's classes are 0 to 1"):
        spark_model.fit(frame_of(spark, "features string, label int", TEXTS, CLASSES + 1))
    with pytest.raises(DataError, match=r"needs labels.*label_col"):
        spark_model.fit(frame_of(spark, "features string", TEXTS))


def test_the_example_fine_tunes_a_real_preset_and_its_executors_reach_no_hub(tmp_path):
    (conf := tmp_path / "conf").mkdir()
    (conf / "spark-defaults.conf").write_text(
        f"spark.ui.enabled false\nspark.executorEnv.HF_HUB_OFFLINE 1\nspark.executorEnv.HF_HOME {tmp_path / 'empty'}\n"
    )
    command = [sys.executable, drivers.ROOT / "examples" / "fine_tune.py", "--rows", "1600", "--epochs", "1"]
    variables = drivers.variables(tmp_path, SPARK_CONF_DIR=conf, PYSPARK_PYTHON=sys.executable)
    printed = drivers.run(command, tmp_path / "log", cwd=tmp_path, env=variables)
    assert float(printed.partition("Held-out accuracy: ")[2].partition("%")[0]) > 65  # The larger class has 62%.
    saved = keras.saving.load_model(tmp_path / "reviews.keras")
    praise, blame = keras.ops.softmax(saved.predict(["I love it, the best!", "Stale and bland, sadly."], verbose=0))[
        :, 1
    ]
    assert praise > blame
