site_name: trimnorm
site_description: Train PyTorch models in less memory and through bad data, and ship them in narrow formats
site_dir: build/site
use_directory_urls: false  # so that it opens from the disk too; search needs `mkdocs serve`

theme:
  name: material
  font: false  # or every page would fetch fonts from elsewhere
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

hooks: [scripts/document_commands.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            members_order: source
            filters: ["!^_", "!^extra_repr$", "!^scratch_attributes$"]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

nav:
  - Start: index.md
  - Guides:
      - guides/memory.md
      - guides/sample-guard.md
      - guides/step-guard.md
      - guides/narrow-formats.md
      - guides/norms.md
      - guides/other-tools.md
      - guides/inspector.md
      - guides/studies.md
      - guides/own-comparison.md
      - guides/data.md
      - guides/reports.md
      - guides/clusters.md
  - Reference:
      - reference/python.md
      - reference/commands.md
      - reference/study-file.md
      - reference/inspection-file.md
  - Evidence:
      - evidence/memory.md
      - evidence/sample-guard.md
      - evidence/step-guard.md
      - evidence/narrow-formats.md
      - evidence/number-formats.md
      - evidence/speed.md
      - evidence/papers.md
  - Development:
      - architecture.md
      - gpu-kernels.md
