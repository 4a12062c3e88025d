//! Makes the template on one host.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use pontoon_proxmox::conventions::CSI_VMID;
use pontoon_proxmox::doctor::{ProxmoxCluster, RequiredPrivileges};
use pontoon_proxmox::{Error, ErrorKind, GuestRef, Storage, TaskFilter, VmId, VolumeId};
use tokio::time::sleep;

use super::plan::{BuildHistory, BuildStep, HostState, plan};
use super::spec::TemplateSpec;
use crate::Log;

const FIRST_VMID: u32 = 9000;
const ATTEMPTS: u32 = 4;
pub const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct TemplateBuilder<'a> {
    pub proxmox: &'a ProxmoxCluster,
    pub spec: &'a TemplateSpec,
    pub file_name: &'a str,
    pub name: &'a str,
    pub log: Log<'a>,
}

pub struct BuiltTemplate {
    pub vmid: VmId,
    /// Whether this run had anything to do.
    pub changed: bool,
}

impl TemplateBuilder<'_> {
    pub fn log(&self, words: impl AsRef<str>) {
        (self.log)(self.name, &words.as_ref().replace(char::is_control, " "));
    }

    pub async fn build(&self) -> Result<BuiltTemplate> {
        let storages = self.proxmox.client.storages(self.name).await?;
        let (mut history, mut changed, mut failures) = (BuildHistory::default(), false, 0);
        loop {
            let step = plan(self.spec, self.file_name, &storages, &self.observe().await?, &history)?;
            if let BuildStep::Done { vmid, differences } = step {
                if !differences.is_empty() {
                    self.log(format!(
                        "warning: template {vmid} does not match {differences}, and is left as it is"
                    ));
                }
                return Ok(BuiltTemplate { vmid, changed });
            }
            changed |= !matches!(step, BuildStep::Recheck(_));
            let Err(error) = self.apply(&step, &storages, &mut history).await else { continue };
            // The next observation shows whether the call took effect.
            let is_transient = error.downcast_ref().is_some_and(|error: &Error| {
                let lost_a_race = error.kind() == ErrorKind::AlreadyExists
                    || (error.kind() == ErrorKind::Refused && matches!(step, BuildStep::Convert(..)));
                error.may_have_run() || error.is_retryable() || lost_a_race
            });
            failures += 1;
            if !is_transient || failures == ATTEMPTS {
                return Err(error);
            }
            self.log(format!("{error:#}; looking again"));
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn observe(&self) -> Result<HostState> {
        let client = &self.proxmox.client;
        let free_vmid = self.free_vmid().await?;
        let vms = client.vms(self.name).await?;
        let mut same_name = Vec::new();
        for vm in vms.iter().filter(|vm| vm.name.as_ref() == Some(&self.spec.name)) {
            same_name.push((vm.vmid, client.config(&vm.reference()).await?));
        }
        let stubs = vms.iter().filter(|vm| vm.lock.as_deref() == Some("create")).map(|vm| vm.vmid).collect();
        let tasks =
            client.tasks(self.name, &TaskFilter { only_running: true, ..TaskFilter::default() }).await?;
        // A VM that the token can only read is another installation's. A new VM joins its pool just before its
        // task ends, so this is read last.
        if !same_name.is_empty() {
            let held = client.permissions().await?;
            same_name.retain(|(vmid, _)| {
                ["VM.Allocate", "VM.Clone"].iter().any(|it| held.may_on_guest(*vmid, it))
            });
        }
        Ok(HostState {
            free_vmid,
            same_name,
            stubs,
            running: tasks.into_iter().map(|task| task.upid).collect(),
        })
    }

    async fn free_vmid(&self) -> Result<Option<VmId>> {
        let first = self.spec.vmid.map_or(FIRST_VMID, VmId::get);
        let last = if self.spec.vmid.is_some() && !self.spec.each_node { first } else { VmId::MAX.get() };
        for vmid in (first..=last).filter(|vmid| *vmid != CSI_VMID).filter_map(|vmid| VmId::new(vmid).ok()) {
            if self.proxmox.inventory.guest(vmid).is_none() && self.proxmox.client.is_vmid_free(vmid).await? {
                return Ok(Some(vmid));
            }
        }
        Ok(None)
    }

    async fn apply(&self, step: &BuildStep, storages: &[Storage], history: &mut BuildHistory) -> Result<()> {
        let Self { proxmox: ProxmoxCluster { client, .. }, spec, file_name, name: host, .. } = *self;
        match step {
            BuildStep::Await(task) => {
                self.log(format!("waiting for the task {} {}", task.kind(), task.subject()));
                // The task may be somebody else's, so its failure is ignored.
                self.follow(task).await?.ok();
            }
            BuildStep::Recheck(stubs) => {
                sleep(POLL_INTERVAL).await;
                history.idle_stubs.extend(stubs);
            }
            BuildStep::Download(vmid) => {
                let storage = &self.image_storage(storages)?.name;
                self.check(storages, storage, *vmid).await?;
                self.log(format!("downloading {} to {storage}", spec.public_url()));
                let task = client.download_image(host, storage, file_name, spec.url.as_str(), &spec.checksum);
                self.follow(&task.await?).await?.map_err(|error| self.explain_download(error, storage))?;
                history.downloaded = true;
            }
            BuildStep::Create(vmid) => {
                for stub in &history.idle_stubs {
                    self.log(format!(
                        "warning: VM {stub} is half-created, and shows no task or owner. If a crash in an earlier \
                         run left it, remove it as root: qm unlock {stub} && qm destroy {stub} --destroy-unreferenced-disks"
                    ));
                }
                let image = VolumeId::import(&self.image_storage(storages)?.name, file_name);
                self.log(format!("copying the image to {} as VM {vmid}", spec.storage));
                self.follow(&client.create_vm(host, *vmid, spec.options(*vmid, &image)).await?).await??;
            }
            BuildStep::Convert(vmid, disk) => {
                self.log(format!("making VM {vmid} a template"));
                self.follow(&client.make_template(&GuestRef::vm(host, *vmid), *disk).await?).await??;
                history.converted = true;
            }
            BuildStep::Done { .. } => {}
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

    /// The first storage to which the token may download, or else the first that takes disk images.
    fn image_storage<'s>(&self, storages: &'s [Storage]) -> Result<&'s Storage> {
        if let Some(name) = &self.spec.image_storage {
            return usable(storages, name, "import");
        }
        let mut candidates: Vec<_> =
            storages.iter().filter(|storage| storage.available && storage.holds("import")).collect();
        candidates.sort_by_key(|storage| &storage.name);
        let may_download = |storage: &&&Storage| {
            self.proxmox.permissions.may(&format!("/storage/{}", storage.name), "Datastore.AllocateTemplate")
        };
        candidates.iter().find(may_download).or(candidates.first()).copied().context(
            "no storage that the token may audit has the content type import: add it to a directory's or NFS \
             storage's, as in `pvesm set local --content iso,vztmpl,backup,import`",
        )
    }

    /// Checks storage and privileges before the download, so that nobody waits for a download that cannot be
    /// used.
    async fn check(&self, storages: &[Storage], image_storage: &str, vmid: VmId) -> Result<()> {
        let Self { proxmox, spec, .. } = *self;
        usable(storages, &spec.storage, "images")?;
        let configure = "VM.Audit VM.Allocate VM.Config.CPU VM.Config.Memory VM.Config.Disk VM.Config.Options VM.Config.HWType";
        let on_vm = |privileges, purpose| {
            RequiredPrivileges::new(
                proxmox.permissions.path_for_vms(spec.pool.as_deref()),
                privileges,
                purpose,
            )
            .or_on([format!("/vms/{vmid}")])
        };
        let mut needs = vec![
            on_vm(configure, "make the template"),
            RequiredPrivileges::new(
                format!("/storage/{}", spec.storage),
                "Datastore.AllocateSpace",
                "make its disk",
            ),
            RequiredPrivileges::new(
                format!("/storage/{image_storage}"),
                "Datastore.AllocateTemplate",
                "store the image",
            ),
        ];
        if !["Sys.Audit", "Sys.Modify"].iter().all(|privilege| proxmox.permissions.may("/", privilege)) {
            let download =
                RequiredPrivileges::new("/nodes", "Sys.AccessNetwork", "have a host download the image");
            needs.push(download.or_on([format!("/nodes/{}", self.name)]));
        }
        if let Some(bridge) = &spec.bridge {
            needs.push(on_vm("VM.Config.Network", "give it a NIC"));
            let bridges = proxmox.client.bridges(self.name).await?;
            let listed = bridges.iter().any(|listed| listed.name == *bridge);
            ensure!(listed, "there is no bridge or VNet {bridge}, or the token lacks SDN.Use on it");
        }
        let faults = proxmox.check_privileges(&needs).await.into_iter();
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
    pub async fn remove_download(&self, others_need_it: bool) -> Result<()> {
        let client = &self.proxmox.client;
        let storages = client.storages(self.name).await?;
        let Ok(storage) = self.image_storage(&storages) else { return Ok(()) };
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
        storage.how_to_add(content)
    );
    Ok(storage)
}
