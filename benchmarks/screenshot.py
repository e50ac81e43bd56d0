"""Take the manual's picture of the dashboard, during a fit of Fashion-MNIST on four workers. It needs Chromium."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pyspark.sql import SparkSession

from examples import fashion_mnist
from sparktrain import SparkModel
from sparktrain.certificates import view_token
from tests.support import browser


def main() -> None:
    SparkSession.builder.master("local[4]").config("spark.ui.showConsoleProgress", "false").getOrCreate()
    train, test = fashion_mnist.load_data()
    spark_model = SparkModel(fashion_mnist.build_model(), num_workers=4, host="127.0.0.1")
    with ThreadPoolExecutor(1) as pool, browser.chromium() as chromium:
        fit = pool.submit(spark_model.fit, *train, epochs=16, batch_size=64, validation_data=test)
        while not (spark_model.url or fit.done()):
            time.sleep(0.2)
        with browser.tab(chromium, viewport={"width": 1200, "height": 887}) as page:
            page.goto(f"{spark_model.url}/?token={view_token(spark_model.token)}")
            while not (re.search(r"epoch 1\d of 16", page.inner_text("body"), re.IGNORECASE) or fit.done()):
                page.wait_for_timeout(500)
            page.screenshot(path=Path(__file__).parents[1] / "docs/images/dashboard.png")
        fit.result()


if __name__ == "__main__":
    main()
