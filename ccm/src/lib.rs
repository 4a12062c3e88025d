//! Pontoon's cloud controller manager for Proxmox VE.

mod app;
mod config;
mod doctor;
mod flags;
mod metrics;
mod nodes;
mod renewal;
mod services;

pub use app::run;
pub use flags::Flags;
