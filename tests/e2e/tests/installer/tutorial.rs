//! The tutorial's own commands, from a bare host to a Service, with the real clusterctl and Cluster API.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use pontoon_e2e::{read, wait_for};
use pontoon_lab::{Clusterctl, Lab, Options, WAIT_TIMEOUT, plan, release};

use crate::hosts::Pve;
use crate::hosts::machine::{self, REAL};
use crate::support::*;

const PAGE: &str = "docs/tutorials/first-cluster.md";
/// The Service is served before this section, and before the one that deletes it all.
const RESULT: &str = "\n## Look at the result\n";
const DELETION: &str = "\n## Delete it\n";

enum Typed {
    OnHost(String),
    AtHome(String),
}

/// What follows each prompt, with its continuation lines.
fn commands(text: &str) -> Vec<Typed> {
    let blocks = text.split("```").skip(1).step_by(2);
    let lines = blocks.map(|block| block.strip_prefix("console\n").expect("each block is a console's"));
    let joined = lines.collect::<String>().replace("|\n", "|");
    let command = |line: &str| match line.split_once(' ') {
        Some(("pve1#", command)) => Typed::OnHost(command.into()),
        Some(("$", command)) => Typed::AtHome(command.into()),
        _ => panic!("{line} has no prompt"),
    };
    joined.lines().map(command).collect()
}

/// The steps, what looks at their result, and what deletes it.
fn parts() -> [Vec<Typed>; 3] {
    let page = read(PAGE);
    let (steps, rest) = page.split_once(RESULT).unwrap();
    let (result, deletion) = rest.split_once(DELETION).unwrap();
    [steps, result, deletion].map(commands)
}

#[test]
fn it_takes_at_most_eight_commands_and_none_hides_another_or_sets_a_variable() {
    let [steps, ..] = parts();
    assert!((1..=8).contains(&steps.len()), "it has {} commands", steps.len());
    for Typed::OnHost(command) | Typed::AtHome(command) in &steps {
        assert!(
            !command.contains([';', '&', '$', '`', '<']) && command.matches('|').count() < 2,
            "{command}"
        );
        assert!(
            !command.starts_with("export") && !command.split(' ').next().unwrap().contains('='),
            "{command}"
        );
    }
}

/// Someone who follows the page, with a shell on the host and another beside the management cluster.
struct User {
    lab: Arc<Lab>,
    pve: Arc<Pve>,
    clusterctl: Clusterctl,
    home: PathBuf,
}

impl User {
    async fn new() -> Result<Self> {
        let options = Options {
            nodes: 0,
            ccm: false,
            start_agents: false,
            kubernetes_outside: true,
            ..Options::default()
        };
        // No kubelet would restart a provider that had lost its Lease to an API server that is short of CPU.
        let provider_args =
            ["--leader-elect-lease-duration=3m", "--leader-elect-renew-deadline=2m"].map(String::from);
        let lab = Arc::new(Lab::start(Options { provider_args: provider_args.into(), ..options }).await?);
        let pve = crate::real_agents::hosts_in(&lab, 1).await?;
        pve.publish_debian_image();
        pve.host("pve1").write("/root/.ssh/authorized_keys", "ssh-ed25519 AAAA me@home\n");
        let clusterctl = Clusterctl::prepare(lab.kubernetes(), "pontoon.test").await?;
        let user = Self { home: lab.dir().join("home"), lab, pve, clusterctl };
        std::fs::create_dir(&user.home)?;
        user.publish_release()?;
        Ok(user)
    }

    /// The lab has no internet. So the host's `curl` knows one URL, and the release's `clusterctl.yaml` also names
    /// the lab's copy of Cluster API.
    fn publish_release(&self) -> Result<()> {
        let host = self.pve.host("pve1");
        host.enter(|| nix::mount::umount("/root/dist/setup-proxmox"))?;
        host.shell("rm -r dist");
        for (path, (mode, content)) in dist(VERSION) {
            host.enter(|| machine::write(&format!("/srv/dist{}", path.display()), &content, mode));
        }
        host.write("/srv/dist/clusterctl.yaml", serde_saphyr::to_string(self.clusterctl.repositories())?);
        let url = format!(
            "https://github.com/OWNER/REPOSITORY/releases/download/v{VERSION}/pontoon-{VERSION}.tar.gz"
        );
        host.write("/srv/curl", format!("#!/bin/sh\n[ \"$*\" = '-fsSL {url}' ] && exec cat /srv/release\n"));
        host.shell(&format!(
            "cd /srv/dist; install --strip {REAL}/setup-proxmox .; rm SHA256SUMS; sha256sum * >../sums; mv ../sums SHA256SUMS
             cd ..; tar -c dist | gzip --fast >release; install curl /usr/local/sbin"
        ));
        Ok(())
    }

