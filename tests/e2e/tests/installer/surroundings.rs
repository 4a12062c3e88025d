//! What the administrator has changed round an installation, and what has failed there.

use pontoon_simulator::HostState;

use crate::support::*;

#[test]
fn dnsmasq_keeps_the_users_lines_in_both_containers() {
    const CONFIG: &str = "/etc/dnsmasq.d/pontoon.conf";
    const OWN: &str = "/etc/dnsmasq.d/own.conf";
    let pve = cluster(9, 2);
    pve.setup(&format!("{ONE} --dhcp"));
    let (first, grow) = (pve.container(100), format!("--no-probe {PAIR}"));
    let hosts = ["dhcp-host=bc:24:11:00:00:01,198.51.100.250", "dhcp-host = node2, 198.51.100.251 # mail"];
    let edited = format!("{}{}\n", first.read(CONFIG).replace(",7d", ",12h # short"), hosts[0]);
    first.write(OWN, hosts[1]);
    let leases = (0..3).map(|it| format!("1900000000 bc:24:11:00:00:0{} 198.51.100.25{it} * *\n", it + 1));
    first.write("/var/lib/misc/dnsmasq.leases", String::from_iter(leases));

    first.write(CONFIG, edited.replace(".192,", ".200,"));
    pve.refuses(
        &grow,
        &["overlaps 198.51.100.224-198.51.100.254", "change it to 198.51.100.192,198.51.100.223"],
    );
    first.write(CONFIG, &edited);
    pve.setup(&grow);
    let assert_serves = |vmid, range: &str| {
        let text = pve.container(vmid).shell("cat /etc/dnsmasq.d/*");
        assert_has(
            &text,
            &[hosts[0], hosts[1], ":03,198.51.100.252", &format!("={range},255.255.255.0,12h # short")],
        );
        assert_eq!(text.matches("dhcp-range").count(), 1, "{text}");
        pve.container(vmid).shell("dnsmasq --test --conf-dir=/etc/dnsmasq.d");
    };
    assert_serves(100, "198.51.100.192,198.51.100.223");
    assert_serves(101, "198.51.100.224,198.51.100.254");

    // A fault in another file leaves the running dnsmasq alone.
    first.write(OWN, "nonsense\n");
    pve.take_commands();
    assert_has(&pve.try_setup("--management 192.0.2.11").stderr, &["line 1 of /etc/dnsmasq.d/own.conf"]);
    assert!(!pve.take_commands().contains(&"100: systemctl restart dnsmasq".into()));
    first.write(OWN, hosts[1]);
    pve.setup("");
    assert_serves(100, "198.51.100.192,198.51.100.254");
}

#[test]
fn no_container_is_made_from_a_template_that_a_token_could_have_uploaded() {
    const PLANTED: &str = "pontoon-k8s:vztmpl/debian-13-standard_99.0-1_amd64.tar.zst";
    let pve = cluster(9, 1);
    pve.admin("pvesm add dir mixed --path /srv/mixed --content iso,vztmpl,snippets");
    pve.refuses(&format!("{ONE} --storage mixed"), &["also holds snippets, vztmpl"]);
    pve.setup(ONE);
    pve.simulator.edit_options(|options| {
        options.storages.iter_mut().find(|it| it.name == "pontoon-k8s").unwrap().content.push("vztmpl".into())
    });
    pve.simulator.add_volume("pve1", PLANTED, 1 << 20);
    pve.refuses(&format!("{SECOND} --os-template {PLANTED}"), &["a provider's token could replace"]);
    pve.take_commands();
    pve.setup(SECOND);
    let made = pve.take_commands().into_iter().find(|command| command.contains("pct create")).unwrap();
    assert!(made.contains(":vztmpl/debian-13") && !made.contains(PLANTED), "{made}");
}

#[test]
fn a_report_is_written_when_a_host_is_down_or_gone() {
    let pve = cluster(9, 2);
    pve.setup(&format!("{ONE} {PAIR}"));
    pve.simulator.set_host_state("pve2", HostState::Offline);
    pve.intercept(|_, command, carry_out| match command.contains("100: lbctl") {
        true => crate::hosts::Reply::failure("no agent could be reached"),
        false => carry_out(),
    });
    assert_eq!(pve.run("pve1", "dist/setup-proxmox --check").status, 1);
    assert_has(
        &pve.host("pve1").read("/root/pontoon-k8s-report.txt"),
        &["no quorum", "k8s-lb2 is on pve2, which is offline", "== Agent k8s-lb1"],
    );

    // `pvecm delnode` leaves the host's folder.
    pve.simulator.set_host_state("pve2", HostState::Online);
    pve.host("pve1").shell("cd /etc/pve/nodes; mkdir -p gone/lxc; mv pve2/lxc/101.conf gone/lxc");
    pve.refuses("", &["gone, which is not in the cluster", "delete /etc/pve/nodes/gone/lxc/101.conf"]);
}

#[test]
fn a_command_with_one_tag_can_be_repeated_and_peers_may_move_to_another_network() {
    let pve = cluster(9, 3);
    let command = format!("{ONE} {PAIR} --tag 5000");
    pve.setup(&command);
    let move_peers = |peers: &str| {
        pve.admin(&format!("pvesh set /cluster/sdn/zones/k8s --peers {peers}"));
        pve.admin("pvesh set /cluster/sdn");
    };
    for number in 1..=3 {
        let script =
            format!("ip link add vmbr1 up type bridge; ip address add 198.18.0.{number}/24 dev vmbr1");
        pve.host(&format!("pve{number}")).shell(&script);
    }
    move_peers("198.18.0.1,198.18.0.2");
    assert_has(&pve.changes_nothing(&command), &["warning: pve3 is not among the peers"]);
    pve.refuses("--tag 500", &["was set up with --tag 5000,100001"]);

    move_peers("198.18.0.1,198.18.0.2,198.18.0.3");
    pve.host("pve1").write(DATACENTER_FIREWALL, "[OPTIONS]\nenable: 1\n");
    let said = pve.setup("");
    assert!(!said.contains("SDN"), "{said}");
    assert_eq!(
        pve.state().firewall["/cluster/firewall/rules"][0]["source"],
        "198.18.0.1,198.18.0.2,198.18.0.3"
    );
}
