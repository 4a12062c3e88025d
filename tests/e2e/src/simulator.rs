//! The Proxmox simulator, for a test that holds its callers to Proxmox's API.

use std::ops::Deref;

use pontoon_simulator::{Options, Simulator};

/// A simulator on loopback. Dropping it fails the test if any call did not fit the API's schema.
pub struct CheckedSimulator(Simulator);

impl CheckedSimulator {
    pub async fn start(options: Options) -> Self {
        Self(Simulator::start(options).await.expect("a simulator"))
    }

    pub fn volume_ids(&self) -> Vec<String> {
        self.volumes().into_iter().map(|volume| volume.id).collect()
    }
}

impl Deref for CheckedSimulator {
    type Target = Simulator;

    fn deref(&self) -> &Simulator {
        &self.0
    }
}

impl Drop for CheckedSimulator {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.schema_violations(), [""; 0]);
        }
    }
}
