//! The installer is killed before and after each of its calls, and is run again.
//!
//! A killed run leaves nothing but the state of the cluster and its files. Of several points in a row that have the
//! same state, such as those around calls that only read, one kill therefore stands for all.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use pontoon_lab::locked;
use pontoon_simulator::{GuestSpec, Phase, Verdict};

use crate::hosts::{Pve, Reply, Snapshot};
use crate::support::*;

const REMOVE: &str = "--remove";

/// Decides at a point, which is a call and its phase, whether to kill.
type Choice = Box<dyn FnMut(&str) -> bool + Send>;

struct Killer {
    choose: Choice,
    /// The state at the last point that was offered.
    seen: Option<Snapshot>,
    killed_at: Option<String>,
}

impl Killer {
    /// Whether the installer is dead by the end of this point.
    fn reach(&mut self, pve: &Pve, call: &str, phase: Phase) -> bool {
        let has_only_read = phase == Phase::After && call.contains(": pvesh get ");
        if self.killed_at.is_none() && !has_only_read {
            let (now, point) = (Some(pve.snapshot()), format!("{phase:?} {call}"));
            if std::mem::replace(&mut self.seen, now) != self.seen && (self.choose)(&point) {
                pve.kill_program();
                self.killed_at = Some(point);
            }
        }
        self.killed_at.is_some()
    }
}

/// Offers `choose` each point with a new state: around commands on hosts and in containers, and calls over HTTPS.
fn arm(pve: &Pve, choose: impl FnMut(&str) -> bool + Send + 'static) -> Arc<Mutex<Killer>> {
    let killer = Arc::new(Mutex::new(Killer { choose: Box::new(choose), seen: None, killed_at: None }));
    let (of_commands, of_calls) = (killer.clone(), killer.clone());
    pve.intercept(move |pve, command, carry_out| {
        let is_dead = |phase| locked(&of_commands).reach(pve, command, phase);
        let reply = (!is_dead(Phase::Before)).then(carry_out).filter(|_| !is_dead(Phase::After));
        reply.unwrap_or(Reply { status: Reply::KILLED, ..Reply::default() })
    });
    pve.watch_calls(move |pve, call, phase| {
        let path = call.path.split("UPID").next().unwrap();
        match locked(&of_calls).reach(pve, &format!("{} {path}", call.method), phase) {
            true => Verdict::Disconnect,
            false => Verdict::Continue,
        }
    });
    killer
}

/// Gives the point at which it was killed. Otherwise it must have succeeded.
fn run(pve: &Pve, killer: &Mutex<Killer>, args: &str, after: &str) -> Option<String> {
    let reply = pve.try_setup(args);
    let point = locked(killer).killed_at.take();
    assert!(point.is_some() || reply.status == 0, "after a kill {after}:\n{}{}", reply.stdout, reply.stderr);
    point
}

fn prepared() -> Arc<Pve> {
    let pve = cluster(9, 2);
    pve.host("pve1").write(DATACENTER_FIREWALL, "[OPTIONS]\nenable: 1\n");
    pve.watch_scripts("pve1");
    pve.publish_debian_image();
    pve
}

fn everything() -> String {
    format!("{ONE} {PAIR} --dhcp --template")
}

/// The state, and the files with their modes.
fn outline(pve: &Pve) -> BTreeSet<(usize, String)> {
    let Snapshot { state, files } = pve.snapshot();
    let files = files.iter().flat_map(|(place, files)| {
        files.iter().map(move |(path, (mode, _))| (0, format!("{place}: {} {mode:o}", path.display())))
    });
    without_chance(&state).lines().map(String::from).enumerate().chain(files).collect()
}

#[track_caller]
fn assert_installed(pve: &Pve, expected: &BTreeSet<(usize, String)>, after: &str) {
    let differing = &outline(pve) ^ expected;
    assert!(differing.is_empty(), "after a kill {after}: {:#?}", Vec::from_iter(differing.iter().take(20)));
    pve.assert_credentials_work(&[100, 101]);
}

fn undisturbed() -> BTreeSet<(usize, String)> {
    let pve = prepared();
    pve.setup(&everything());
    outline(&pve)
}

