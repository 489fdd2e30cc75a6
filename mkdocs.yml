site_name: haframe_fast
strict: true
use_directory_urls: false # so that the site also opens from disk
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__
watch: [README.md, haframe_fast]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, toc.follow]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py]
            filters: ["!^_", "!^(device|tables)_for$"]
            inherited_members: [hidden]
            show_overloads: false
            merge_init_into_class: true
            docstring_options: { ignore_init_summary: true }
            docstring_section_style: list
            separate_signature: true
            show_signature_annotations: true
            line_length: 80
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: index.md
  - install.md
  - tutorial.md
  - Train:
      - taxonomies.md
      - ontologies.md
      - frameworks.md
      - layer.md
      - loss.md
      - frames.md
      - dense-frames.md
      - classifier.md
      - command-line.md
      - sklearn.md
      - switching.md
  - Predict and score:
      - prediction.md
      - metrics.md
      - diagnostics.md
  - Scale up:
      - draws.md
      - large-taxonomies.md
      - gpu.md
      - distributed.md
  - Reference:
      - troubleshooting.md
      - api.md
      - results.md
      - performance.md
      - mathematics.md
  - Internals:
      - development.md
      - internals/passes.md
      - internals/cpu.md
      - internals/cuda.md
      - internals/triton.md
      - internals/drawn.md
