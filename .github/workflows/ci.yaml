# Tests every change, and a tag for release.yaml: see CONTRIBUTING.md.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  CARGO_INCREMENTAL: 0
  CARGO_TERM_COLOR: always

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/rust
      - run: scripts/lint

  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/rust
      - uses: actions/cache@v4
        with:
          path: ~/.cache/pontoon/cluster-api-*
          key: cluster-api-${{ hashFiles('tests/go.mod', 'scripts/lib/build-cluster-api') }}
      - name: Update the package lists, from which the lab takes its kernel
        run: sudo apt-get update
      - run: scripts/test
        env:
          PONTOON_LAB_LOGS: ${{ runner.temp }}/lab-logs
      - run: scripts/bench --quick
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: lab-logs
          path: ${{ runner.temp }}/lab-logs

  # A release has lbctl for macOS, so a change that needs Linux should fail before the tag does.
  macos:
    runs-on: macos-15
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/rust
      - run: cargo check --locked --package lbctl
