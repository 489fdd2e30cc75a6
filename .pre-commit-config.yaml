# The tools come from the "lint" extra, so that a commit and CI use the same versions.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types: [python]
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: system
        files: \.(cpp|h|cu|cuh)$
      - id: lint
        name: types, imports and the manual
        entry: bash .ci/lint
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-push]
default_install_hook_types: [pre-commit, pre-push]
default_stages: [pre-commit]
