# Releases a tag vVERSION once it has passed CI: see docs/contributing/releasing.md.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  CARGO_INCREMENTAL: 0
  CARGO_TERM_COLOR: always

jobs:
  ci:
    uses: ./.github/workflows/ci.yaml

  build:
    strategy:
      matrix:
        include:
          - {platform: linux-arm64, runner: ubuntu-24.04-arm}
          - {platform: darwin-arm64, runner: macos-15}
          - {platform: darwin-amd64, runner: macos-15-intel}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/rust
      - run: scripts/lib/build-platform ${{ matrix.platform }} built
      - name: Start each program once, since no test runs on this platform
        run: for program in built/*; do "$program" --version; done
      - uses: actions/upload-artifact@v4
        with:
          name: built-${{ matrix.platform }}
          path: built

  publish:
    needs: [ci, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: write
      packages: write
      id-token: write
      attestations: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/rust
      - uses: actions/download-artifact@v4
        with:
          pattern: built-*
          merge-multiple: true
          path: built
      - name: Log in to the registry
        env:
          TOKEN: ${{ github.token }}
        run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      - name: Build the files, and push the images and the charts
        run: |
          registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}
          scripts/package --tag "$GITHUB_REF_NAME" --github "$GITHUB_REPOSITORY" --other-platforms built \
            --registry "$registry" --chart-registry "$registry/charts"
          cat dist/SHA256SUMS dist/*.digests >subjects
      - name: Attest the provenance of every file, image and chart
        id: provenance
        # Most of GitHub's plans refuse this to a private repository.
        if: ${{ !github.event.repository.private }}
        uses: actions/attest-build-provenance@v3
        with:
          subject-checksums: subjects
      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
          BUNDLE: ${{ steps.provenance.outputs.bundle-path }}
        run: |
          [[ -z $BUNDLE ]] || cp "$BUNDLE" dist/provenance.sigstore.json
          options=(--verify-tag --generate-notes)
          [[ $GITHUB_REF_NAME != *-* ]] || options+=(--prerelease)
          gh release create "$GITHUB_REF_NAME" "${options[@]}" dist/*
