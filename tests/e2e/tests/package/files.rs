//! The files in `dist/`.

use std::collections::BTreeSet;

use anyhow::Result;
use pontoon_e2e::read;
use pontoon_lab::{Lab, Options};
use serde_json::{Value, json};

use crate::{DEB, VERSION, checked_files, clusterctl, package, shell};

const NOTICES: &str = "THIRD-PARTY-NOTICES.txt";

/// Hosts with no way out.
async fn offline() -> Result<Lab> {
    Lab::start(Options { agents: 0, nodes: 0, ..Options::bare() }).await
}

#[tokio::test]
async fn every_file_is_there_with_its_checksum_and_a_second_run_gives_the_same_bytes() -> Result<()> {
    let lab = offline().await?;
    let (host, dist) = (lab.client(), lab.dir().join("a space, ü, 100% #1"));
    let run = async |script: &str| shell(host, &dist, script).run().await;
    let packing = package(host, &dist).env("SOURCE_DATE_EPOCH", "1700000000");
    packing.clone().arg(format!("--tag=v{VERSION}")).run().await?;

    let (summed, sums) = (checked_files(host, &dist).await?, run("cat SHA256SUMS").await?);
    let mut wanted =
        Vec::from([DEB, "setup-proxmox", "installLB.sh", "lbctl-linux-amd64", NOTICES].map(String::from));
    for program in ["pontoon-ccm", "pontoon-capi"] {
        wanted.extend([
            program.into(),
            format!("{program}-{VERSION}.tar"),
            format!("{program}-{VERSION}.tgz"),
        ]);
    }
    for name in ["metadata", "infrastructure-components", "cluster-template"] {
        wanted.push(format!("infrastructure-pontoon/v{VERSION}/{name}.yaml"));
    }
    wanted.retain(|name| !summed.contains(name));
    assert!(wanted.is_empty(), "{wanted:?} are missing");
    let list = "generate provider --infrastructure=pontoon";
    let components = clusterctl(host.command("env"), lab.dir(), &dist, list)?.run().await?;
    assert!(components.contains(&format!("image: localhost/pontoon-capi:{VERSION}")));

    run(&format!("tar -xzf pontoon-{VERSION}.tar.gz")).await?;
    let for_the_host = checked_files(host, &dist.join("dist")).await?;
    for name in [DEB, "clusterctl.yaml", NOTICES] {
        assert!(for_the_host.contains(name), "the archive lacks {name}");
    }
    // With nothing else in its root, only a static program runs.
    let installer = run("test -x dist/installLB.sh; chroot dist /setup-proxmox --version").await?;
    assert_eq!(installer, format!("setup-proxmox {VERSION}\n"));

    let contents = run(&format!("dpkg-deb --contents {DEB}")).await?;
    assert!(contents.lines().all(|line| line.contains(" root/root ")), "{contents}");
    run(&format!("dpkg-deb --raw-extract {DEB} tree; cd tree; md5sum --check --quiet DEBIAN/md5sums"))
        .await?;
    for program in ["lbagent", "lbctl"] {
        assert_eq!(
            run(&format!("chroot tree /usr/bin/{program} --version")).await?,
            format!("{program} {VERSION}\n")
        );
        assert!(run(&format!("zcat tree/usr/share/man/man1/{program}.1.gz")).await?.contains(".SH SYNOPSIS"));
        let completion =
            format!(". tree/usr/share/bash-completion/completions/{program}; complete -p {program}");
        assert!(run(&completion).await?.contains(&format!("-F _{program}")));
    }
    assert!(run("zcat tree/usr/share/man/man1/lbagent-run.1.gz").await?.contains(r"log\-format"));
    let python = format!("grep -rIil python dist tree --exclude={NOTICES} || test $? = 1");
    assert_eq!(run(&python).await?, "");

    check_notices(&read(dist.join(NOTICES)));
    check_sbom(&serde_json::from_str(&read(dist.join(format!("pontoon-{VERSION}.cdx.json"))))?);
    run(&format!("zcat tree/usr/share/doc/pontoon-agent/{NOTICES}.gz | cmp - {NOTICES}")).await?;
    for program in ["pontoon-ccm", "pontoon-capi"] {
        let in_the_layer = format!(
            "mkdir {program}.d; tar -xf {program}-{VERSION}.tar -C {program}.d; cd {program}.d/blobs/sha256
             tar -xOf $(ls -S | sed -n 1p) ./{NOTICES} | cmp - ../../../{NOTICES}"
        );
        run(&in_the_layer).await?;
    }

    std::fs::write(dist.join("notes"), "the user's")?;
    packing.run().await?;
    assert_eq!(run("sha256sum --check --quiet SHA256SUMS; cat SHA256SUMS").await?, sums);
    assert_eq!(std::fs::read_to_string(dist.join("notes"))?, "the user's");
    Ok(())
}