    /// Gives all that it printed.
    async fn types(&self, typed: &Typed) -> Result<String> {
        let command = match typed {
            Typed::OnHost(command) => {
                let line = format!("bash -o pipefail -c '{command}'");
                return Ok(tokio::task::block_in_place(|| self.pve.run_in_terminal("pve1", &line, "y\n"))
                    .succeeded());
            }
            Typed::AtHome(command) => command,
        };
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["scp", "-rp", source, "."] => {
                self.copy(source.strip_prefix("root@pve1:").context("another host")?)
            }
            ["clusterctl", "init", ..] => {
                let pods = self.lab.follow_clusterctl_init(self.clusterctl.clone(), &self.pve.simulator);
                Ok(tokio::try_join!(self.shell(command), pods)?.0)
            }
            _ => self.shell(command).await,
        }
    }

    /// The host has no SSH server.
    fn copy(&self, folder: &str) -> Result<String> {
        let files = self.pve.host("pve1").enter(|| machine::files_under(folder.as_ref()));
        let copy = self.home.join(folder.rsplit('/').next().unwrap());
        for (path, (mode, content)) in &files {
            machine::write(&format!("{}{}", copy.display(), path.display()), content, *mode);
        }
        Ok(format!("{:?}", files.keys()))
    }

    async fn shell(&self, command: &str) -> Result<String> {
        let script = format!(r#"cd "$0"; PATH=$1:$PATH; {command}"#);
        let shell = self.clusterctl.beside("bash").args(["-eo", "pipefail", "-c", &script]);
        let run = shell.arg(&self.home).arg(release::pinned()?).run();
        tokio::time::timeout(4 * WAIT_TIMEOUT, run)
            .await
            .with_context(|| format!("`{command}` did not end"))?
    }

    async fn follows(&self, commands: &[Typed]) -> Result<String> {
        let mut said = String::new();
        for command in commands {
            let more = self.types(command).await.map_err(|error| self.lab.explain(error))?;
            println!("{more}");
            said += &more;
        }
        Ok(said)
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes: `scripts/test --slow` runs it"]
async fn its_commands_lead_from_a_bare_host_to_a_served_service_and_back() -> Result<()> {
    let ([steps, result, deletion], user) = (parts(), User::new().await?);
    let bare = user.pve.state();

    let said = user.follows(&steps).await?;
    assert_eq!(said.matches("[y/N]").count(), 1);
    assert_has(&said, &["through a VIP and back", "k8s is ready"]);
    for file in user.pve.host("pve1").shell("ls pontoon/k8s").lines() {
        assert_has(&read(PAGE), &[&format!("| `{file}` |")]);
    }
    let answer = wait_for("the Service to answer", async || {
        let get =
            "kubectl --kubeconfig prod.kubeconfig get service web -o jsonpath={.status.loadBalancer..ip}";
        let vip: IpAddr = user.shell(get).await?.parse()?;
        user.lab.client().get((vip, 80)).await
    })
    .await;
    assert!(answer.node.starts_with("prod-workers-") && answer.client == plan::CLIENT.v4(), "{answer:?}");

    // A simulated node answers with its name and its client's address, in place of nginx.
    let said = user.follows(&result).await?;
    assert!(said.starts_with("prod-workers-"), "{said}");
    assert_eq!(
        said.lines().filter(|line| line.contains(" Ready ") && line.ends_with("pve1")).count(),
        3,
        "{said}"
    );
    assert_has(&said, &["default/web"]);

    user.follows(&deletion).await?;
    assert_eq!(user.pve.state().cluster, bare.cluster);
    Ok(())
}
