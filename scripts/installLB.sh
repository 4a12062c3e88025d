#!/bin/bash
# A Proxmox hookscript for a container that was made for liorokman/proxmox-cloud-provider. The container's
# description holds {"ip": "192.0.2.10", "mask": 24, "start": "192.0.2.100", "end": "192.0.2.199"}.
#
# Put pontoon-agent_*_amd64.deb and SHA256SUMS beside this file. The first start installs the package. Later starts
# only load the host's kernel modules, and need neither those files nor the internet.
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin LC_ALL=C

MODULES=(ip_vs_{rr,wrr,lc,wlc,sh,mh} nf_conntrack nf_conntrack_netlink nf_tables nft_{ct,nat,chain_nat,fib_inet})
# In the container, so that a restored or migrated one brings it along.
INSTALLED=/var/lib/pontoon/installed-by-hookscript

say() { printf 'installLB.sh: %s\n' "$*" >&2; }
die() { say "error: $*"; exit 1; }

# Runs the script $1 in the container, with the other arguments as its own.
inside() { pct exec "$vmid" -- sh -ec "$1" sh "${@:2}"; }

# Prints the egress address with its prefix, and the pool. Proxmox percent-encodes the description.
# shellcheck disable=SC2016 # Perl expands these.
read_description() {
  sed -n 's/^description: *//p' <<<"$config" | perl -MJSON::PP -MSocket=inet_pton,AF_INET -0777 -e '
    use strict;
    sub invalid { die "the description is not valid: $_[0]\n" }
    sub address { $_[0] =~ /\A[0-9.]+\z/ && inet_pton(AF_INET, $_[0]) or invalid("\"$_[0]\" is no IPv4 address") }
    sub prefix {
      return $_[0] + 0 if $_[0] =~ /\A[0-9]+\z/ && $_[0] <= 32;
      my $bits = $_[0] =~ /\./ ? unpack("B32", address($_[0])) : "";
      # A netmask, or its inverse.
      $bits =~ /\A(?|(?=.)(1*)0*|(0+)1+)\z/ or invalid("\"$_[0]\" is no prefix length or netmask");
      return length $1;
    }
    my $notes = <STDIN> =~ s/%([0-9a-f]{2})/chr hex $1/gier;
    $notes = $1 if $notes =~ /(\{[^{}]*"ip"[^{}]*\})/;
    my $values = eval { JSON::PP->new->decode($notes) };
    ref $values eq "HASH" or invalid($@ =~ s/ at -e line .*//sr || "it is no JSON object");
    exists $values->{$_} or die "the description lacks \x27$_\x27\n" for qw(ip mask start end);
    ref $values->{$_} and invalid("\"$_\" is neither text nor a number") for qw(ip mask start end);
    address($values->{$_}) for qw(ip start end);
    printf "%s/%d %s-%s\n", $values->{ip}, prefix($values->{mask}), @$values{qw(start end)};'
}

# Prints the package's path and its checksum.
find_package() {
  local folder named sum name
  folder=$(dirname "$(readlink -f "$0")")
  [[ -f $folder/SHA256SUMS ]] || die "put SHA256SUMS and the package that it names into $folder"
  named=$(grep -Eo '[0-9a-f]{64} +\*?(\./)?pontoon-agent_[^/[:space:]]*_amd64\.deb' "$folder/SHA256SUMS") || true
  [[ $named && $named != *$'\n'* ]] || die "$folder/SHA256SUMS must name exactly one pontoon-agent_*_amd64.deb"
  sum=${named%% *} name=pontoon-agent_${named#*pontoon-agent_}
  [[ -f $folder/$name ]] || die "put $name into $folder"
  sha256sum --check --status <<<"$sum  $folder/$name" ||
    die "$folder/$name does not match its checksum in SHA256SUMS: copy both again"
  printf '%s %s\n' "$sum" "$folder/$name"
}

warn_of_filters() {
  local rules=/etc/pve/firewall/$vmid.fw
  grep -q '^net.*firewall=1' <<<"$config" && grep -Eqs '^enable: *1' "$rules" &&
    grep -Eqs '^enable: *[1-9]' /etc/pve/firewall/cluster.fw || return 0
  if ! grep -Eq '^macfilter: *0' "$rules" || grep -Eiq '^ipfilter: *1|^\[ipset +ipfilter-net' "$rules"; then
    say "warning: Proxmox's MAC or IP filter drops the load balancer's traffic: turn both off under" \
      "Firewall > Options of container $vmid, and delete its IP sets named ipfilter-net*"
  fi
}

# Every part of this can be done again, so a start after a failure goes on where that one stopped.
# shellcheck disable=SC2016 # The container's shell expands these.
install() {
  local settings cidr range package sum deb
  settings=$(read_description) ||
    die 'write it like {"ip": "192.0.2.10", "mask": 24, "start": "192.0.2.100", "end": "192.0.2.199"}'
  read -r cidr range <<<"$settings"
  package=$(find_package)
  read -r sum deb <<<"$package"
  if grep -Eq "^net[0-9]+:.*\bip=${cidr%/*}/" <<<"$config"; then
    say "warning: eth0 has the egress address ${cidr%/*}, where the agent's API is never served:" \
      "give eth0 an address of its own"
  fi

  say "installing ${deb##*/} in container $vmid"
  # The mirrors are asked only if the container lacks a dependency. Its network may not be up yet.
  inside '
    deb=/var/tmp/pontoon-agent.deb
    trap "rm -f $deb" EXIT
    cat >$deb
    chmod 644 $deb
    echo "$1  $deb" | sha256sum --check --quiet
    export DEBIAN_FRONTEND=noninteractive
    dpkg --configure -a || true
    get() { apt-get install --yes --no-install-recommends -o DPkg::Lock::Timeout=120 $deb; }
    get 2>/dev/null && exit
    for pause in 1 2 4 0; do apt-get update --error-on=any && break; sleep $pause; done
    get' "$sum" <"$deb" ||
    die "the package could not be installed: if it needs Debian's mirrors, let the container reach them, and restart it"

  # `lbagent init` keeps the config and the certificates that the predecessor made.
  inside '
    for pause in 1 2 4 8; do systemctl show --property=Version >/dev/null 2>&1 && break; sleep $pause; done
    # A new certificate names the addresses that the container has at this moment.
    systemctl start network-online.target || true
    if [ -e /etc/lbmanager/lbmanager.yaml ]; then
      /usr/bin/lbagent init
    else
      /usr/bin/lbagent init --cidr "$1" --range "$2"
    fi
    /usr/bin/lbagent check
    if [ -e /usr/local/bin/lbmanager ]; then
      systemctl disable --now lbmanager || true
      # Its lbctl would be found before ours.
      for old in lbctl lbmanager; do
        [ ! -e /usr/local/bin/$old ] || mv /usr/local/bin/$old /usr/local/bin/$old.predecessor
      done
    fi
    systemctl enable lbagent
    systemctl start lbagent
    mkdir -p "${3%/*}"
    touch "$3"' "$cidr" "$range" "$INSTALLED" </dev/null ||
    die "the agent could not be started: put right what is reported above, and restart the container"
  say "the agent is serving"
}

(($# == 2)) || die "Proxmox runs this as \`installLB.sh VMID PHASE\`: set it with \`pct set VMID --hookscript\`"
vmid=$1
case $2 in
  pre-start)
    # A failure here would keep the container from starting, and `lbagent check` names whatever is missing.
    { modprobe ip_vs conn_tab_bits=20 && modprobe -a "${MODULES[@]}"; } ||
      say "warning: the host could not load all of the IPVS and nftables modules"
    ;;
  post-start)
    config=$(pct config "$vmid" </dev/null)
    warn_of_filters
    # shellcheck disable=SC2016
    state=$(inside '[ ! -e "$1" ] || echo installed' "$INSTALLED" </dev/null)
    [[ $state == installed ]] || install
    ;;
esac
