site_name: Abele
site_dir: build/site
strict: true
use_directory_urls: false # So that the pages open from a folder, without a server.
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
exclude_docs: |
  /hooks.py
  __pycache__/
hooks: [docs/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/hooks.py]
            docstring_options: {warn_missing_types: false}
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - For PyTorch users:
      - from-pytorch.md
      - abele.compile: compile.md
      - torch.compile: torch-compile.md
      - frameworks.md
  - For PopTorch and PopART users:
      - from-ipu.md
      - The abele command: tools.md
      - compatibility.md
      - A first PopTorch program: poptorch.md
      - training.md
      - Inside forward: ops.md
      - options.md
      - data-loading.md
      - geometric.md
      - custom-ops.md
      - export.md
      - popart.md
      - onnx-ops.md
      - devices.md
      - gpu.md
      - parallel.md
      - profiling.md
  - For everyone:
      - platforms.md
      - performance.md
      - reliability.md
  - Reference:
      - reference/abele.md
      - reference/poptorch.md
      - reference/popart.md
      - reference/popdist.md
  - For contributors:
      - architecture.md
      - native.md
