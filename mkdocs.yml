site_name: luxpy
site_description: Explicit-parameter neural networks on JAX
strict: true

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            extensions: [scripts/signatures.py]
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - index.md
  - Basics: [layers.md, training.md, errors.md, precision.md]
  - Research: [experiments.md, least-squares.md, large-data.md, recipes.md]
  - Models:
      [recurrent.md, convolution.md, operators.md, differential-equations.md, bijectors.md, model-surgery.md]
  - Hardware: [gpu.md, native-kernels.md]
  - Long runs: [checkpoints.md, several-devices.md, interop.md]
  - Measurements: [performance.md, accuracy.md]
  - Coming from: [from-lux.md, from-flax-and-pytorch.md]
  - Reference: [api.md, api-modules.md]
  - architecture.md
