name: kernlane pull request

on:
  pull_request:
    types: [opened, reopened, synchronize, labeled, unlabeled]

permissions:
  contents: read

concurrency:
  group: kernlane-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  kernlane:
    name: kernlane
    # actionlint does not know the `$/` form that zizmor prefers.
    uses: ./.github/workflows/kernlane.yml # zizmor: ignore[self-repository]
    with:
      # The labels ask for the GPU jobs. They still wait for the environment's reviewers, at each push.
      targets: >-
        ${{ vars.KERNLANE_PULL_REQUEST || 'hosted bounds' }}
        ${{ contains(github.event.pull_request.labels.*.name, 'gpu') && 'gpu' || '' }}
        ${{ contains(github.event.pull_request.labels.*.name, 'bench') && 'bench' || '' }}
      variants: ${{ vars.KERNLANE_PULL_REQUEST_VARIANTS }}
      stage: ${{ vars.KERNLANE_PULL_REQUEST_STAGE }}
      # The label `all-tests` asks for the whole suite.
      affected-only: ${{ contains(github.event.pull_request.labels.*.name, 'all-tests') == false }}
      compare: true
    secrets:
      KERNLANE_SECRETS: ${{ secrets.KERNLANE_SECRETS }}
