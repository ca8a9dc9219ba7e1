name: Release

on:
  push:
    tags: ['v*']
  workflow_dispatch: # builds and tries the packages, and publishes nothing

permissions:
  contents: read

jobs:
  debian:
    runs-on: ubuntu-24.04
    container: debian:12
    steps:
      - run: apt-get update && apt-get install --yes bzip2 ca-certificates git make
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make tarball deb && mkdir out && cp build/tarball/*.tar.gz build/deb/softhca_*.deb out
      - uses: actions/upload-artifact@v4
        with:
          name: debian
          path: out

  rpm:
    runs-on: ubuntu-24.04
    container: almalinux:9
    steps:
      - run: |
          dnf install --assumeyes dnf-plugins-core epel-release git make rpm-build
          dnf config-manager --set-enabled crb
      - uses: actions/checkout@v4
      - run: |
          dnf builddep --assumeyes packaging/softhca.spec
          make rpm && mkdir out && cp build/rpm/RPMS/*/softhca-[0-9]*.rpm out
      - uses: actions/upload-artifact@v4
        with:
          name: rpm
          path: out

  try:
    needs: debian
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: debian
      - run: mv softhca-*.tar.gz softhca.tar.gz && scripts/install-packages demo
      - uses: ./
        with:
          tarball: softhca.tar.gz
          options: --devices 2
      - run: ibv_devinfo -d softhca1 && scripts/demo "$(command -v softhca)"

  publish:
    if: github.ref_type == 'tag'
    needs: [rpm, try]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          ls "softhca-${GITHUB_REF_NAME#v}"-linux-*.tar.gz # the tag must be the sources' version
          sha256sum softhca* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --generate-notes softhca* SHA256SUMS
