//! `pontoon-ccm doctor`, on Proxmox alone.

use std::net::TcpListener;

use pontoon_lab::tokens::{self, INSTALLATION, POOL};
use pontoon_proxmox::access::Controller;
use pontoon_simulator::{Grant, GuestSpec, HostState, Options, Simulator, Version};
use serde_json::{Value, json};

use crate::support::{Diagnosis, Output, Proxmox, TOKEN, program, with_file};

async fn start(options: Options) -> Proxmox {
    Proxmox::like_installers(options, Controller::Ccm).await
}

async fn doctor(pve: &Proxmox, changes: Value) -> Diagnosis {
    let command = program("pontoon-ccm", "doctor --skip-kubernetes");
    pve.doctor(&mut with_file(command, "--cloud-config", &pve.cloud_config(changes))).await
}

#[tokio::test]
async fn the_exit_code_tells_health_from_warnings_failures_and_usage() {
    let pve = start(Options::standalone()).await;
    let run = async |flags: &str, changes| {
        let command = program("pontoon-ccm", &format!("doctor --skip-kubernetes {flags}"));
        Output::of(&mut with_file(command, "--cloud-config", &pve.cloud_config(changes))).await
    };
    let healthy = run("--strict", json!({})).await.succeeded();
    assert!(healthy.stdout.contains("Proxmox, region lab\n  ok       tls "), "{}", healthy.stdout);
    assert!(healthy.stdout.ends_with("0 with a warning, 0 failed\n"));
    let insecure = || json!({"insecure": true, "ca_file": null});
    assert!(run("", insecure()).await.succeeded().stdout.contains("is not verified"));
    assert_eq!(run("--strict", insecure()).await.code, Some(3));
    assert_eq!(run("", json!({"token_secret": "wrong"})).await.code, Some(1));
    assert_eq!(run("-o yaml", json!({})).await.code, Some(2));
}

#[tokio::test]
async fn each_fault_of_the_connection_has_its_remedy() {
    let (pve, stranger) =
        (start(Options::default()).await, Simulator::start(Options::standalone()).await.unwrap());
    doctor(&pve, json!({}))
        .await
        .has(&["warning url", "one URL for 3 hosts"])
        .has(&["ok quorum"])
        .has_no("failed");
    let wrong_ca = pve.write("other.pem", stranger.ca_pem());
    doctor(&pve, json!({"ca_file": wrong_ca}))
        .await
        .has(&["failed tls", "pve-root-ca.pem"])
        .has_no("ok token");
    doctor(&pve, json!({"token_secret": "wrong"})).await.has(&["failed token", "check the token's ID"]);
    doctor(&pve, json!({"tokenid": "x"})).await.has(&["failed config", "tokenid"]);
    doctor(&pve, json!({"urls": [pve.url(), stranger.url()]})).await.has(&["ok tls"]).has(&["failed tls"]);

    let second = pve.listen("pve2", TcpListener::bind("127.0.0.1:0").unwrap()).unwrap();
    let both = || json!({"urls": [second, pve.url()]});
    doctor(&pve, both()).await.has_no("warning").has_no("failed");
    pve.set_host_state("pve2", HostState::Offline);
    doctor(&pve, both())
        .await
        .has(&["warning url"])
        .has(&["warning hosts", "pve2 is offline"])
        .has_no("failed");
    doctor(&pve, json!({"urls": [second]})).await.has(&["failed url"]);
    pve.set_host_state("pve3", HostState::Offline);
    doctor(&pve, both()).await.has(&["failed quorum", "pvecm status"]);
}

#[tokio::test]
async fn its_pveum_lines_cure_a_token_that_has_nothing() {
    for (version, lines) in [(Version::V8, 2), (Version::V9, 3)] {
        let pve = Proxmox::start(Options { version, ..Options::standalone() }, &[]).await;
        let before = doctor(&pve, json!({})).await;
        before
            .has(&["failed privileges", "Sys.Audit on /,"])
            .has(&["failed privileges", "VM.Audit on /pool/pontoon"]);
        assert_eq!(before.text().contains("VM.GuestAgent.Audit"), version == Version::V9);
        assert_eq!(pve.paste(&before.text()).await, lines);
        doctor(&pve, json!({})).await.has_no("warning").has_no("failed").has(&["ok quorum"]);
    }
}

#[tokio::test]
async fn a_token_for_one_pool_is_enough() {
    let pve = Proxmox::start(Options::standalone(), &["Sys.Audit"]).await;
    pve.add_guest(GuestSpec::vm(100, "node").pool("k8s"));
    pve.grant(TOKEN, Grant::new("/pool/k8s", ["VM.Audit", "VM.GuestAgent.Audit"]));
    doctor(&pve, json!({})).await.has_no("warning").has_no("failed");
}

#[tokio::test]
async fn a_token_that_can_run_commands_in_guests_fails() {
    let pve = start(Options { version: Version::V8, ..Options::standalone() }).await;
    pve.grant(TOKEN, Grant::new(&format!("/pool/{POOL}"), ["VM.Monitor"]));
    doctor(&pve, json!({})).await.has(&["failed privileges", "has VM.Monitor on /pool/pontoon-lab"]);
}

#[tokio::test]
async fn a_token_that_reads_every_guest_fails_until_its_lines_have_been_pasted() {
    let pve = Proxmox::start(Options::standalone(), &[]).await;
    pve.admin("PUT", "/access/acl", &[("path", "/"), ("roles", "PVEAuditor"), ("tokens", TOKEN)]).unwrap();
    let wide = doctor(&pve, json!({})).await;
    wide.has(&[
        "failed privileges",
        "VM.Audit",
        "pveum acl delete / --roles PVEAuditor --tokens 'pontoon@pve!test'",
    ]);
    pve.paste(&wide.text()).await;
    pve.paste(&doctor(&pve, json!({})).await.text()).await;
    doctor(&pve, json!({}))
        .await
        .has_no("warning")
        .has_no("failed")
        .has(&["ok privileges", "no more than it needs"]);
}

#[tokio::test]
async fn the_installers_token_passes_and_with_an_earlier_versions_grant_is_sent_to_the_installer() {
    let pve = Proxmox::start(Options::standalone(), &[]).await;
    let token = tokens::install(&pve, "k8s").unwrap().ccm;
    let credentials = || json!({"token_id": token.id, "token_secret": token.secret});
    doctor(&pve, credentials()).await.has_no("warning").has_no("failed");
    let user = INSTALLATION.user(Controller::Ccm);
    pve.admin("PUT", "/access/acl", &[("path", "/"), ("roles", "Pontoon-lab-CCM"), ("users", &user)])
        .unwrap();
    doctor(&pve, credentials())
        .await
        .has(&["failed privileges", "setup-proxmox --name lab --restrict-tokens"]);
}
