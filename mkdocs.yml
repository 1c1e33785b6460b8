site_name: adactflow
site_dir: build/site
theme: readthedocs
strict: true
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Overview: index.md
  - quickstart.md
  - Guides:
      - guides/conversion.md
      - guides/saving.md
      - guides/ecosystem.md
      - guides/own-module.md
      - guides/lightning.md
      - guides/training.md
      - guides/data.md
      - guides/images.md
      - guides/large-image-sets.md
      - guides/fine-tuning.md
      - guides/language-models.md
      - guides/text.md
      - guides/tables.md
      - guides/estimators.md
      - guides/comparison.md
      - guides/deployment.md
      - guides/distributed.md
      - guides/tracking.md
      - guides/plugins.md
  - Reference:
      - reference/api.md
      - reference/configuration.md
      - reference/activations.md
      - reference/optimizers.md
      - reference/conversion-rules.md
      - reference/table-parsing.md
      - reference/run-outputs.md
      - reference/file-formats.md
      - reference/hardware.md
  - Results:
      - results/summary.md
      - results/images.md
      - results/language-models.md
      - results/tables.md
      - results/papers.md
      - results/performance.md
      - results/deployment.md
      - results/model-coverage.md
  - Development:
      - architecture.md
      - reference/operator.md
      - reference/kernels.md
