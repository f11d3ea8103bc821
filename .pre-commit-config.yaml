# The hooks call the nox sessions, so they use the very tools and versions that CI does.
repos:
  - repo: local
    hooks:
      - id: lint
        name: format, style, types and imports
        entry: ./noxw -s lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
      - id: workflows
        name: security of the workflows
        entry: ./noxw -s zizmor
        language: system
        files: ^\.github/
        pass_filenames: false
      - id: docs
        name: links in the docs
        entry: ./noxw -s tests -- -n0 tests/docs/test_links.py
        language: system
        always_run: true # Moving or deleting any file can break a link.
        pass_filenames: false
