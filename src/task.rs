//! Two ways to run work that must reach its end even if the caller goes away.

use crate::error::Result;

/// Runs blocking work, such as file or mount calls, off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Runs async work in its own task, so that dropping the returned future does not cancel it.
pub async fn detached<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work).await?
}
