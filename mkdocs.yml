site_name: clickpen
site_description: LLM agents as state machines
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions:
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            show_labels: false
            inherited_members: [read]
            show_if_no_docstring: true
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            group_by_category: false
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            filters: ["!^_"]

nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - adopting.md
      - from-other-libraries.md
      - from-langgraph.md
      - from-gen-statem.md
  - Agents:
      - models.md
      - chain.md
      - workflows.md
      - react.md
      - hooks.md
      - live.md
      - long-term-memory.md
      - flows.md
      - conversation.md
      - rules.md
      - teams.md
      - approvals.md
      - questions.md
      - mcp.md
  - Machines:
      - machines.md
      - work.md
      - runtime.md
      - supervision.md
      - tables.md
      - stateless.md
  - Testing:
      - testing.md
      - explorer.md
      - evals.md
  - Running:
      - durability.md
      - deploys.md
      - production.md
      - temporal.md
      - schedules.md
      - command.md
      - serving.md
      - ag-ui.md
      - inspector.md
      - observability.md
  - Reference:
      - reference.md
      - limits.md
      - benchmarks.md
      - architecture.md
      - engine.md
      - store-format.md
