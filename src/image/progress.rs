//! How far a pull has come.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::proto::hull::images::v1::{LayerProgress, LayerState};

/// Give a clone to a pull, and read this one as often as you like. Reading never slows the pull.
#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<Vec<Row>>>);

struct Row {
    name: String,
    size: u64,
    /// Absent for a layer that was already stored.
    transfer: Option<Arc<Transfer>>,
}

/// One download, which several pulls may be watching.
#[derive(Default)]
pub struct Transfer {
    pub received: AtomicU64,
    pub unpacked: AtomicBool,
}

impl Progress {
    pub fn layers(&self) -> Vec<LayerProgress> {
        self.0.lock().iter().map(Row::report).collect()
    }

    /// Adds a layer, or points it at another transfer.
    pub(super) fn show(&self, name: &str, size: u64, transfer: Option<Arc<Transfer>>) {
        let mut rows = self.0.lock();
        match rows.iter_mut().find(|row| row.name == name) {
            Some(row) => row.transfer = transfer,
            None => rows.push(Row { name: name.into(), size, transfer }),
        }
    }
}

impl Row {
    fn report(&self) -> LayerProgress {
        let (state, received) = match &self.transfer {
            None => (LayerState::Present, self.size),
            Some(transfer) if transfer.unpacked.load(Relaxed) => (LayerState::Done, self.size),
            Some(transfer) => match transfer.received.load(Relaxed) {
                0 => (LayerState::Waiting, 0),
                received => (LayerState::Pulling, received),
            },
        };
        LayerProgress { id: self.name.clone(), state: state.into(), received, size: self.size }
    }
}
