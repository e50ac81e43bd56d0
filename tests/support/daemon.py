"""PySpark's daemon with Keras and sparktrain imported, which spares each worker of the shared session seconds.

Forking is safe as long as TensorFlow has run no operation. The tests in end_to_end start their workers cold.
"""

import gc
import os

os.environ["TF_NUM_INTEROP_THREADS"] = "1"

if __name__ == "__main__":
    import pandas  # noqa: F401
    import pyspark.ml.linalg
    import pyspark.worker  # noqa: F401
    from pyspark import daemon

    import sparktrain.model.packing.serialized
    import sparktrain.spark.model  # noqa: F401

    gc.freeze()  # Or the collection after each task would copy the daemon's pages into every worker.
    daemon.manager()
