site_name: headway
strict: true
nav:
  - index.md
  - choosing.md
  - optimizers.md
  - muon.md
  - precision.md
  - distributed.md
  - frameworks.md
  - gpu.md
  - jax.md
  - comparing.md
  - verdicts.md
  - studies.md
  - papers.md
  - differences.md
  - benchmarks.md
  - adding-a-rule.md
  - engines.md
  - reference.md
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
