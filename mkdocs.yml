site_name: everyrank
strict: true
theme: readthedocs
use_directory_urls: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
            filters: ["!^_"]

nav:
  - index.md
  - Tutorial: tutorial/index.md
  - How-to guides:
      - how-to/data.md
      - how-to/text-and-chats.md
      - how-to/mixtures.md
      - how-to/custom-task.md
      - how-to/notebooks.md
      - how-to/own-loop.md
      - how-to/optimization.md
      - how-to/sweeps.md
      - how-to/evaluation.md
      - how-to/image-models.md
      - how-to/language-models.md
      - how-to/post-training.md
      - how-to/piano.md
      - how-to/accompaniment.md
      - how-to/inference.md
      - how-to/reproducing.md
      - how-to/clusters.md
      - how-to/elastic.md
      - how-to/sharded-weights.md
      - how-to/tensor-parallel.md
      - how-to/own-workflow.md
      - how-to/extending.md
  - Reference:
      - reference/study-file.md
      - reference/sources.md
      - reference/commands.md
      - reference/outputs.md
      - reference/findings.md
      - reference/reruns.md
      - reference/shards.md
      - reference/api.md
      - reference/glossary.md
  - Explanation:
      - explanation/determinism.md
      - explanation/results.md
      - explanation/speed.md
      - explanation/architecture.md
