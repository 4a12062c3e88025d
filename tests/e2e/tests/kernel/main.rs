//! The agent's network and its hold on the kernel, checked with the kernel's own tools.

mod convergence;
mod ipv6_only;
mod layouts;
mod repair;
mod support;
mod vxlan;
