//! The release workflow's call of `scripts/package`, and what users then do with the release.
//! The programs for arm64 and macOS are stand-ins with the right headers. A folder stands in for GitHub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pontoon_e2e::read;
use pontoon_lab::{Lab, Layout, Options};
use serde_json::{Value, json};

use crate::servers::{HOST, Site, log_in, start_registry, trusting};
use crate::{DEB, VERSION, checked_files, clusterctl, no_registry, package, shell};

const CONTROLLERS: [&str; 2] = ["pontoon-ccm", "pontoon-capi"];
const REPOSITORY: &str = "Team/pontoon";

#[tokio::test]
async fn a_release_is_published_for_every_platform_and_installs_without_its_registry() -> Result<()> {
    // On a flat network the node reaches Proxmox with no agent, which spares a guest.
    let options = Options { kubelet: true, ccm: false, agents: 0, nodes: 1, ..Options::default() };
    let lab = Lab::start(Options { layout: Layout::Flat, ..options }).await?;
    let (host, dir) = (lab.client(), lab.dir());
    let root = dir.join("site");
    let release =
        Release { lab: &lab, assets: root.join(format!("{REPOSITORY}/releases/download/v{VERSION}")) };

    let registry = start_registry(host, dir).await?;
    release.publish().await?;
    release.has_flat_assets().await?;
    for program in CONTROLLERS {
        release.has_images(program).await?;
        release.has_chart(program).await?;
    }
    drop(registry);

    let site = Site::start(host, dir, &root).await?;
    release.is_read_by_clusterctl(&site).await?;
    no_registry::follow_the_guide(&lab, &release.assets, &site, &root)
        .await
        .map_err(|error| lab.explain(error))
}

struct Release<'a> {
    lab: &'a Lab,
    assets: PathBuf,
}

impl Release<'_> {
    /// In the lab's folder, with the assets' folder as `$1`.
    async fn run(&self, script: &str) -> Result<String> {
        let dir = self.lab.dir();
        trusting(shell(self.lab.client(), dir, script).arg(&self.assets), dir).run().await
    }

    async fn publish(&self) -> Result<()> {
        let (host, dir) = (self.lab.client(), self.lab.dir());
        write_stand_ins(&dir.join("built"))?;
        log_in(host, dir).await?;
        let options = [
            format!("--tag=v{VERSION}"),
            format!("--github={REPOSITORY}"),
            format!("--other-platforms={}", dir.join("built").display()),
            format!("--registry={HOST}/team"),
            format!("--chart-registry={HOST}/team/charts"),
        ];
        let workflow = read(".github/workflows/release.yaml");
        for option in options.iter().filter_map(|option| option.split('=').next()) {
            assert!(workflow.contains(&format!(" {option} ")), "the workflow does not give {option}");
        }
        trusting(package(host, &self.assets).args(options), dir).run().await.map(drop)
    }

    async fn has_flat_assets(&self) -> Result<()> {
        let assets = checked_files(self.lab.client(), &self.assets).await?;
        // GitHub has no folders, and renames a file with other characters.
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
        assert!(assets.iter().all(|name| name.chars().all(is_plain)), "{assets:?}");
        let sbom = format!("pontoon-{VERSION}.cdx.json");
        for name in [DEB, "setup-proxmox", "metadata.yaml", "clusterclass-pontoon.yaml", &sbom] {
            assert!(assets.contains(name), "{name} is missing");
        }
        let version =
            self.run(r#"for it in built/lbctl-*; do cmp $it "$1/${it#*/}"; done; "$1"/lbctl-linux-amd64 -V"#);
        assert_eq!(version.await?, format!("lbctl {VERSION}\n"));
        Ok(())
    }

    /// What the provenance is attested for must be what the tag names.
    async fn manifest(&self, repository: &str) -> Result<Value> {
        let inspect =
            format!("skopeo inspect --raw docker://{repository}:{VERSION} >manifest; sha256sum manifest");
        let line = self.run(&inspect).await?.replace("manifest", repository);
        assert!(read(self.assets.join(format!("pontoon-{VERSION}.digests"))).contains(&line), "{line}");
        let manifest: Value = serde_json::from_str(&read(self.lab.dir().join("manifest")))?;
        let source = &manifest["annotations"]["org.opencontainers.image.source"];
        assert_eq!(*source, format!("https://github.com/{REPOSITORY}"));
        Ok(manifest)
    }

    async fn has_images(&self, program: &str) -> Result<()> {
        let repository = format!("{HOST}/team/{program}");
        let index = self.manifest(&repository).await?;
        let listed = index["manifests"].as_array().context("the image has no index")?;
        let platforms: Vec<_> = listed.iter().map(|manifest| manifest["platform"].clone()).collect();
        assert_eq!(platforms, ["amd64", "arm64"].map(|it| json!({"architecture": it, "os": "linux"})));

        for (architecture, file) in [("amd64", program.into()), ("arm64", format!("{program}-linux-arm64"))] {
            let pull = format!(
                r#"skopeo --override-arch={architecture} copy --quiet docker://{repository}:{VERSION} dir:pulled
                   tar -xOf "$(ls -S pulled/* | sed -n 1p)" ./{program} | cmp - "$1"/{file}
                   skopeo inspect --format={{{{.Architecture}}}} dir:pulled"#
            );
            assert_eq!(self.run(&pull).await?.trim(), architecture);
        }
        Ok(())
    }

    async fn has_chart(&self, program: &str) -> Result<()> {
        let repository = format!("{HOST}/team/charts/{program}");
        self.manifest(&repository).await?;
        let pull = format!(
            r#"HOME=$PWD helm pull oci://{repository} --version={VERSION}
               cmp {program}-{VERSION}.tgz "$1"/{program}-{VERSION}.tgz"#
        );
        self.run(&pull).await.map(drop)
    }

    async fn is_read_by_clusterctl(&self, site: &Site) -> Result<()> {
        // Only with some Go proxy does it download assets directly, as it does by default, and not through the API.
        let run = async |args| {
            clusterctl(site.visitor(), self.lab.dir(), &self.assets, args)?
                .env("GOPROXY", "https://127.0.0.1")
                .run()
                .await
        };
        let components = run("generate provider --infrastructure=pontoon").await?;
        assert!(components.contains(&format!("image: {HOST}/team/pontoon-capi:{VERSION}")), "{components}");
        let flavor = "generate cluster a --infrastructure=pontoon:VERSION --flavor=flat --target-namespace=a --list-variables";
        let variables = run(&flavor.replace("VERSION", &format!("v{VERSION}"))).await?;
        assert!(variables.contains("NODE_IP_RANGES"), "{variables}");
        Ok(())
    }
}

fn write_stand_ins(dir: &Path) -> Result<()> {
    const ELF_MACHINE: usize = 18;
    const AARCH64: u8 = 183;
    std::fs::create_dir(dir)?;
    let mut program = std::fs::read("/bin/busybox")?;
    program[ELF_MACHINE] = AARCH64;
    for name in ["pontoon-ccm", "pontoon-capi", "lbctl"] {
        std::fs::write(dir.join(format!("{name}-linux-arm64")), [&program, name.as_bytes()].concat())?;
    }
    for (architecture, cpu) in [("amd64", 7), ("arm64", 12)] {
        std::fs::write(
            dir.join(format!("lbctl-darwin-{architecture}")),
            [0xcf, 0xfa, 0xed, 0xfe, cpu, 0, 0, 1],
        )?;
    }
    Ok(())
}
