# A job waits 24 hours for an offline runner, whatever its timeout. Entering the nightly's concurrency
# group cancels a nightly that is still going, which then reports what is missing.
name: kernlane deadline

on:
  schedule:
    - cron: 17 7 * * * # UTC

permissions: {}

concurrency:
  group: kernlane-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  deadline:
    name: deadline
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - run: echo "The nightly has ended."
