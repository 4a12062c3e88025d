# shellcheck shell=bash
# Sourced by the entry points. Installs what the build and the lab lack, and keeps downloads outside the checkout.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export PONTOON_BIN=${CARGO_TARGET_DIR:-$ROOT/target}/debug
export PONTOON_CACHE=${PONTOON_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/pontoon}
export PATH=$PATH:/usr/sbin:/sbin:${CARGO_HOME:-$HOME/.cargo}/bin:$PONTOON_CACHE/conda/bin:$PONTOON_CACHE/lint/bin:$PONTOON_CACHE/bin

KUBERNETES_VERSION=1.34.3
ETCD_VERSION=3.6.5
GO_VERSION=1.26.0
HELM_VERSION=3.19.0
ACTIONLINT_VERSION=1.7.12
CARGO_DENY_VERSION=0.19.0
RUFF_VERSION=0.17.8
MYPY_VERSION=2.5.0
PYTHON_TOOLS=$PONTOON_CACHE/ruff-$RUFF_VERSION-mypy-$MYPY_VERSION/bin
RUST_VERSION=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$ROOT/Cargo.toml")
# shellcheck disable=SC2034 # For the scripts that source this.
VERSION=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$ROOT/Cargo.toml")
# Another pin, or another way to build it, gives another folder.
PONTOON_CLUSTER_API=$PONTOON_CACHE/cluster-api-$(cat "$ROOT"/{tests/go.mod,scripts/lib/build-cluster-api} 2>/dev/null | cksum | cut -d' ' -f1) || true
export PONTOON_CLUSTER_API
PROGRAMS=(lbagent lbctl pontoon-ccm pontoon-capi setup-proxmox)
# What a release has besides those for x86-64 Linux, as PROGRAM-SYSTEM-ARCHITECTURE.
# shellcheck disable=SC2034 # For the scripts that source this.
OTHER_PLATFORMS=({pontoon-ccm,pontoon-capi,lbctl}-linux-arm64 lbctl-darwin-{amd64,arm64})

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }
is_at_least() { [[ -n $2 ]] && printf '%s\n' "$1" "$2" | sort --check=quiet --version-sort; }
is_static() { [[ $(LC_ALL=C readelf --segments "$1" 2>/dev/null) =~ LOAD && ! $(readelf --segments "$1") =~ INTERP ]]; }

# Prints what an executable runs on, from its ELF or Mach-O header.
platform_of() {
  case $(od -An -v -tx1 -N20 "$1" 2>/dev/null | tr -d ' \n') in
    7f454c46*3e00) echo linux-amd64 ;;
    7f454c46*b700) echo linux-arm64 ;;
    cffaedfe07000001*) echo darwin-amd64 ;;
    cffaedfe0c000001*) echo darwin-arm64 ;;
  esac
}

# The prefix that runs a command as root with this PATH and cache. Namespaces need root; building does not.
AS_ROOT=()
if ((EUID != 0)); then
  AS_ROOT=(sudo --preserve-env "$ROOT/scripts/lib/with-path")
  export PONTOON_PATH=$PATH
fi

as_root() {
  ((EUID == 0)) || have sudo || die "the lab needs root to make network namespaces: install sudo, or run this as root"
  "${AS_ROOT[@]}" "$@"
}

