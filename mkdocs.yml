site_name: Tropism
site_description: Applied deep reinforcement learning, compiled with JAX
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Start:
      - getting-started.md
      - environments.md
      - untidy-values.md
      - rare-rewards.md
      - scheduling.md
      - sets.md
      - motor.md
      - fmu.md
      - teams.md
      - suites.md
      - stable-baselines3.md
      - tensorforce.md
  - Train:
      - training.md
      - settings.md
      - limits.md
      - runs.md
      - metrics.md
      - tracking.md
      - troubleshooting.md
      - expensive-steps.md
      - logs.md
      - many-runs.md
      - scaling.md
  - Algorithms:
      - algorithms/README.md
      - algorithms/ppo.md
      - algorithms/trpo.md
      - algorithms/a2c.md
      - algorithms/vpg.md
      - algorithms/dqn.md
      - algorithms/sac.md
      - algorithms/td3.md
      - algorithms/value-gradient.md
  - Ship and explain:
      - evidence.md
      - saving.md
      - export.md
      - c.md
      - trees.md
      - fit.md
  - Reference:
      - glossary.md
      - api.md
      - command-line.md
      - extending.md
      - benchmarks.md
      - architecture.md
