//! Ways to run work that must reach its end even if the caller goes away.

use std::time::Duration;

use crate::error::Result;

/// Runs blocking work, such as file or mount calls, off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Runs async work in its own task, so that dropping the returned future does not cancel it.
pub async fn detached<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work).await?
}

/// Repeats a clean-up until it succeeds, with pauses that grow to a minute.
pub async fn until_done<F: Future<Output = Result<()>>>(attempt: impl Fn() -> F) {
    let mut pause = Duration::from_millis(250);
    while let Err(cause) = attempt().await {
        tracing::warn!(%cause, ?pause, "a clean-up failed, and will be tried again");
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(60));
    }
}
