//! Pontoon's load-balancer agent and its command-line client.

pub mod agent;
mod api;
pub mod check;
pub mod config;
mod ha;
mod health;
pub mod init;
pub mod kernel;
pub mod lbctl;
mod ledger;
mod metrics;
mod pki;
mod serving;
mod store;