# Each argument is PROOF=PACKAGE, where PROOF is a command or a path that the package provides.
need_packages() {
  local pair missing=()
  for pair; do
    have "${pair%%=*}" || [[ -e ${pair%%=*} ]] || missing+=("${pair#*=}")
  done
  ((${#missing[@]})) || return 0
  have apt-get || die "install these, then try again (the names are Debian's): ${missing[*]}"
  say "Installing ${missing[*]}"
  local log
  log=$(mktemp)
  as_root "$ROOT/scripts/lib/install-packages" "${missing[@]}" >"$log" 2>&1 ||
    die "apt could not install them: $(tail -n 20 "$log")"
  rm -f "$log"
}

# Usage: need_server COMMAND=PACKAGE [UNIT...]
# The unit has the package's name unless any is given. Only the lab may run it.
# Left enabled, its units would listen on this machine's own addresses after the next boot.
need_server() {
  ! have "${1%%=*}" || return 0
  need_packages "$1"
  local units=("${@:2}")
  ((${#units[@]})) || units=("${1#*=}")
  ! have systemctl || as_root systemctl --quiet disable "${units[@]}" || say "Disable ${1#*=} yourself"
}

# Downloads URL to FILE, and checks it against the SHA-256 sums published at SUMS.
download() {
  local url=$1 sums=$2 file=$3 expected
  expected=$(curl -fsSL --retry 3 "$sums" | awk -v name="${url##*/}" 'NF == 1 || $2 ~ name "$" {print $1; exit}')
  curl -fL --retry 3 --progress-bar -o "$file.part" "$url"
  sha256sum --check --status <<<"$expected  $file.part" || die "$url does not match the checksum at $sums"
  mv "$file.part" "$file"
}

need_rust() {
  need_packages cc=build-essential curl=curl /etc/ssl/certs/ca-certificates.crt=ca-certificates
  local found
  found=$(cargo --version 2>/dev/null | cut -d' ' -f2) || true
  if is_at_least "$RUST_VERSION" "$found"; then return; fi
  export PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
  if ! have rustup; then
    say "Installing rustup"
    local url=https://static.rust-lang.org/rustup/dist/x86_64-unknown-linux-gnu/rustup-init
    mkdir -p "$PONTOON_CACHE"
    download "$url" "$url.sha256" "$PONTOON_CACHE/rustup-init"
    chmod +x "$PONTOON_CACHE/rustup-init"
    "$PONTOON_CACHE/rustup-init" -y --quiet --no-modify-path --default-toolchain none
  fi
  export RUSTUP_TOOLCHAIN=$RUST_VERSION
  cargo --version >/dev/null 2>&1 || rustup toolchain install --no-self-update "$RUST_VERSION"
}

need_go() {
  local found prefix=$PONTOON_CACHE/go-$GO_VERSION
  found=$(GOTOOLCHAIN=local go env GOVERSION 2>/dev/null) || true
  if is_at_least "go$GO_VERSION" "$found"; then return; fi
  export PATH=$prefix/bin:$PATH
  unset GOROOT
  [[ ! -x $prefix/bin/go ]] || return 0
  say "Installing Go into $PONTOON_CACHE"
  if from_conda "$prefix" "go-nocgo=${GO_VERSION%.*}"; then return; fi
  local url=https://dl.google.com/go/go$GO_VERSION.linux-amd64.tar.gz
  download "$url" "$url.sha256" "$prefix.tar.gz"
  mkdir -p "$prefix.part"
  tar -xzf "$prefix.tar.gz" -C "$prefix.part" --no-same-owner --strip-components=1
  rm -rf "$prefix" "$prefix.tar.gz"
  mv "$prefix.part" "$prefix"
}

# Usage: from_conda PREFIX PACKAGE...
from_conda() {
  have micromamba || return 1
  micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}" >&2 && return
  say "micromamba failed; trying the official releases"
  return 1
}

download_release() {
  local program=$1 bin=$PONTOON_CACHE/bin url
  mkdir -p "$bin"
  case $program in
    etcd)
      url=https://github.com/etcd-io/etcd/releases/download/v$ETCD_VERSION
      download "$url/etcd-v$ETCD_VERSION-linux-amd64.tar.gz" "$url/SHA256SUMS" "$bin/archive"
      ;;
    actionlint)
      url=https://github.com/rhysd/actionlint/releases/download/v$ACTIONLINT_VERSION/actionlint_$ACTIONLINT_VERSION
      download "${url}_linux_amd64.tar.gz" "${url}_checksums.txt" "$bin/archive"
      tar -xzf "$bin/archive" -C "$bin" --no-same-owner actionlint
      rm "$bin/archive"
      return
      ;;
    cargo-deny)
      url=https://github.com/EmbarkStudios/cargo-deny/releases/download/$CARGO_DENY_VERSION
      url+=/cargo-deny-$CARGO_DENY_VERSION-x86_64-unknown-linux-musl.tar.gz
      download "$url" "$url.sha256" "$bin/archive"
      ;;
    helm)
      url=https://get.helm.sh/helm-v$HELM_VERSION-linux-amd64.tar.gz
      download "$url" "$url.sha256sum" "$bin/archive"
      ;;
    *)
      url=https://dl.k8s.io/release/v$KUBERNETES_VERSION/bin/linux/amd64/$program
      download "$url" "$url.sha256" "$bin/$program"
      chmod +x "$bin/$program"
      return
      ;;
  esac
  tar -xzf "$bin/archive" -C "$bin" --no-same-owner --strip-components=1 --wildcards "*/$program"
  rm "$bin/archive"
}

