//! An operator's slips stop nothing: a bad config, a wrong clock, a forgotten certificate.

mod clock;
mod config;
mod support;
