//! Network namespaces with one interface on a bridge. They have no name, so they and their links end with the process
//! that holds them, even after `kill -9`.

use std::fs::File;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, anyhow, bail};
use ipnet::Ipv4Net;
use nix::sched::{CloneFlags, setns, unshare};
use serde_json::Value;

use super::findings::Skipped;
use crate::command;
use crate::host::Host;

/// Runs in the new namespace. The host's end of the link has the highest MAC address and the bridge's MTU, because a
/// bridge takes the lowest of each from its ports.
///
/// The agents take a host that answers their ARP probes for a reserved address to be a conflict. The kernel answers a
/// probe only from the table `local`, so the address's route is moved to another.
const ATTACH: &str = r#"
host=$1 link=$2 bridge=$3 mtu=$4 mac=$5 cidr=$6 address=${6%/*}
shift 6
(echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6) 2>/dev/null || true
ip link add eth0 address "$mac" mtu "$mtu" gso_max_segs 1 type veth \
    peer name "$link" address fe:ff:ff:ff:ff:ff mtu "$mtu" netns "$host"
ip link set lo up
ip link set eth0 up
ip address add "$cidr" dev eth0
ip route add local "$address" dev eth0 table 1
ip rule add lookup 1
ip route delete local "$address" table local
nsenter --net="$host" ip link set dev "$link" master "$bridge" up
"#;

/// Prints the size of the largest packet, up to $2, that reaches $1 unfragmented and is answered. It is 0 if none does.
const LARGEST_PACKET: &str = r#"
command -v ping >/dev/null || { echo "there is no ping: run apt install iputils-ping" >&2; exit 1; }
peer=$1 full=$2 good=68 bad=$2
passes() { ping -n -c 1 -i 0.2 -M do -s $(($1 - 28)) -w "$2" "$peer" >/dev/null 2>&1; }
if ! passes $good 10; then
    good=0
elif passes "$full" 5; then
    good=$full
else
    while [ $((bad - good)) -gt 1 ]; do
        size=$(((good + bad) / 2))
        if passes $size 1; then good=$size; else bad=$size; fi
    done
fi
echo "$good"
"#;

/// Runs a command in a new namespace, and leaves the host's own open as descriptor 3.
const IN_NEW_NAMESPACE: &str = r#"exec 3</proc/self/ns/net; exec unshare --net "$@""#;

/// A bridge as one host has it.
pub struct Bridge {
    pub name: String,
    pub mtu: u32,
}

impl Bridge {
    pub fn on(host: &Host, name: &str) -> Result<Self> {
        let links: Vec<Value> =
            serde_json::from_str(&host.run(&["ip", "-json", "-details", "link", "show", "type", "bridge"])?)
                .with_context(|| format!("`ip -json` on {} printed no list", host.name))?;
        match links.iter().find(|link| link["ifname"] == name).and_then(|link| link["mtu"].as_u64()) {
            Some(mtu) => Ok(Self { name: name.into(), mtu: mtu.try_into()? }),
            None => bail!(Skipped(format!("{} has no Linux bridge {name}", host.name))),
        }
    }

    /// The arguments of [`ATTACH`]. The MAC address follows from the IP address, so no ARP cache is ever out of date.
    fn attachment(&self, host_namespace: &str, address: Ipv4Net) -> Vec<String> {
        let link = format!("pontoon{}", hex::encode(&uuid::Uuid::new_v4().as_bytes()[..4]));
        let mac =
            address.addr().octets().iter().fold("02:c4".to_owned(), |mac, byte| format!("{mac}:{byte:02x}"));
        vec![host_namespace.into(), link, self.name.clone(), self.mtu.to_string(), mac, address.to_string()]
    }

    /// Sends packets to `peer` from a namespace on `host`, and returns the size of the largest that is answered.
    pub fn largest_packet_from(&self, host: &Host, address: Ipv4Net, peer: Ipv4Addr) -> Result<u32> {
        let script = format!("trap 'ip link delete eth0' EXIT{ATTACH}{LARGEST_PACKET}");
        let mut args = self.attachment("/proc/self/fd/3", address);
        args.extend([peer.to_string(), self.mtu.to_string()]);
        read_size(&host.shell("sending test packets", IN_NEW_NAMESPACE, &shell_line(&script, &args), b"")?)
    }
}

fn shell_line<'a>(script: &'a str, args: &'a [String]) -> Vec<&'a str> {
    ["/bin/sh", "-ec", script, "sh"].into_iter().chain(args.iter().map(String::as_str)).collect()
}

fn read_size(printed: &str) -> Result<u32> {
    printed
        .trim()
        .parse()
        .with_context(|| format!("sending test packets printed {printed:?}, which is no size"))
}

/// A namespace on this host.
pub struct Namespace {
    handle: File,
    pub address: Ipv4Addr,
    pub mtu: u32,
}

impl Namespace {
    pub fn attach(bridge: &Bridge, address: Ipv4Net) -> Result<Self> {
        let handle = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            Ok(File::open("/proc/thread-self/ns/net")?)
        });
        let namespace = Self {
            handle: handle.context("cannot make a network namespace")?,
            address: address.addr(),
            mtu: bridge.mtu,
        };
        let args = bridge.attachment(&format!("/proc/{}/ns/net", std::process::id()), address);
        namespace.run(&format!("connecting a namespace to {}", bridge.name), &shell_line(ATTACH, &args))?;
        Ok(namespace)
    }

    /// Sockets that `work` opens stay in the namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            setns(&self.handle, CloneFlags::CLONE_NEWNET).context("cannot enter a network namespace")?;
            work()
        })
    }

    fn run(&self, shown: &str, argv: &[&str]) -> Result<String> {
        self.enter(|| command::run(shown, argv, b""))
    }

    pub fn set_gateway(&self, gateway: Ipv4Addr) -> Result<()> {
        self.run(
            "adding a namespace's route",
            &["ip", "route", "add", "default", "via", &gateway.to_string()],
        )
        .map(drop)
    }

    /// The size of the largest packet, up to `full`, that `peer` answers.
    pub fn largest_packet(&self, peer: Ipv4Addr, full: u32) -> Result<u32> {
        read_size(&self.run(
            "sending test packets",
            &shell_line(LARGEST_PACKET, &[peer.to_string(), full.to_string()]),
        )?)
    }
}

impl Drop for Namespace {
    /// The kernel would remove the link too, but only a moment after the address has been given back.
    fn drop(&mut self) {
        let _ = self.run("removing a namespace's link", &["ip", "link", "delete", "eth0"]);
    }
}

/// A namespace belongs to a thread, so whatever changes it runs on a thread that ends with it.
fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| scope.spawn(work).join()).map_err(|_| anyhow!("a thread has failed"))?
}
