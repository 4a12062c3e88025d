//! The tokens that the installer makes, on a simulated Proxmox with the default storages and networks.

use anyhow::{Context, Result};
use pontoon_proxmox::access::{Controller, Names, Policy, Role};
use pontoon_simulator::{Grant, Simulator, Token, Version};

use crate::plan;

pub const INSTALLATION: Names = Names("lab");
/// The resource pool of the nodes' VMs and of their templates.
pub const POOL: &str = "pontoon-lab";

pub struct Tokens {
    pub ccm: Token,
    pub provider: Token,
}

fn policy(version: Version, bridge: &str) -> Policy<'_> {
    let version = pontoon_proxmox::Version { major: if version == Version::V8 { 8 } else { 9 }, minor: 2 };
    let zone = if bridge == plan::PROXMOX_VNET { "sdn" } else { "localnetwork" };
    Policy { names: INSTALLATION, version, dhcp: true, iso_storage: "local", zone, bridge }
}

/// Makes the installer's pool, roles, users, grants and tokens, for nodes on `bridge`.
pub fn install(simulator: &Simulator, bridge: &str) -> Result<Tokens> {
    let policy = policy(simulator.version(), bridge);
    simulator.admin("POST", "/pools", &[("poolid", &INSTALLATION.pool())])?;
    for role in Role::ALL {
        let privileges = Vec::from_iter(policy.privileges(role)).join(",");
        simulator.admin(
            "POST",
            "/access/roles",
            &[("roleid", &INSTALLATION.role(role)), ("privs", &privileges)],
        )?;
    }
    let token = |controller: Controller| {
        let user = INSTALLATION.user(controller);
        simulator.admin("POST", "/access/users", &[("userid", &user)])?;
        let path = format!("/access/users/{user}/token/{}", controller.as_str());
        let made = simulator.admin("POST", &path, &[("privsep", "0")])?;
        let secret = made["value"].as_str().context("a new token has a secret")?.into();
        anyhow::Ok(Token { id: INSTALLATION.token(controller), secret })
    };
    let tokens = Tokens { ccm: token(Controller::Ccm)?, provider: token(Controller::Provider)? };
    for grant in policy.grants() {
        let propagate = if grant.propagates { "1" } else { "0" };
        let params = [
            ("path", &*grant.path),
            ("users", &grant.holder),
            ("roles", &grant.role),
            ("propagate", propagate),
        ];
        simulator.admin("PUT", "/access/acl", &params)?;
    }
    Ok(tokens)
}

/// The same privileges for a token of a test's own, on the VNet. The test makes the pool.
pub fn grants(controller: Controller, version: Version) -> Vec<Grant> {
    let policy = policy(version, plan::PROXMOX_VNET);
    let own = policy.grants().into_iter().filter(|grant| grant.holder == INSTALLATION.user(controller));
    own.flat_map(|grant| {
        let role = Role::ALL.into_iter().find(|role| INSTALLATION.role(*role) == grant.role)?;
        Some(Grant::new(&grant.path, policy.privileges(role)))
    })
    .collect()
}
