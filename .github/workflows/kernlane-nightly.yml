name: kernlane nightly

on:
  schedule:
    - cron: 17 1 * * * # UTC. Move kernlane-deadline.yml along with it.
  workflow_dispatch:
    inputs:
      targets:
        description: What to run, as for `kernlane fleet`, such as all, gpu or h100
        type: string
        default: all
      variants:
        description: The variants to run, in place of those that the fleet lists
        type: string
      stage:
        description: Leave out files that are registered only for other stages
        type: string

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
      targets: ${{ inputs.targets || vars.KERNLANE_NIGHTLY || 'all' }}
      variants: ${{ inputs.variants || github.event_name == 'schedule' && vars.KERNLANE_NIGHTLY_VARIANTS || '' }}
      stage: ${{ inputs.stage || github.event_name == 'schedule' && vars.KERNLANE_NIGHTLY_STAGE || '' }}
    secrets:
      KERNLANE_SECRETS: ${{ secrets.KERNLANE_SECRETS }}
