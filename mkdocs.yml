site_name: gdjax
site_description: Gradient descent in JAX, with fast and repeatable sweeps.
theme:
  name: readthedocs
markdown_extensions: [tables, fenced_code]
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            heading_level: 3
            show_root_toc_entry: false
            force_inspection: true
            inherited_members: true
            filters: ["!^_", "!^TYPE_CHECKING$"]
nav:
  - index.md
  - Solving: [rules.md, lbfgs.md, stopping.md, data.md, networks.md, derivatives.md]
  - Fitting: [fits.md, constraints.md, uncertainty.md]
  - Sweeping: [sweeps.md, restarts.md, results.md, watching.md, reproducibility.md, scaling.md]
  - Understanding: [analysis.md, measured.md, performance.md]
  - Extending: [writing-a-rule.md, optax.md, architecture.md]
  - Reference: [api.md, formats.md, limits.md]
