# Zensical also reads this format, but it runs no hooks and misses a broken link to a script.
site_name: jaxoptim
site_dir: build/site
use_directory_urls: false  # So that the site also opens from a disk.
hooks: [tools/site_hooks.py]
watch: [README.md, jaxoptim, bridges]

strict: true
validation:
  links:
    absolute_links: warn
    anchors: warn
    unrecognized_links: warn

theme:
  name: material
  font: false  # The default fonts come from a web service.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # As on GitHub.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: [tools/site_hooks.py:Exports]
            filters: public
            inherited_members: false
            line_length: 90
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_toc: true
            signature_crossrefs: true

nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - Move a run from torch:
      - docs/migration.md
      - docs/checkpoints.md
      - docs/language-models.md
      - docs/language-model-formats.md
      - docs/stacked-layers.md
      - docs/timm-runs.md
      - docs/my-loss-differs.md
  - Train in JAX:
      - docs/from-optax.md
      - docs/training.md
      - docs/resuming.md
      - docs/memory.md
      - docs/towers-and-wrappers.md
      - docs/sharding.md
      - docs/tables.md
      - docs/notebooks.md
  - Use your optimizer or config:
      - docs/optimizers.md
      - docs/schedules.md
      - docs/configs.md
      - docs/hugging-face.md
      - docs/timm.md
      - docs/cerebras.md
      - docs/recap.md
      - docs/consistency.md
      - docs/emmental.md
      - docs/slm-lab.md
      - docs/other-sources.md
  - Check accuracy and speed:
      - docs/parity.md
      - docs/performance.md
      - docs/versions.md
  - Look up a name:
      - jaxoptim: docs/reference/jaxoptim.md
      - jaxoptim.schedules: docs/reference/schedules.md
      - jaxoptim.dialects: docs/reference/dialects.md
      - jaxoptim.extend: docs/reference/extend.md
      - bridges: docs/reference/bridges.md
      - docs/cli.md
      - docs/checkpoint-format.md
      - docs/glossary.md
  - Extend or contribute:
      - docs/extending.md
      - docs/architecture.md
      - docs/contributing.md
