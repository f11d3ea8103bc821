name: kernlane nightly

on:
  schedule:
    - cron: 17 1 * * * # UTC. Move kernlane-deadline.yml along with it.
  workflow_dispatch:
    inputs:
      targets:
        description: Any of cpu, compile, gpu, a card such as h100, compile-CARD and bench-CARD
        type: string
        default: cpu compile gpu

permissions:
  contents: read

# Scheduled runs write the history, so they take turns.
concurrency:
  group: kernlane-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: false

jobs:
  kernlane:
    name: kernlane
    # actionlint does not know the `$/` form that zizmor prefers.
    uses: ./.github/workflows/kernlane.yml # zizmor: ignore[self-repository]
    with:
      targets: ${{ inputs.targets || vars.KERNLANE_NIGHTLY || 'cpu compile gpu' }}