# Takes each program from PATH, else from conda-forge if micromamba is present, else from its official release.
# Usage: need_programs FOLDER 'CONDA PACKAGES' PROGRAM...
need_programs() {
  local prefix=$PONTOON_CACHE/$1 packages program missing=()
  read -ra packages <<<"$2"
  for program in "${@:3}"; do have "$program" || missing+=("$program"); done
  ((${#missing[@]})) || return 0
  say "Installing ${missing[*]} into $PONTOON_CACHE"
  if from_conda "$prefix" "${packages[@]}"; then return; fi
  for program in "${missing[@]}"; do download_release "$program"; done
}

need_kubernetes() {
  local minor=${KUBERNETES_VERSION%.*}
  need_programs conda "kubernetes-server=$minor kubernetes-node=$minor kubernetes-client=$minor kubernetes-helm etcd" "$@"
}

need_lint() {
  need_rust
  need_packages shellcheck=shellcheck git=git
  need_programs lint "actionlint=$ACTIONLINT_VERSION cargo-deny=$CARGO_DENY_VERSION" actionlint cargo-deny
  [[ ! -x $PYTHON_TOOLS/mypy ]] || return 0
  python3 -c 'import ensurepip' 2>/dev/null || need_packages /usr/share/doc/python3-venv=python3-venv
  say "Installing ruff and mypy into $PONTOON_CACHE"
  python3 -m venv "${PYTHON_TOOLS%/bin}"
  "$PYTHON_TOOLS/pip" install --quiet --disable-pip-version-check "ruff==$RUFF_VERSION" "mypy==$MYPY_VERSION"
}

need_packaging() {
  need_packages dpkg-deb=dpkg readelf=binutils python3=python3 curl=curl /etc/ssl/certs/ca-certificates.crt=ca-certificates
  need_kubernetes helm
}

# third_party_notices PREBUILT [OPTION]: programs that were built elsewhere can be packed without Rust, which the notices need.
third_party_notices() {
  local text
  if [[ -z ${1:-} ]]; then
    need_packages python3=python3 >&2
    "$ROOT/scripts/lib/third-party-notices" "${@:2}"
    return
  fi
  if have cargo && have python3 && text=$("$ROOT/scripts/lib/third-party-notices" "${@:2}"); then
    printf '%s\n' "$text"
    return
  fi
  say "warning: the third-party notices need Rust, Python and the crates' sources. Do not publish what is packed without them"
  echo "The third-party notices are missing. scripts/lib/third-party-notices makes them from Pontoon's source."
}

need_guest() {
  need_packages qemu-system-x86_64=qemu-system-x86 /usr/share/doc/busybox-static=busybox-static cpio=cpio \
    xz=xz-utils zstd=zstd
  "$ROOT/scripts/lib/guest-kernel"
}

need_lab() {
  [[ $(uname -sm) == "Linux x86_64" ]] || die "the lab runs on x86-64 Linux only, and this is $(uname -sm)"
  need_rust
  need_packages ip=iproute2 nft=nftables ipvsadm=ipvsadm keepalived=keepalived conntrackd=conntrackd \
    conntrack=conntrack ping=iputils-ping modprobe=kmod
  need_kubernetes etcd kube-apiserver kubectl
  if [[ -n ${PONTOON_LAB_GUEST:-} || ! -e /proc/net/ip_vs ]]; then need_guest; fi
}

need_bgp() {
  need_server bird=bird2 bird
  need_server vtysh=frr
}

need_kubelet() {
  need_packages containerd=containerd runc=runc /usr/lib/cni/bridge=containernetworking-plugins \
    /usr/share/doc/busybox-static=busybox-static
  need_kubernetes kubelet kube-proxy kube-scheduler kube-controller-manager helm
}

need_cluster_api() {
  need_kubernetes kubeadm kube-controller-manager helm
  "$ROOT/scripts/lib/build-cluster-api"
}

need_package_tests() {
  need_packaging
  need_guest
  need_packages mmdebstrap=mmdebstrap /usr/share/keyrings/debian-archive-keyring.gpg=debian-archive-keyring \
    mke2fs=e2fsprogs skopeo=skopeo openssl=openssl
  need_server lxc-start=lxc lxc lxc-net lxc-monitord
  need_server docker-registry=docker-registry
  # The notices of a release cover other platforms' crates, and the lab has no way out.
  cargo fetch --manifest-path "$ROOT/Cargo.toml" --locked --quiet
  as_root "$ROOT/scripts/lib/lxc-root"
}

need_bench() {
  need_lab
  need_cluster_api
  need_bgp
  need_packages wrk=wrk tcpdump=tcpdump
  need_server haproxy=haproxy
  need_server iperf3=iperf3
}

need_tests() {
  need_lab
  need_package_tests
  need_kubelet
  need_bgp
  need_packages /usr/bin/python3=python3 /usr/sbin/dnsmasq=dnsmasq-base
  need_packages tcpdump=tcpdump socat=socat
  need_server promtool=prometheus
  need_cluster_api
  if ! have cloud-init; then
    need_packages cloud-init=cloud-init
    # Only a test may run it. Left enabled, it would try to configure this machine at its next boot.
    as_root touch /etc/cloud/cloud-init.disabled
  fi
}

need_slow_tests() {
  need_packages sfdisk=fdisk bsdtar=libarchive-tools dpkg-scanpackages=dpkg-dev openssl=openssl
  as_root "$ROOT/scripts/lib/vm-image"
  as_root "$ROOT/scripts/lib/node-root"
}

build() {
  say "Building"
  cargo build --manifest-path "$ROOT/Cargo.toml" --locked --workspace "$@"
}

# The lab's real kubelets run the CCM from this.
build_image() { "$ROOT/scripts/image" --profile dev "$PONTOON_BIN/pontoon-ccm.tar" >&2; }

# The tests of the packages pack these.
build_static() { "$ROOT/scripts/lib/build-static" dev "${PROGRAMS[@]}" >/dev/null; }
