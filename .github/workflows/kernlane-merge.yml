name: kernlane merge

on:
  merge_group:
  push:
    branches: [main, master]

permissions:
  contents: read

# Pushes take turns, and of those that wait only the newest runs. Each merge group has a ref of its own.
concurrency:
  group: kernlane-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: false

jobs:
  kernlane:
    name: kernlane
    # actionlint does not know the `$/` form that zizmor prefers.
    uses: ./.github/workflows/kernlane.yml # zizmor: ignore[self-repository]
    with:
      # The variables are KERNLANE_PUSH and KERNLANE_MERGE_GROUP. GitHub ignores the case of their names.
      targets: ${{ vars[format('KERNLANE_{0}', github.event_name)] || 'all' }}
      variants: ${{ vars[format('KERNLANE_{0}_VARIANTS', github.event_name)] }}
      stage: ${{ vars[format('KERNLANE_{0}_STAGE', github.event_name)] }}
    secrets:
      KERNLANE_SECRETS: ${{ secrets.KERNLANE_SECRETS }}
