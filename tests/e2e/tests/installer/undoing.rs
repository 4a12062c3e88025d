//! A change that was interrupted can be taken back.

use crate::hosts::{Pve, Reply};
use crate::support::*;

/// Runs the installer until a command with these words fails.
fn stop_at(pve: &Pve, words: &'static str, args: &str) {
    pve.intercept(move |_, command, carry_out| match command.contains(words) {
        true => Reply::failure("cut short"),
        false => carry_out(),
    });
    assert_has(&pve.try_setup(args).stderr, &["cut short"]);
    pve.intercept(|_, _, carry_out| carry_out());
}

#[test]
fn a_change_that_has_reached_the_files_is_undone() {
    let pve = cluster(9, 1);
    pve.host("pve1").shell("ip link add vmbr1 up type bridge");
    pve.setup(ONE);
    let before =
        (pve.agent_config(100), pve.state().guests[&100].config.clone(), pve.host("pve1").read(RECORD));
    let change = "--no-probe --admin-sources 192.0.2.0/28 --range 192.0.2.100-192.0.2.199 \
                  --network dmz,bridge=vmbr1,cidr=203.0.113.10/25,router=203.0.113.1";
    stop_at(&pve, "100: systemctl restart lbagent", change);
    assert_has(&pve.container(100).read(AGENT_CONFIG), &["192.0.2.0/28"]);
    let said = pve.setup("--without admin-sources --without network=dmz --range 192.0.2.100-192.0.2.149");
    assert_has(&said, &["restart the agent"]);
    assert_eq!(
        (pve.agent_config(100), pve.state().guests[&100].config.clone(), pve.host("pve1").read(RECORD)),
        before
    );
}

#[test]
fn the_removal_of_the_second_container_is_cancelled() {
    let pve = cluster(9, 3);
    pve.setup(&format!("{FLAT_PAIR} --hosts pve1,pve3"));
    let before = (pve.agent_config(100), pve.agent_config(101), pve.host("pve1").read(RECORD));
    stop_at(&pve, "pct destroy", "--management 192.0.2.11");
    pve.refuses(
        "--no-probe --management 192.0.2.11,192.0.2.15",
        &["was set up with --management 192.0.2.11,192.0.2.12"],
    );
    pve.admin("pct stop 100");
    pve.refuses("", &[&format!("repair the pair first, by a run with {PAIR}")]);
    pve.setup(PAIR);
    assert_eq!((pve.agent_config(100), pve.agent_config(101), pve.host("pve1").read(RECORD)), before);
    assert_has(&pve.changes_nothing(""), &["Nothing needs to change"]);
}
