//! `setup-proxmox` and `installLB.sh`, as they are released, on hosts of the simulated Proxmox.

#![expect(clippy::unwrap_used, reason = "a failure in a helper fails its test")]

mod changes;
mod firewall;
mod hookscript;
mod hosts;
mod install;
mod interruption;
mod manual;
mod privileges;
mod proposal;
mod real_agents;
mod recorded;
mod refusals;
mod removal;
mod support;
mod surroundings;
mod takeover;
mod tutorial;
mod undoing;
mod upgrade;
mod vm_template;
