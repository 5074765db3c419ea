site_name: flowfn
site_description: Durable Python functions that survive crashes and wait for answers.
use_directory_urls: false # The built pages also open from a folder, with no server.
hooks: [.ci/linked_files.py]

theme:
  name: material
  font: false # The theme would load its fonts from another host.
  features: [navigation.tabs, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

# `mkdocs build --strict` fails on each of these warnings.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - Write flows:
          - scripts.md
          - long-jobs.md
          - executors.md
          - children.md
          - rollback.md
          - transactions.md
          - testing.md
      - Run a service:
          - workers.md
          - queueing.md
          - limits.md
          - encryption.md
          - deployment.md
      - Look at runs:
          - watching.md
          - ui.md
          - observability.md
          - callbacks.md
      - Use LangGraph's API:
          - langgraph.md
          - graphs.md
          - state.md
          - streaming.md
          - store-and-cache.md
      - Build agents:
          - agents.md
          - middleware.md
          - langchain-middleware.md
          - react-agent.md
          - deep-agents.md
          - pydantic-ai.md
          - openai-agents.md
          - evals.md
  - Explanations:
      - promises.md
      - replay.md
      - arguments.md
      - comparison.md
      - benchmarks.md
      - internals.md
  - Reference:
      - reference.md
      - errors.md
      - cli.md
      - api.md
      - storage.md
      - langgraph-differences.md
      - glossary.md
