//! The benchmarks of the agent alone, without Kubernetes.

mod dataplane;
mod load;
mod site;
mod table;

use anyhow::Result;
use tokio::sync::OnceCell;

use self::site::Site;
use crate::Name;
use crate::run::Run;

pub async fn measure(run: &Run) {
    beside_rivals(run).await;
    beside_a_small_table(run).await;
    run.attempt(&[Name::Dataplane], async { dataplane::pair(run, &Site::start(2, 1).await?).await }).await;
}

/// These share a lab. Memory goes first, while its agent has done nothing else.
async fn beside_rivals(run: &Run) {
    let site = OnceCell::new();
    let site = async || site.get_or_try_init(|| Site::start(1, table::NODES)).await;
    run.attempt(&[Name::Memory], async { table::memory(run, site().await?).await }).await;
    run.attempt(&[Name::Program], async { table::program(run, site().await?).await }).await;
    run.attempt(&[Name::Dataplane], async { dataplane::alone(run, site().await?).await }).await;
}

/// Two new labs, which differ only in their tables.
async fn beside_a_small_table(run: &Run) {
    let sites = OnceCell::new();
    let start = async || tokio::try_join!(table::large_site(run), Site::start(1, table::NODES));
    let both = async || -> Result<_> {
        let (large, small) = sites.get_or_try_init(start).await?;
        Ok([large, small])
    };
    run.attempt(&[Name::Change], async { table::change(run, both().await?).await }).await;
    run.attempt(&[Name::DataplaneScale], async { dataplane::scale(run, both().await?).await }).await;
}
