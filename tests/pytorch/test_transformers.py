"""Models of transformers on raw text: tiny ones, and the example with a real one."""

import sys

import numpy as np
import peft
import pytest
import torch
import transformers

from examples import fine_tune_transformers
from sparktrain import SparkModel, TorchModel
from sparktrain.storage import locate

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "day", "night"]
TEXTS = [" ".join([*["day"] * (n % 3), WORDS[5 + n % 2], "night"]) for n in range(96)]


def test_the_example_fine_tunes_from_parquet_and_from_pretrained_opens_its_folder(spark, tmp_path, monkeypatch, capsys):
    pairs = [(text, number % 2) for number, text in enumerate(TEXTS)]
    spark.createDataFrame(pairs, "text string, label int").write.parquet(data := str(tmp_path / "data"))
    monkeypatch.setattr(sys, "argv", ["", "--data", data, "--epochs", "3", "--output", str(tmp_path / "model")])
    fine_tune_transformers.main()
    assert "Held-out accuracy: 100.0%" in capsys.readouterr().out
    classify = transformers.pipeline("text-classification", str(tmp_path / "model"))
    assert [one["label"] for one in classify(TEXTS[:2])] == ["LABEL_0", "LABEL_1"]


def test_a_language_model_with_lora_needs_no_labels_and_only_its_adapters_train(spark, hdfs, tmp_path):
    def base():
        torch.manual_seed(0)
        sizes = {"vocab_size": len(WORDS), "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=2, eos_token_id=3, initializer_range=0.3)
        return transformers.GPT2LMHeadModel(config)

    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)})
    module = peft.get_peft_model(base(), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    model = TorchModel(module, optimizer=lambda m: torch.optim.AdamW(m.parameters(), 0.02))
    spark_model = SparkModel(model, features_col="text", transform=tokenizer, num_workers=2, seed=0)
    frame = spark.createDataFrame([(text,) for text in TEXTS], "text string")

    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    before = module.eval()(**batch, labels=labels).loss.item()
    assert spark_model.evaluate(np.array(TEXTS), batch_size=96)["loss"] == pytest.approx(before, rel=1e-5)
    spark_model.fit(frame, epochs=6, batch_size=8, output=(uri := f"{hdfs.uri}/adapters"), verbose=0)
    for name in locate(uri).names():
        locate(uri).child(name).fetch(tmp_path / "adapters" / name)

    opened = peft.PeftModel.from_pretrained(base(), tmp_path / "adapters")
    after = opened(**batch, labels=labels).loss.item()
    assert after == pytest.approx(module(**batch, labels=labels).loss.item(), rel=1e-5)
    assert after < 0.8 * before
    assert all("lora_" in one.path for one in spark_model._handle.layout().merged)


@pytest.mark.parametrize("task", ["sequence", "tokens", "language"])
def test_rows_of_tokens_that_differ_in_length_are_padded_as_a_collator_would(task):
    kinds = {"sequence": "GPT2ForSequenceClassification", "tokens": "GPT2ForTokenClassification"}
    config = transformers.GPT2Config(
        vocab_size=20, n_embd=8, n_layer=1, n_head=1, pad_token_id=19, initializer_range=1.0
    )
    module = getattr(transformers, kinds.get(task, "GPT2LMHeadModel"))(config).eval()
    rows = [[1, 1, 0, 1], [0, 1], [1, 0, 1]]

    def padded(filler, some=rows):
        return torch.tensor([row + [filler] * (4 - len(row)) for row in some])

    x, y = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}, [0, 1, 1]
    labels = torch.tensor(y) if task == "sequence" else padded(-100)
    expected = module(input_ids=padded(19), attention_mask=padded(0, x["attention_mask"]), labels=labels).loss.item()
    data = {"sequence": (x, np.array(y)), "tokens": (x, rows), "language": (x | {"labels": rows},)}[task]
    model = TorchModel(module, optimizer=lambda m: torch.optim.SGD(m.parameters()))
    assert SparkModel(model).evaluate(*data)["loss"] == pytest.approx(expected, rel=1e-5)
