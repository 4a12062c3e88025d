//! Makes the template on one host.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use pontoon_manager::doctor::plain;
use pontoon_proxmox::checkup::{Need, Site};
use pontoon_proxmox::{Error, ErrorKind, GuestRef, Storage, TaskFilter, VmId, VolumeId};
use tokio::time::sleep;

use super::order::Order;
use super::plan::{History, Seen, Step, plan};
use crate::cli::add_content;
use crate::machine::plan::CSI_VMID;

const FIRST_VMID: u32 = 9000;
const ATTEMPTS: u32 = 4;
pub const PAUSE: Duration = Duration::from_secs(1);

pub struct Host<'a> {
    pub site: &'a Site,
    pub order: &'a Order,
    pub file_name: &'a str,
    pub name: &'a str,
}

pub struct Made {
    pub vmid: VmId,
    /// Whether this run had anything to do.
    pub changed: bool,
}

impl Host<'_> {
    pub fn say(&self, words: impl AsRef<str>) {
        // Progress that nobody reads is no reason to stop.
        let _ = writeln!(std::io::stderr(), "{}: {}", self.name, plain(words.as_ref()));
    }

    pub async fn make(&self) -> Result<Made> {
        let storages = self.site.client.storages(self.name).await?;
        let (mut history, mut changed, mut failures) = (History::default(), false, 0);
        loop {
            let step = plan(self.order, self.file_name, &storages, &self.observe().await?, &history)?;
            if let Step::Done { vmid, differences } = step {
                if !differences.is_empty() {
                    self.say(format!(
                        "warning: template {vmid} does not match {differences}, and is left as it is"
                    ));
                }
                return Ok(Made { vmid, changed });
            }
            changed |= !matches!(step, Step::LookAgain(_));
            let Err(error) = self.apply(&step, &storages, &mut history).await else { continue };
            // Whatever came of the call, the next look shows it.
            let may_pass = error.downcast_ref().is_some_and(|error: &Error| {
                let lost_a_race = error.kind() == ErrorKind::AlreadyExists
                    || (error.kind() == ErrorKind::Refused && matches!(step, Step::Convert(..)));
                error.may_have_run() || error.is_retryable() || lost_a_race
            });
            failures += 1;
            if !may_pass || failures == ATTEMPTS {
                return Err(error);
            }
            self.say(format!("{error:#}; looking again"));
            sleep(PAUSE).await;
        }
    }

    async fn observe(&self) -> Result<Seen> {
        let client = &self.site.client;
        let free_vmid = self.free_vmid().await?;
        let vms = client.vms(self.name).await?;
        let mut namesakes = Vec::new();
        for vm in vms.iter().filter(|vm| vm.name.as_ref() == Some(&self.order.name)) {
            namesakes.push((vm.vmid, client.config(&vm.reference()).await?));
        }
        let stubs = vms.iter().filter(|vm| vm.lock.as_deref() == Some("create")).map(|vm| vm.vmid).collect();
        let tasks =
            client.tasks(self.name, &TaskFilter { only_running: true, ..TaskFilter::default() }).await?;
        Ok(Seen { free_vmid, namesakes, stubs, running: tasks.into_iter().map(|task| task.upid).collect() })
    }

    async fn free_vmid(&self) -> Result<Option<VmId>> {
        let first = self.order.vmid.map_or(FIRST_VMID, VmId::get);
        let last = if self.order.vmid.is_some() && !self.order.each_node { first } else { VmId::MAX.get() };
        for vmid in (first..=last).filter(|vmid| *vmid != CSI_VMID).filter_map(|vmid| VmId::new(vmid).ok()) {
            if self.site.inventory.guest(vmid).is_none() && self.site.client.is_vmid_free(vmid).await? {
                return Ok(Some(vmid));
            }
        }
        Ok(None)
    }

    async fn apply(&self, step: &Step, storages: &[Storage], history: &mut History) -> Result<()> {
        let Self { site: Site { client, .. }, order, file_name, name: host } = *self;
        match step {
            Step::Await(task) => {
                self.say(format!("waiting for the task {} {}", task.kind(), task.subject()));
                // It may be somebody else's, so its failure is not ours.
                self.follow(task).await?.ok();
            }
            Step::LookAgain(stubs) => {
                sleep(PAUSE).await;
                history.idle_stubs.extend(stubs);
            }
            Step::Download(vmid) => {
                let storage = &self.image_storage(storages).await?.name;
                self.check(storages, storage, *vmid).await?;
                self.say(format!("downloading {} to {storage}", order.public_url()));
                let task =
                    client.download_image(host, storage, file_name, order.url.as_str(), &order.checksum);
                self.follow(&task.await?).await?.map_err(|error| self.explain_download(error, storage))?;
                history.downloaded = true;
            }
            Step::Create(vmid) => {
                for stub in &history.idle_stubs {
                    self.say(format!(
                        "warning: VM {stub} is half-created, and shows no task or owner. If a crash in an earlier \
                         run left it, remove it as root: qm unlock {stub} && qm destroy {stub} --destroy-unreferenced-disks"
                    ));
                }
                let image = VolumeId::import(&self.image_storage(storages).await?.name, file_name);
                self.say(format!("copying the image to {} as VM {vmid}", order.storage));
                self.follow(&client.create_vm(host, *vmid, order.options(*vmid, &image)).await?).await??;
            }
            Step::Convert(vmid, disk) => {
                self.say(format!("making VM {vmid} a template"));
                self.follow(&client.make_template(&GuestRef::vm(host, *vmid), *disk).await?).await??;
                history.converted = true;
            }
            Step::Done { .. } => {}
        }
        Ok(())
    }

    fn explain_download(&self, error: anyhow::Error, storage: &str) -> anyhow::Error {
        let text = format!("{error:#}");
        let remedy = match () {
            () if text.contains("checksum mismatch") && text.contains("aborting") => {
                format!(
                    "the stored file is damaged, so run `pvesm free {}`",
                    VolumeId::import(storage, self.file_name)
                )
            }
            () if text.contains("checksum mismatch") => {
                "check --checksum, and prefer a dated URL to one that says `latest`, whose file changes"
                    .into()
            }
            () if text.contains("failed to verify file") => {
                "check that it is a disk image, and give its --format".into()
            }
            () => format!("check the URL, and that {} can reach it", self.name),
        };
        anyhow!("{text}; {remedy}")
    }

    /// The first to which the token may download, or else the first.
    async fn image_storage<'s>(&self, storages: &'s [Storage]) -> Result<&'s Storage> {
        if let Some(name) = &self.order.image_storage {
            return usable(storages, name, "import");
        }
        let mut candidates: Vec<_> =
            storages.iter().filter(|storage| storage.available && storage.holds("import")).collect();
        candidates.sort_by_key(|storage| &storage.name);
        for storage in &candidates {
            let held = self.site.client.privileges(&format!("/storage/{}", storage.name)).await?;
            if held.contains_key("Datastore.AllocateTemplate") {
                return Ok(storage);
            }
        }
        candidates.first().copied().context(
            "no storage that the token may audit has the content type import: add it to a directory's or NFS \
             storage's, as in `pvesm set local --content iso,vztmpl,backup,import`",
        )
    }

    /// Before the download, so that nobody waits for one that can come to nothing.
    async fn check(&self, storages: &[Storage], image_storage: &str, vmid: VmId) -> Result<()> {
        let Self { site, order, .. } = *self;
        usable(storages, &order.storage, "images")?;
        let configure = "VM.Audit VM.Allocate VM.Config.CPU VM.Config.Memory VM.Config.Disk VM.Config.Options VM.Config.HWType";
        let on_vm = |privileges, purpose| {
            let pool = order.pool.iter().map(|pool| format!("/pool/{pool}"));
            Need::new("/vms", privileges, purpose).or_on(pool.chain([format!("/vms/{vmid}")]))
        };
        let mut needs = vec![
            on_vm(configure, "make the template"),
            Need::new(format!("/storage/{}", order.storage), "Datastore.AllocateSpace", "make its disk"),
            Need::new(format!("/storage/{image_storage}"), "Datastore.AllocateTemplate", "store the image"),
        ];
        let everywhere = site.client.privileges("/").await?;
        if !["Sys.Audit", "Sys.Modify"].iter().all(|privilege| everywhere.contains_key(*privilege)) {
            let download = Need::new("/nodes", "Sys.AccessNetwork", "have a host download the image");
            needs.push(download.or_on([format!("/nodes/{}", self.name)]));
        }
        if let Some(bridge) = &order.bridge {
            needs.push(on_vm("VM.Config.Network", "give it a NIC"));
            let bridges = site.client.bridges(self.name).await?;
            let listed = bridges.iter().any(|listed| listed.name == *bridge);
            ensure!(listed, "there is no bridge or VNet {bridge}, or the token lacks SDN.Use on it");
        }
        let faults = site.judge(&needs).await.into_iter();
        let faults: Vec<_> =
            faults.filter_map(|found| Some(format!("{}:\n  {}", found.message, found.remedy?))).collect();
        ensure!(
            faults.is_empty(),
            "the token lacks privileges, which root can grant.\n{}",
            faults.join("\n")
        );
        Ok(())
    }

    /// Removes the download. A shared one stays while `others_need_it`.
    pub async fn tidy(&self, others_need_it: bool) -> Result<()> {
        let client = &self.site.client;
        let storages = client.storages(self.name).await?;
        let Ok(storage) = self.image_storage(&storages).await else { return Ok(()) };
        let image = VolumeId::import(&storage.name, self.file_name);
        let volumes = client.volumes(self.name, &storage.name, "import").await?;
        if (storage.shared && others_need_it) || volumes.iter().all(|volume| volume.id != image) {
            return Ok(());
        }
        let removed = async { self.follow(&client.delete_volume(self.name, &image).await?).await? };
        removed.await.with_context(|| format!("{image} is no longer needed, and cannot be removed"))
    }
}

fn usable<'s>(storages: &'s [Storage], name: &str, content: &str) -> Result<&'s Storage> {
    let storage = storages.iter().find(|storage| storage.name == name && storage.available);
    let storage = storage.with_context(|| {
        format!(
            "storage {name} is not available there, or the token lacks Datastore.Audit on /storage/{name}"
        )
    })?;
    ensure!(
        storage.holds(content),
        "storage {name} does not take the content type {content}: choose another, or {}",
        add_content(storage, content)
    );
    Ok(storage)
}
