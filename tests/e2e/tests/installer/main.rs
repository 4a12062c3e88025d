//! `setup-proxmox` and `installLB.sh`, as they are released, against stand-ins for Proxmox's commands.

#![expect(clippy::unwrap_used, reason = "a failure in a helper fails its test")]

mod firewall;
mod hookscript;
mod install;
mod interruption;
mod manual;
mod real_agents;
mod refusals;
mod removal;
mod stand_ins;
mod support;
mod upgrade;