fn check_notices(notices: &str) {
    let entry = |name: &str| notices.split("\n\n").find(|entry| entry.starts_with(&format!("{name} ")));
    let texts = |name: &str| -> String {
        let entry = entry(name).unwrap_or_else(|| panic!("the notices lack {name}"));
        let numbers = entry.lines().filter_map(|line| Some(line.split_once(": text ")?.1));
        let text =
            |number| notices.split("\n======== Text ").find(|it| it.starts_with(&format!("{number} =")));
        numbers.map(|number| text(number).expect("the text that an entry names")).collect()
    };
    for (name, words) in [
        ("tokio", "Tokio Contributors"),
        // Of one program only.
        ("redb", "Christopher Berner"),
        ("comfy-table", "Arne Beer"),
        ("yaml-edit", "Apache License"),
        // In a folder of code that the crate has taken from elsewhere.
        ("ring", "fiat-crypto"),
        // Published without a licence file.
        ("kube", "Apache License"),
        ("hadris-iso", "Permission is hereby granted"),
        ("The GNU C", "GNU LESSER GENERAL PUBLIC LICENSE"),
    ] {
        assert!(texts(name).contains(words), "{name} lacks {words:?}");
    }
    // Ours, a macro, a build tool and a test tool.
    for name in ["pontoon-proto", "serde_derive", "protox", "proptest"] {
        assert_eq!(entry(name), None);
    }
}

fn check_sbom(sbom: &Value) {
    let list = |value: &Value| value.as_array().expect("a list").clone();
    let components = list(&sbom["components"]);
    let find = |name: &str| components.iter().find(|component| component["name"] == name);
    let named = |name: &str| find(name).unwrap_or_else(|| panic!("the SBOM lacks {name}"));
    let text = |value: &Value| value.as_str().expect("text").to_owned();

    let (version, checksum) = (text(&named("redb")["version"]), text(&named("redb")["hashes"][0]["content"]));
    let lock = read("Cargo.lock");
    let locked = lock.split("\n\n").find(|entry| entry.contains("name = \"redb\"")).expect("redb");
    assert!(locked.contains(&format!("version = {version:?}")) && locked.contains(&format!("{checksum:?}")));
    assert_eq!(named("redb")["purl"], format!("pkg:cargo/redb@{version}"));
    assert_eq!(named("tokio")["licenses"], json!([{"expression": "MIT"}]));
    assert_eq!([&named("lbctl")["type"], &named("glibc")["type"]], ["application", "library"]);
    assert_eq!([find("serde_derive"), find("proptest")], [None; 2]);

    let graph = list(&sbom["dependencies"]);
    let used: BTreeSet<_> =
        graph.iter().flat_map(|node| list(&node["dependsOn"])).map(|it| text(&it)).collect();
    assert_eq!(used, components.iter().map(|component| text(&component["bom-ref"])).collect());
}

#[tokio::test]
async fn a_mistake_is_named_and_nothing_is_written() -> Result<()> {
    let lab = offline().await?;
    let dist = lab.dir().join("dist");
    let dynamic = lab.dir().join("dynamic");
    std::fs::create_dir(&dynamic)?;
    std::fs::copy("/bin/true", dynamic.join("lbagent"))?;
    std::fs::copy("/bin/true", dynamic.join("pontoon-ccm-linux-arm64"))?;
    for (option, words) in [
        ("--tag=v99.0.0", "the tag is v99.0.0, but Cargo.toml has version"),
        ("--registry=https://registry.example.com", "without https://"),
        ("--registry=registry.example.com/Team", "in lower case"),
        ("--registry=team/pontoon", "must be a host"),
        ("--registry=", "--registry needs a value"),
        ("--chart-registry=oci://127.0.0.1:5000", "--chart-registry must be a host"),
        ("--github=pontoon", "must be OWNER/NAME"),
        (&format!("--other-platforms={}", dynamic.display()), "arm64 is missing, or is for another platform"),
        ("--profile=fast", "release or dev"),
        ("--push", "unknown option --push"),
        (&format!("--binaries={}", dynamic.display()), "lbagent is missing, or is no static program"),
    ] {
        let output = package(lab.client(), &dist).arg(option).output().await?;
        assert!(!output.status.success() && output.stderr.contains(words), "{option}: {output:?}");
        assert_eq!(dist.read_dir().into_iter().flatten().count(), 0, "{option}");
    }
    let one_place = ["--registry=127.0.0.1:5000/a", "--chart-registry=127.0.0.1:5000/a/"];
    let output = package(lab.client(), &dist).args(one_place).output().await?;
    assert!(!output.status.success() && output.stderr.contains("would replace the images"), "{output:?}");
    Ok(())
}
