//! The simulator is as awkward on the wire as Proxmox is. Were it not, the other tests would prove little.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use pontoon_simulator::{GuestSpec, HostState, Version};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::Proxmox;

/// Sends a request by hand, and reads until the server closes the connection.
async fn exchange(pve: &Proxmox, request_line: &str, rest: &str) -> String {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(pve.ca_pem().as_bytes()).unwrap()).unwrap();
    // The client has installed a provider.
    let provider = rustls::crypto::CryptoProvider::get_default().unwrap().clone();
    let config = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let config = config.with_root_certificates(roots).with_no_client_auth();
    let tls = ClientConnection::new(config.into(), "localhost".try_into().unwrap()).unwrap();
    let (address, token) = (pve.url().replace("https://", ""), &pve.token);
    let request = format!(
        "{request_line} HTTP/1.1\r\nAuthorization: PVEAPIToken={}={}\r\n{rest}",
        token.id, token.secret
    );
    let converse = move || {
        let mut stream = StreamOwned::new(tls, TcpStream::connect(address).unwrap());
        stream.sock.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        let mut reply = vec![];
        let end = stream.read_to_end(&mut reply).map_err(|error| error.kind());
        assert!(matches!(end, Ok(_) | Err(std::io::ErrorKind::UnexpectedEof)), "{end:?}");
        String::from_utf8(reply).unwrap()
    };
    tokio::task::spawn_blocking(converse).await.unwrap()
}

#[tokio::test]
async fn version_8_gives_an_errors_text_only_in_the_reason_phrase() {
    let pve = Proxmox::of(Version::V8).await;
    let reply = exchange(&pve, "GET /api2/json/nodes/pve1/qemu/100/config", "\r\n").await;
    assert!(
        reply.starts_with(
            "HTTP/1.1 500 Configuration file 'nodes/pve1/qemu-server/100.conf' does not exist\r\n"
        )
    );
    assert!(reply.ends_with("\r\n\r\n{\"data\":null}"), "{reply}");
}

#[tokio::test]
async fn a_connection_is_closed_after_five_idle_seconds() {
    let (pve, started) = (Proxmox::start().await, Instant::now());
    assert!(exchange(&pve, "GET /api2/json/cluster/nextid", "\r\n").await.contains(r#"{"data":"100"}"#));
    assert!(started.elapsed() >= Duration::from_secs(5));
}

#[tokio::test]
async fn chunked_bodies_and_bodies_on_delete_are_not_implemented() {
    let pve = Proxmox::start().await;
    for (line, rest) in [
        ("POST /api2/json/pools", "Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n"),
        ("DELETE /api2/json/nodes/pve1/qemu/100", "Content-Length: 7\r\n\r\npurge=1"),
    ] {
        assert!(exchange(&pve, line, rest).await.starts_with("HTTP/1.1 501 "), "{line}");
    }
}

#[tokio::test]
async fn a_dead_hosts_vms_are_listed_as_running_for_five_minutes() {
    let pve = Proxmox::with(pontoon_simulator::Options { time_scale: 1.0, ..Default::default() }).await;
    pve.add_guest(GuestSpec::vm(100, "a").on("pve3").running());
    pve.set_host_state("pve3", HostState::Offline);
    let status = || pve.admin("GET", "/cluster/resources", &[("type", "vm")]).unwrap()[0]["status"].take();
    pve.advance(Duration::from_secs(200));
    assert_eq!(status(), "running");
    pve.advance(Duration::from_secs(100));
    assert_eq!(status(), "unknown");
}

#[tokio::test]
async fn requests_are_held_to_the_published_schema() {
    let pve = Proxmox::start().await;
    if !pontoon_simulator::schema::is_loaded() {
        // Past the test harness, which shows nothing of a test that passes.
        return std::io::stderr().write_all(b"SKIPPED: the schema check needs PONTOON_TEST_DATA\n").unwrap();
    }
    pve.add_guest(GuestSpec::vm(100, "a"));
    for (key, value) in [
        ("colour", "red"),
        ("onboot", "true"),
        ("cores", "0"),
        ("bios", "uefi"),
        ("name", "not_dns"),
        ("net0", "virtio,bridge=vmbr0,tag=5000"),
        ("scsi1", "local-lvm:1,ssd=1,fast=1"),
        ("smbios1", "serial=h=a;i=100"),
        ("sshkeys", "ssh-ed25519+AAAA"),
    ] {
        let refusal = pve.admin("PUT", "/nodes/pve1/qemu/100/config", &[(key, value)]).unwrap_err();
        assert!(refusal.status == 400 && refusal.errors.contains_key(key), "{refusal}");
    }
}
