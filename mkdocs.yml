site_name: multiquant
site_description: Quantization-aware training, written once for PyTorch, TensorFlow and MindSpore
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: false
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: { warnings: false }
nav:
  - Getting started: index.md
  - Building and training:
      - Writing a model: models.md
      - Quantizers: quantizers.md
      - Float and block formats: float-formats.md
      - Quantizing a model: quantizing.md
      - PyTorch, Keras and MindSpore models: native.md
      - Census of architectures: census.md
      - Moving weights: weights.md
      - The frameworks' own tools: framework-tools.md
      - Quantizing layer by layer: layers.md
      - Low-bit models without training: refining.md
      - Training and calibration: training.md
      - Transformers: transformers.md
      - Shrinking a language model: language-models.md
      - Recurrent models: recurrent.md
      - Distributed training: workers.md
      - Speed: speed.md
      - Debugging accuracy: accuracy.md
  - Deployment:
      - Integer inference: integers.md
      - Targets: targets.md
      - Exporting to ONNX and TFLite: export.md
      - Plain C: c.md
      - Checkpoints: checkpoints.md
      - Backends and the command line: backends.md
  - Migrating from other libraries:
      - TensorLayer and tf.contrib.quantize: compat.md
      - Fixed-point tensors and quantizeml: fixedpoint.md
  - Reference:
      - API: api.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
