# Plan, run the shards, and report. The nightly, pull request and merge workflows call this one.
name: kernlane

on:
  workflow_call:
    inputs:
      targets:
        description: What to run, as for `kernlane fleet`
        type: string
        required: true
      variants:
        description: The variants to run, in place of those that the fleet lists
        type: string
        default: ""
      stage:
        description: Leave out files that are registered only for other stages
        type: string
        default: ""
      affected-only:
        description: Run only the tests affected by what has changed since the last nightly run
        type: boolean
        default: false
      compare:
        description: Compare speed and machine code with the commit's first parent
        type: boolean
        default: false
    secrets:
      KERNLANE_SECRETS:
        description: Lines of NAME=VALUE, for the variables that pass_env names
        required: false

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  plan:
    name: plan
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    outputs:
      hosted: ${{ steps.fleet.outputs.hosted }}
      gpu: ${{ steps.fleet.outputs.gpu }}
      expect: ${{ steps.fleet.outputs.expect }}
      history: ${{ steps.history.outputs.cache-matched-key }}
    steps:
      - &checkout
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - &restore-history
        id: history
        uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ${{ runner.temp }}/history
          key: kernlane-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: kernlane-history-
      - name: List the jobs, and freeze the durations and dependencies that every shard plans by
        id: fleet
        env:
          TARGETS: ${{ inputs.targets }}
          VARIANTS: ${{ inputs.variants }}
          STAGE: ${{ inputs.stage }}
        run: >-
          ./noxw -s fleet -- "$TARGETS" --variant="$VARIANTS" --stage="$STAGE"
          --history "$RUNNER_TEMP/history" --out "$RUNNER_TEMP/plan" --github
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: plan
          path: ${{ runner.temp }}/plan
          overwrite: true

  hosted:
    name: ${{ matrix.name }}
    needs: plan
    if: needs.plan.outputs.hosted != '[]'
    # Never from the plan, which a pull request's code has written: this job needs no approval.
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.hosted) }}
    # runner.temp is emptied for each job and lies outside the source. So no older result is uploaded,
    # and no download counts as a change to the source.
    steps: &run-one-job
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          submodules: recursive
          fetch-depth: 2 # A pull request is checked out as a merge, whose first parent is its base.
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: plan
          path: ${{ runner.temp }}/plan
      - name: Run
        env:
          NAME: ${{ matrix.name }}
          SESSION: ${{ matrix.session }}
          SHARD: ${{ matrix.shard }}
          SHARDS: ${{ matrix.shards }}
          ENGINE: ${{ matrix.engine }}
          STAGE: ${{ matrix.stage }}
          # Only jobs that run tests have a shard.
          AFFECTED_ONLY: ${{ inputs.affected-only && matrix.shard || '' }}
          AGAINST: ${{ inputs.compare && matrix.compares && 'HEAD^' || '' }}
          KERNLANE_SECRETS: ${{ secrets.KERNLANE_SECRETS }}
        # With `exec`, a cancel's signal reaches nox, and not only the shell.
        run: >-
          exec ./noxw -s "$SESSION" -- --out "$RUNNER_TEMP/runs/$NAME"
          ${ENGINE:+--engine="$ENGINE"} ${STAGE:+--stage="$STAGE"}
          ${SHARD:+--shard "$SHARD" --shards "$SHARDS" --durations "$RUNNER_TEMP/plan/durations.json"}
          ${AFFECTED_ONLY:+--changed-since "$RUNNER_TEMP/plan"} ${AGAINST:+--against "$AGAINST"}
      - if: always()
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: run-${{ matrix.name }}
          path: ${{ runner.temp }}/runs
          overwrite: true

  gpu:
    name: ${{ matrix.name }}
    needs: plan
    if: needs.plan.outputs.gpu != '[]'
    # Give the environment `gpu` required reviewers. Without them, it lets every job through.
    environment: >-
      ${{ contains(fromJSON('["schedule", "workflow_dispatch", "push", "merge_group"]'), github.event_name)
      && 'gpu-nightly' || 'gpu' }}
    runs-on: ${{ matrix.labels }}
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.gpu) }}
    steps: *run-one-job

  report:
    name: report
    needs: [plan, hosted, gpu]
    # After a cancel too. A required check that is skipped counts as passed.
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - *checkout
      - *restore-history
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: run-*
          path: results/github/runs
          merge-multiple: true # Or one artifact would be laid out differently from several.
      # "Re-run all jobs" deletes every artifact, so the cache keeps the attempts that were not green.
      - id: attempts
        uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ${{ runner.temp }}/attempts
          key: kernlane-attempts-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: kernlane-attempts-${{ github.run_id }}-
      - name: Join the runs
        id: join
        env:
          KERNLANE_ATTEMPTS: ${{ runner.temp }}/attempts
          EXPECT: ${{ needs.plan.outputs.expect }}
          KERNLANE_NEEDS: ${{ toJSON(needs) }}
        run: >-
          ./noxw -s matrix -- results/github/runs --expect "$EXPECT" --history "$RUNNER_TEMP/history"
          --out results/github --github
      - if: always()
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: report-${{ github.run_attempt }}
          path: results/github
      - if: always() && steps.attempts.outputs.cache-matched-key != ''
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: earlier-attempts
          path: ${{ runner.temp }}/attempts
          overwrite: true
      - name: Keep this attempt's report
        if: always() && steps.join.outcome != 'success'
        run: >-
          mkdir -p "$RUNNER_TEMP/attempts"
          && cp -R results/github "$RUNNER_TEMP/attempts/report-$GITHUB_RUN_ATTEMPT"
      - if: always() && steps.join.outcome != 'success'
        uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ${{ runner.temp }}/attempts
          key: kernlane-attempts-${{ github.run_id }}-${{ github.run_attempt }}
      # A restore that fails is only a warning. Saving after one would replace the history with one night.
      - if: >-
          always() && github.event_name == 'schedule'
          && (steps.history.outputs.cache-matched-key != '' || needs.plan.outputs.history == '')
        uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ${{ runner.temp }}/history
          key: kernlane-history-${{ github.run_id }}-${{ github.run_attempt }}
