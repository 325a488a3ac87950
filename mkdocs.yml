site_name: dpxfin
strict: true
use_directory_urls: false # the built site also opens from disk
exclude_docs: tools/
hooks: [docs/tools/site_hooks.py]
extra_css: [site.css]
theme:
  name: readthedocs
  highlightjs: false # it would load from the network
  navigation_depth: 3
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Overview: index.md
  - Concepts:
      - concepts/privacy.md
      - concepts/training.md
      - concepts/threat-model.md
      - concepts/sources.md
      - concepts/architecture.md
      - concepts/glossary.md
  - Guides:
      - For the analyst: guides/analyst.md
      - For the auditor: guides/auditor.md
      - For the model validator: guides/validation-pack.md
      - For the engineer: guides/engineer.md
      - guides/importing.md
      - guides/month.md
      - guides/data.md
      - guides/training.md
      - guides/gpu.md
      - guides/customers.md
      - guides/warm-start.md
      - guides/large-tables.md
      - guides/ledgers.md
      - guides/personalization.md
      - guides/evaluation.md
      - guides/alerts.md
      - guides/serving.md
      - guides/explanations.md
      - guides/deployment.md
      - guides/shared-noise.md
      - guides/validation.md
      - guides/statistics.md
      - guides/simulator.md
      - guides/graph-models.md
      - guides/studies.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/api.md
      - reference/mechanisms.md
      - reference/accounting.md
      - reference/importing.md
      - reference/statistics.md
      - reference/deployment.md
      - reference/spark.md
      - reference/graph.md
      - reference/audits.md
  - Results:
      - results/detection.md
      - results/shared-noise.md
      - results/speed.md
      - results/scale.md
      - results/importing.md
      - results/robustness.md
      - results/validation.md
      - results/reproductions.md
  - Project:
      - CHANGELOG.md
