# `mkdocs serve` shows the manual, and `mkdocs build --strict` writes it to build/site. Both are in the dev extra.
site_name: sparktrain
site_dir: build/site
use_directory_urls: false  # So that the site also opens from disk.
theme:
  name: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/lib/docs_options.py]
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_toc_entry: false
            show_source: false
            docstring_section_style: list
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-model.md
      - tutorials/cluster-job.md
  - How-to guides:
      - how-to/data.md
      - how-to/keras-models.md
      - how-to/pytorch.md
      - how-to/fine-tuning.md
      - how-to/recommenders.md
      - how-to/spark-ml.md
      - how-to/callbacks.md
      - how-to/tuning.md
      - how-to/saving.md
      - how-to/daily-retraining.md
      - how-to/tracking.md
      - how-to/clusters.md
      - how-to/gpus.md
      - how-to/several-servers.md
      - how-to/security.md
      - how-to/without-spark.md
      - how-to/migrating.md
      - how-to/troubleshooting.md
  - Reference:
      - reference/python.md
      - reference/command.md
      - reference/http.md
      - reference/formats.md
      - reference/tested.md
      - reference/glossary.md
  - Explanation:
      - explanation/method.md
      - explanation/failures.md
      - explanation/architecture.md
      - explanation/performance.md
