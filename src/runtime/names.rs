//! Turns at creating an object of a given name.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

/// Creations of one name take turns, so a retry waits for the first attempt and sees its result.
/// Nothing stays reserved: a name is taken only while an object has it.
#[derive(Default)]
pub struct Names(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl Names {
    pub async fn take_turn(&self, name: String) -> OwnedMutexGuard<()> {
        let queue = {
            let mut queues = self.0.lock();
            queues.retain(|_, queue| queue.strong_count() > 0);
            let queue = queues.get(&name).and_then(Weak::upgrade).unwrap_or_default();
            queues.insert(name, Arc::downgrade(&queue));
            queue
        };
        queue.lock_owned().await
    }
}
