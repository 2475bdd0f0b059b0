site_name: gpool
site_description: PostgreSQL connection pooling and change data capture for trio

theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another site.

exclude_docs: |
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Using a pool:
      - connecting.md
      - statements.md
      - transactions.md
      - multiplexing.md
      - bulk.md
      - listen.md
      - engine.md
      - sqlalchemy.md
      - recipes.md
      - databases.md
      - testing.md
  - Streaming changes:
      - cdc/index.md
      - cdc/delivery.md
      - cdc/events.md
      - cdc/loading.md
      - cdc/tables.md
      - cdc/migrations.md
      - cdc/triggers.md
      - cdc/operating.md
      - cdc/managed.md
  - Keeping a copy:
      - mirror.md
      - mirror-duckdb.md
  - Feeding a broker:
      - relay.md
      - relay-kafka.md
      - relay-jetstream.md
      - relay-transforms.md
      - relay-consumers.md
      - relay-sinks.md
      - relay-checks.md
  - In production:
      - sizing.md
      - pgbouncer.md
      - replicas.md
      - outages.md
      - observability.md
  - Look-up:
      - cancellation.md
      - errors.md
      - comparison.md
      - migrating.md
      - examples.md
      - reference.md
  - The project:
      - performance.md
      - reliability.md
      - contributing.md
