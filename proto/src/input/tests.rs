use std::net::IpAddr;

use super::*;

type Settings = (u16, Vec<IpAddr>, Option<bool>);

fn read(bytes: &[u8]) -> Result<Settings, String> {
    let text = read_text_from(bytes).map_err(|error| error.to_string())?;
    let document = Document::parse(&text, Path::new("f.yaml")).map_err(|mistakes| mistakes.to_string())?;
    let settings = {
        let map = document.root().map().get("grpc").map();
        let (hosts, tls) = (map.get("peerHosts").parse_list(), map.get("tls").boolean());
        map.get("port").required().parse().map(|port| (port, hosts, tls))
    };
    document.finish(settings).map_err(|mistakes| mistakes.to_string())
}

#[test]
fn untidy_files_read_like_clean_ones() {
    let clean = "grpc:\n  port: 9999\n  peerHosts: [192.0.2.1, 192.0.2.2]\n  tls: true\n";
    let expected = (9999, vec![[192, 0, 2, 1].into(), [192, 0, 2, 2].into()], Some(true));
    let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [
        clean.as_bytes(),
        &utf16,
        clean.replace(' ', "\u{a0}").as_bytes(),
        format!("\u{feff}---\n{clean}---\n").replace('\n', "\r\n").as_bytes(),
        b"GRPC:\n  Port: ' 9999 '\n  peer_hosts: 192.0.2.1 , 192.0.2.2,\n  tls: 'Yes'\n",
        br#"{"grpc": {"port": "9999", "peerHosts": ["192.0.2.1", "192.0.2.2"], "tls": 1}}"#,
        b"grpc:\n  <<: {port: 1, tls: on}\n  port: 9999\n  peerHosts: [192.0.2.1, 192.0.2.2]\n",
    ] {
        assert_eq!(read(file), Ok(expected.clone()), "{}", String::from_utf8_lossy(file));
    }
}

#[test]
fn all_mistakes_are_named_with_file_line_and_key() {
    let message = read(b"grpc:\n  prot: 1\n  peerHosts:\n    - 192.0.2.1\n    - lb2\n  tls: no\n  TLS: no\n")
        .unwrap_err();
    assert_eq!(
        message.lines().collect::<Vec<_>>(),
        [
            "f.yaml:1: grpc.port: is missing: add it",
            "f.yaml:2: grpc.prot: is not a known key: those here are peerHosts, port, tls",
            "f.yaml:5: grpc.peerHosts[1]: \"lb2\" is not an IP address such as 192.0.2.1",
            "f.yaml:7: grpc.TLS: is given twice: remove one",
        ]
    );
    assert!(read(b"grpc:\n  port: [1\n").unwrap_err().contains("not valid YAML"));
    assert_eq!(read(b"grpc: 5").unwrap_err().lines().count(), 1);
}

#[test]
fn files_past_the_limits_are_refused() {
    assert!(read("[".repeat(40).as_bytes()).unwrap_err().contains("f.yaml:1"));
    assert!(
        read(format!("{}{}", "[".repeat(40), "]".repeat(40)).as_bytes()).unwrap_err().contains("32 levels")
    );
    assert!(read(&vec![b'#'; limits::FILE_BYTES + 1]).unwrap_err().contains("16 MiB"));
    let doubling: String = (1..40).map(|n| format!("k{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    assert!(read(format!("k0: &a0 x\n{doubling}").as_bytes()).unwrap_err().contains("limit of"));
}

#[test]
fn neither_aliases_nor_commas_get_round_the_limits() {
    let cause = |text: String| Document::parse(&text, Path::new("f.yaml")).err().map(|all| all.to_string());
    let merges = |count| {
        let link = |n| format!("- &a{} {}*a{n}{}\n", n + 1, "{<<: ".repeat(16), "}".repeat(16));
        format!("- &a0 x\n{}", (0..count).map(link).collect::<String>())
    };
    assert_eq!(cause(merges(15)), None);
    assert!(cause(merges(200)).unwrap().contains("limit of 256 levels"));
    let repeated = |text: String| format!("- &a x{text}\n{}", "- *a\n".repeat(4096));
    assert!(cause(repeated("x".repeat(1 << 14))).unwrap().contains("limit of 64 MiB"));
    assert!(cause(repeated(",x".repeat(256))).unwrap().contains("limit of 1000000 values"));
}

#[test]
fn a_value_that_is_joined_to_its_key_is_not_shown() {
    assert_eq!(
        read(b"grpc: {port: 1, password:hunter2}").unwrap_err(),
        "f.yaml:1: grpc.password...: is not a known key: put a space after its colon; \
         those here are peerHosts, port, tls"
    );
}

#[test]
fn a_mistake_is_one_short_line_whatever_it_quotes() {
    let document = Document::parse(&format!("{}: 1", "k".repeat(900)), Path::new("f.yaml")).unwrap();
    document.root().map().get("a").mistake(format!("x\n{}", "y".repeat(5000)));
    let mistakes = document.finish(Some(())).unwrap_err().0;
    assert_eq!(mistakes[0].message, format!("x\\n{}...", "y".repeat(997)));
    assert_eq!(mistakes[1].key, format!("{}...", "k".repeat(80)));
}

#[test]
fn a_duration_that_overflows_is_refused() {
    assert_eq!(parse_duration("1h 30m500ms"), Ok(Duration::from_millis(5_400_500)));
    for text in ["18446744073709551615s 1000ms", "18446744073709551615.5s500ms", "", "1h 0"] {
        assert!(parse_duration(text).unwrap_err().0.contains("is not a duration"), "{text}");
    }
}

#[test]
fn a_capital_m_means_minutes() {
    assert_eq!(parse_duration("5M"), Ok(Duration::from_mins(5)));
    assert_eq!(parse_duration(" 90 "), Ok(Duration::from_secs(90)));
    assert!(parse_duration("-1s").is_err());
}
