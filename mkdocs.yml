site_name: stridewise
site_dir: build/site
strict: true
theme: readthedocs

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: null
            filters: # The second lists members that have no underscore but are not public.
              - "!^_"
              - "!^(add_leaf|all_or_nothing|check_groups|constant_value|default_outputs|find|forget_plans|leaves|lift|\
                match_feeds|propose|record|recorder|resume|survey|take_over|unread|unwrap)$"
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            inherited_members: true
            merge_init_into_class: true

nav:
  - index.md
  - Start: [installing.md, tutorial.md]
  - Filter arrays: [scipy.md, ops.md, sampling.md, dask.md]
  - Run a model: [onnx.md, onnx-control-flow.md, serving.md, quantization.md, command-line.md]
  - Train or fine-tune a model: [fine-tuning.md, training.md, sequences.md, gpu.md]
  - Differentiate code: [graph.md, general-ops.md, control-flow.md, transforms.md, complex.md, extending.md]
  - Port from a framework: [porting.md]
  - Test a kernel: [validating.md, audit.md]
  - Reference: [performance.md, file-format.md]
  - API: [api.md, api/functions.md, api/graphs.md, api/filters.md, api/onnx.md, api/dialects.md, api/testing.md]
  - Internals: [contributing.md, architecture.md, optimisation.md, kernels.md]
