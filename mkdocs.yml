site_name: Ridgeline
site_description: GPU kernels for long-context and 4-bit models
site_dir: build/site
use_directory_urls: false  # so that the pages also open from a folder
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

extra_css: [wide.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            members_order: source
            filters: ["!^_", "!^extra_repr$"]
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_root_toc_entry: false
            show_source: false
            line_length: 80

nav:
  - Start here:
      - Install and first steps: index.md
      - moving.md
  - Guides:
      - guides/evo2.md
      - guides/finetuning.md
      - guides/generation.md
      - guides/vortex.md
      - guides/transformers.md
      - guides/nvfp4-models.md
      - guides/training.md
      - guides/distributed.md
      - guides/hyena.md
      - guides/mamba.md
      - guides/mamba2.md
      - guides/mlp.md
      - guides/nvfp4.md
      - guides/hadamard.md
      - guides/norm.md
      - guides/profiling.md
  - Reference:
      - API:
          - reference/api/ridgeline.md
          - reference/api/models.md
          - reference/api/generation.md
          - reference/api/nn.md
          - reference/api/nvfp4.md
          - reference/api/distributed.md
          - reference/api/compat.md
      - reference/commands.md
      - reference/architectures.md
      - reference/runtime.md
      - reference/formats.md
      - reference/benchmarks.md
      - reference/figures.md
  - Internals:
      - internals/development.md
      - internals/architecture.md
      - internals/kernels.md
      - internals/adding-a-kernel.md
      - internals/designs-that-lost.md
