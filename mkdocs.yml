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
  - Deploy a pretrained model:
      - In one command: deploying.md
      - Reading ONNX files: onnx-files.md
      - PyTorch, Keras and MindSpore models: native.md
      - Low-bit models without training: refining.md
      - Targets: targets.md
      - Exporting to ONNX and TFLite: export.md
      - Debugging accuracy: accuracy.md
      - Census of architectures: census.md
  - Train at low bits:
      - Training and calibration: training.md
      - Quantizing a model: quantizing.md
      - Quantizers: quantizers.md
      - Float and block formats: float-formats.md
      - Distributed training: workers.md
      - Speed: speed.md
  - Fit a microcontroller:
      - Meeting a budget: microcontrollers.md
      - Plain C: c.md
      - Recurrent and streaming models: recurrent.md
      - Integer inference: integers.md
  - Shrink a transformer:
      - Encoders and vision transformers: transformers.md
      - Language models: language-models.md
      - Quantizing layer by layer: layers.md
  - Work across frameworks:
      - Writing a model: models.md
      - Backends and the command line: backends.md
      - Checkpoints: checkpoints.md
      - Moving weights: weights.md
      - The frameworks' own tools: framework-tools.md
  - Migrate:
      - TensorLayer and tf.contrib.quantize: compat.md
      - Fixed-point tensors and quantizeml: fixedpoint.md
  - Reference:
      - API: api.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
