//! Creating a container, which here only root may do.

use super::{Reply, Request, config::reserve};
use crate::{
    Version,
    world::{World, tasks::Job},
};

/// Older versions of pve-container refuse Debian 13.1 and later.
const TAKES_DEBIAN_13: [u8; 3] = [6, 0, 10];

pub(super) fn create(world: &mut World, request: &Request) -> Reply {
    let template = request.need("ostemplate")?.to_owned();
    world.volume(request.host(), &template)?;
    let mut guest = reserve(world, request)?;
    let vmid = guest.vmid;
    guest.os_template = guest.config.remove("ostemplate");
    if world.options.version == Version::V9 {
        guest.config.entry("unprivileged".into()).or_insert("1".into());
    }
    let job = Job::default()
        .work(5.0, move |world| {
            world.tasks.print(format!("extracting archive '{template}'"));
            let installed = match world.hosts[&guest.host].container_tools {
                tools if tools < TAKES_DEBIAN_13 && template.contains("debian-13") => {
                    Err("unsupported debian version '13.6'".into())
                }
                _ => world.install(guest),
            };
            installed.map_err(|error| format!("unable to create CT {vmid} - {error}"))
        })
        .undo(move |world| {
            world.remove_guest(vmid, true);
            Ok(())
        });
    Ok(world.begin(&request.caller, request.host(), "vzcreate", vmid, job).into())
}
