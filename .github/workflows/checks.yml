# This repository's own lint and tests. The kernlane*.yml workflows are the ones that `kernlane init` hands out.
name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  lint:
    name: lint
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - &checkout
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: ./noxw -s lint zizmor

  tests:
    name: tests
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - *checkout
      - run: ./noxw -s tests