/// Each run goes on from the last one's kill, and is killed at the next point. Gives the points.
fn kill_in_turn(pve: &Pve, args: &str) -> Vec<String> {
    let mut used = BTreeSet::new();
    let killer = arm(pve, move |point| used.insert(point.to_owned()));
    let mut points = vec![String::new()];
    while let Some(point) = run(pve, &killer, args, points.last().unwrap()) {
        points.push(point);
    }
    points
}

#[test]
fn an_installation_and_its_removal_go_on_from_every_point() {
    let pve = prepared();
    let bare = pve.snapshot().lasting();

    let points = kill_in_turn(&pve, &everything()).join("\n");
    let some =
        ["Before pve1: pvesh create /cluster/sdn/zones", "After pve2: pct create", "After 101: lbagent init"];
    assert_has(&points, &some);
    assert_has(
        &points,
        &["After pve1: pvesh create /access/users/pontoon-k8s-ccm@pve/token", "After POST /nodes/pve1/qemu"],
    );
    assert_installed(&pve, &undisturbed(), "at every point");

    let points = kill_in_turn(&pve, REMOVE).join("\n");
    assert_has(&points, &["After pve2: pct destroy", "After pve1: pvesh delete /cluster/sdn/zones/k8s"]);
    assert_same(&pve.snapshot().lasting(), &bare);
}

#[test]
#[ignore = "takes minutes: `scripts/test --slow` runs it"]
fn a_change_goes_on_from_every_point() {
    let both = [prepared(), prepared()];
    for pve in &both {
        for host in ["pve1", "pve2"] {
            pve.host(host).shell("ip link add vmbr1 up type bridge");
        }
        pve.setup(&format!("{ONE} --dhcp"));
    }
    let network = "--network dmz,bridge=vmbr1,cidr=203.0.113.10/24,router=203.0.113.1";
    for change in [
        format!("--no-probe {PAIR} {network} --metrics --bgp-asn 64513 --bgp-peer 192.0.2.1,asn=64512"),
        "--management 192.0.2.11 --without network=dmz".into(),
    ] {
        both[0].setup(&change);
        assert!(kill_in_turn(&both[1], &change).len() > 8);
        let [expected, actual] = both.each_ref().map(|pve| {
            let files = pve.container(100).shell("cat /etc/lbmanager/lb*.yaml /etc/dnsmasq.d/pontoon*");
            (outline(pve), files)
        });
        assert_eq!((&actual.0 ^ &expected.0, actual.1), ([].into(), expected.1), "{change}");
    }
}

/// Kills one run at its point of this number, and lets the next one finish.
fn kill_once(pve: &Pve, args: &str, number: usize) -> Option<String> {
    let mut numbers = 0..;
    let killer = arm(pve, move |_| numbers.next() == Some(number));
    let point = run(pve, &killer, args, "")?;
    pve.intercept(|_, _, carry_out| carry_out());
    pve.watch_calls(|_, _, _| Verdict::Continue);
    run(pve, &killer, args, &point);
    Some(point)
}

#[test]
#[ignore = "takes minutes: `scripts/test --slow` runs it"]
fn after_a_single_kill_at_any_point_the_next_run_finishes() {
    let expected = undisturbed();
    for number in 0.. {
        let pve = prepared();
        let bare = pve.snapshot().lasting();
        let Some(point) = kill_once(&pve, &everything(), number) else {
            return assert!(number > 80, "there were only {number} points");
        };
        assert_installed(&pve, &expected, &point);
        // A removal has fewer points, so each of them has its turn.
        if let Some(point) = kill_once(&pve, REMOVE, number) {
            println!("removal: {point}");
        }
        assert_same(&pve.snapshot().lasting(), &bare);
    }
}

#[test]
fn a_container_that_is_half_made_is_not_made_twice_and_a_half_installation_can_be_removed() {
    let pve = cluster(9, 1);
    let bare = pve.snapshot().lasting();
    pve.intercept(|pve, command, carry_out| {
        if !command.contains("pct create") {
            return carry_out();
        }
        pve.simulator.add_guest(GuestSpec::container(100, "").unset("hostname").set("lock", "create"));
        pve.kill_program();
        Reply::failure("killed")
    });
    assert_eq!(pve.try_setup(ONE).status, Reply::KILLED);
    pve.refuses("", &["container 100 is half made", "pct unlock 100"]);
    pve.admin("sh -c 'pct unlock 100 && pct destroy 100'");
    pve.setup(REMOVE);
    assert_same(&pve.snapshot().lasting(), &bare);
}
