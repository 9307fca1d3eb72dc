site_name: orchestrator
site_dir: build/docs
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: false
            members: false
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
nav:
  - index.md
  - tutorial.md
  - The library: [library.md, capture.md, for-each.md, sweeps.md, fusion.md, pretrained.md, placement.md, recipes.md, api.md]
  - The commands: [commands.md, tables.md, own-data.md, search.md, runs.md, tracking.md, serving.md]
  - benchmarks.md
  - glossary.md
  - development.md
