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
      targets: >-
        ${{ github.event_name == 'push' && vars.KERNLANE_PUSH
        || github.event_name == 'merge_group' && vars.KERNLANE_MERGE_GROUP || 'all' }}
      variants: >-
        ${{ github.event_name == 'push' && vars.KERNLANE_PUSH_VARIANTS
        || github.event_name == 'merge_group' && vars.KERNLANE_MERGE_GROUP_VARIANTS || '' }}
      stage: >-
        ${{ github.event_name == 'push' && vars.KERNLANE_PUSH_STAGE
        || github.event_name == 'merge_group' && vars.KERNLANE_MERGE_GROUP_STAGE || '' }}
    secrets:
      KERNLANE_SECRETS: ${{ secrets.KERNLANE_SECRETS }}
