"""Fine-tune a classifier of transformers on Parquet files with a column `text` and a column `label`, from 0.

pip install '.[torch]' transformers
python examples/fine_tune_transformers.py --data reviews.parquet --output reviews-model

The driver downloads the model from Hugging Face. Executors get it from the driver.
"""

import argparse

import torch
from pyspark.sql import SparkSession
from torchmetrics.classification import MulticlassAccuracy
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sparktrain


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a classifier of transformers on Spark.")
    parser.add_argument("--data", required=True, help="a path or a URI of Parquet")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--classes", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--output", required=True, help="a folder: a local path or a URI such as hdfs://...")
    options = parser.parse_args()

    spark = SparkSession.builder.config("spark.ui.showConsoleProgress", "false").getOrCreate()
    train, test = spark.read.parquet(options.data).randomSplit([0.9, 0.1], seed=0)

    torch.manual_seed(0)
    model = sparktrain.TorchModel(
        AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=options.classes),
        optimizer=lambda module: torch.optim.AdamW(module.parameters(), 1e-4),
        metrics=MulticlassAccuracy(options.classes, average="micro"),
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model, model_max_length=64)
    spark_model = sparktrain.SparkModel(model, features_col="text", transform=tokenizer, seed=0)
    spark_model.fit(train, epochs=options.epochs, batch_size=16, output=options.output)
    print(f"Held-out accuracy: {spark_model.evaluate(test)['accuracy']:.1%}")


if __name__ == "__main__":
    main()
